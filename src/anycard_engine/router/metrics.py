"""The router's own metrics, and its engines' together with them."""

from collections.abc import Mapping
from types import SimpleNamespace

from prometheus_client import Counter, Gauge, Metric, Summary, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from anycard_engine.middleware.metrics import HEALTHY, RESTARTED

__all__ = ["HEALTHY", "RESTARTED"]

MODEL = "model_name"  # vLLM's own label.
LOAD_SECONDS = Summary("anycard_router_load_seconds", "Loads, and the time they took.", [MODEL])
FAILED_LOADS = Counter("anycard_router_failed_loads", "Loads that failed.", [MODEL])
UNLOADS = Counter("anycard_router_unloads", "Models that were unloaded or put to sleep.", [MODEL])
LOADED = Gauge("anycard_router_loaded", "1 if the model is loaded.", [MODEL])
WAITING = Gauge("anycard_router_waiting_requests", "Requests that wait for a load.", [MODEL])


def page(engines: Mapping[str, str]) -> bytes:
    """`engines` has each model's own page. Prometheus wants all series of a metric in one place."""
    families: dict[str, Metric] = {}
    for model, text in engines.items():
        for family in text_string_to_metric_families(text):
            if family.name.startswith("vllm:"):
                merged = families.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    merged.add_sample(sample.name, sample.labels | {MODEL: model}, sample.value)
    return bytes(generate_latest() + generate_latest(SimpleNamespace(collect=families.values)))
