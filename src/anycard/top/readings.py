"""Asks one server, a router or a plain one, what its models are doing."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from anycard import http_client, terminal
from anycard.checkpoint.headers import MALFORMED
from anycard.errors import AnycardError
from anycard.secrets import credentials
from anycard.serve.servers.endpoints import Endpoint
from anycard.serve.servers.native import Native
from anycard.top import memory

TIMEOUT_S = 4  # A router waits up to 3 s for an engine's metrics.
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
GENERATED, PROMPTED = "vllm:generation_tokens_total", "vllm:prompt_tokens_total"
KV_CACHE = "vllm:kv_cache_usage_perc"
SERIES = (RUNNING, WAITING, GENERATED, PROMPTED, KV_CACHE)
Series = Mapping[str, float]


@dataclass(frozen=True)
class Model:
    """A field is None where the server does not tell."""

    name: str
    state: str
    ram_bytes: int | None = None  # Measured, for a server on this machine.
    reserved_bytes: int | None = None  # What a router has set aside for it.
    cards: tuple[int, ...] = ()
    kv_cache: float | None = None  # The fraction that requests hold.
    running: int | None = None
    waiting: int | None = None  # For their turn in the engine, or for the model to load.
    generated_tokens: float | None = None  # Since the engine started.
    prompt_tokens: float | None = None
    tokens_per_s: float | None = None
    prompt_tokens_per_s: float | None = None
    unloads_in_s: float | None = None
    last_error: str | None = None


@dataclass(frozen=True)
class Device:
    name: str
    total_bytes: int
    reserved_bytes: int


@dataclass(frozen=True)
class Reading:
    name: str
    url: str
    models: list[Model]
    devices: list[Device] = field(default_factory=list)
    problem: str | None = None
    taken_at: float = field(default_factory=time.monotonic)


def read(endpoint: Endpoint) -> Reading:
    """It never raises: a server that cannot be read has a `problem`."""
    state = "unknown"
    try:
        with http_client.direct(endpoint.key, TIMEOUT_S) as http:
            is_plain = (endpoint.server or endpoint.pid) and not endpoint.is_router
            status = None if is_plain else _get(http, f"{endpoint.url}/router/status")
            metrics = _get(http, f"{endpoint.url}/metrics")
            taken_at, series = time.monotonic(), by_model(metrics.text if metrics else "")
            if status:
                return replace(_of_router(endpoint, status.json(), series), taken_at=taken_at)
            names = list(series) or _listed(http, endpoint)
        ram_bytes = memory.of_server(endpoint)
        models = [
            _with_series(Model(name, "ready", ram_bytes, cards=_cards(endpoint)), series.get(name))
            for name in names
        ]
        return Reading(endpoint.name, endpoint.url, models, taken_at=taken_at)
    except AnycardError as error:
        problem = str(error)
    except httpx2.TimeoutException:
        problem = f"it did not answer in {TIMEOUT_S} s"
    except httpx2.HTTPError as error:
        problem = f"it does not answer: {http_client.reason(error)}"
        if endpoint.server or endpoint.pid:  # Its process lives, so the port opens once it loads.
            state, problem = "loading", ""
    except (*MALFORMED, OverflowError):
        problem = "its reply is not a model server's"
    name = endpoint.server.record.served_as if endpoint.server else ""
    known = Model(name or "-", state, memory.of_server(endpoint), cards=_cards(endpoint))
    return Reading(endpoint.name, endpoint.url, [known], problem=problem or None)


def by_model(page: str) -> dict[str, Series]:
    """Our series from a /metrics page, summed over a model's data-parallel engines."""
    # vLLM's page has a thousand lines, and the parser is slow.
    wanted = [line for line in page.split("\n") if line.partition("{")[0] in SERIES]
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for family in text_string_to_metric_families("\n".join(wanted)):
        for sample in family.samples:
            if math.isfinite(sample.value):
                values[sample.labels.get("model_name", "")][sample.name].append(sample.value)
    return {
        model: {name: sum(v) / len(v) if name == KV_CACHE else sum(v) for name, v in found.items()}
        for model, found in values.items()
    }


def _get(http: httpx2.Client, url: str) -> httpx2.Response | None:
    response = http.get(url)
    if response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cause = "it refuses the key" if "Authorization" in http.headers else "it wants a key"
        raise AnycardError(cause, f"Set {credentials.KEY} to the server's.")
    if response.is_server_error:
        raise AnycardError(f"it answers {response.status_code}", "It may be stopping.")
    return response if response.status_code == HTTPStatus.OK else None


def _listed(http: httpx2.Client, endpoint: Endpoint) -> list[str]:
    """For a server without vLLM's metrics, as with --disable-log-stats."""
    if not (response := _get(http, f"{endpoint.url}/v1/models")):
        raise AnycardError("it lists no models", "Check the URL.")
    return [str(entry["id"]) for entry in response.json()["data"]]


def _of_router(endpoint: Endpoint, status: Any, series: Mapping[str, Series]) -> Reading:
    models = []
    for entry in status["models"]:
        # The pid of a router in a container, or on another machine, is not one of ours.
        pid = entry["pid"] if isinstance(endpoint.server, Native) else None
        unloads_in_s, error = entry["unloads_in_s"], entry["last_error"]
        model = Model(
            name=str(entry["name"]),
            state=terminal.one_line(str(entry["state"])),
            ram_bytes=memory.of_family(pid),
            reserved_bytes=int(entry["memory_bytes"]) or None,
            cards=tuple(map(int, entry["cards"])),
            running=int(entry["requests"]),
            waiting=int(entry["waiting"]),
            unloads_in_s=None if unloads_in_s is None else int(unloads_in_s),
            last_error=terminal.one_line(str(error)) if error else None,
        )
        models.append(_with_series(model, series.get(model.name)))
    devices = [
        Device(_device_name(entry), int(entry["total_bytes"]), int(entry["reserved_bytes"]))
        for entry in status["devices"]
    ]
    return Reading(endpoint.name, endpoint.url, models, devices)


def _with_series(model: Model, series: Series | None) -> Model:
    if not series:
        return model
    return replace(
        model,
        kv_cache=series.get(KV_CACHE),
        running=int(series.get(RUNNING, 0)),
        waiting=(model.waiting or 0) + int(series.get(WAITING, 0)),
        generated_tokens=series.get(GENERATED),
        prompt_tokens=series.get(PROMPTED),
    )


def _device_name(entry: Any) -> str:
    number = "" if entry["index"] is None else f" #{entry['index']}"
    return terminal.one_line(f"{entry['name']}{number}")


def _cards(endpoint: Endpoint) -> tuple[int, ...]:
    return tuple(endpoint.server.record.cards) if endpoint.server else ()
