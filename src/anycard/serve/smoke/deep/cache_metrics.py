"""What vLLM's /metrics say about its prefix cache."""

import re
from dataclasses import dataclass

import httpx2

from anycard.serve.smoke.client import Client

# A hybrid's layers may differ in their blocks, and a hit needs a whole one of each.
BLOCK_SIZES = ("block_size", "mamba_block_size", "effective_attention_block_size")


@dataclass(frozen=True)
class CacheMetrics:
    """A field is None where the server does not tell. The counts are of tokens."""

    is_enabled: bool | None
    block_size: int | None
    queries: int | None
    hits: int | None

    def hits_since(self, before: "CacheMetrics", prompt_tokens: int | None) -> int | None:
        """The cached tokens of one request, unless the counters also cover someone else's."""
        if self.hits is None or before.hits is None:
            return None
        if prompt_tokens and (self.queries or 0) - (before.queries or 0) > prompt_tokens:
            return None
        return self.hits - before.hits


def read(client: Client) -> CacheMetrics:
    try:
        response = client.send("/metrics")
        text = response.text if response.status_code == 200 else ""
    except httpx2.HTTPError:
        text = ""
    is_enabled = {"True": True, "False": False}.get(_setting(text, "enable_prefix_caching"))
    sizes = [int(size) for label in BLOCK_SIZES if (size := _setting(text, label)).isdecimal()]
    return CacheMetrics(
        is_enabled=is_enabled,
        # With the cache off, a recurrent layer's block is the whole context.
        block_size=max(sizes) if sizes and is_enabled else None,
        queries=_total(text, "vllm:prefix_cache_queries_total"),
        hits=_total(text, "vllm:prefix_cache_hits_total"),
    )


def _setting(text: str, label: str) -> str:
    found = re.search(rf'^vllm:cache_config_info.*?[{{,]{label}="(\w+)"', text, re.MULTILINE)
    return found[1] if found else ""


def _total(text: str, name: str) -> int | None:
    """The sum over a counter's series, of which each data-parallel engine has one."""
    values = re.findall(rf"^{name}(?:{{.*}})? ([\d.e+]+)", text, re.MULTILINE)
    return round(sum(map(float, values))) if values else None
