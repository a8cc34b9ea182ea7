"""The options that move weights or the KV cache into the host's RAM, and whether it has room."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from anycard.check.memory import CONTEXT, CPU_PROCESS, GIB, WORKSPACES, capacity
from anycard.check.settings import Settings
from anycard.check.weights import RankWeights
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard.plan import names

PARAMS = "cpu-offload-params"
ONLY_TABLES = (names.OFFLOADED_TABLES,)
# Experts may fill the RAM, and are locked there. This much stays for the system, the API server and
# the page cache through which the weights load.
SYSTEM_RESERVE = 4 * GIB
OTHER_HOST = "For another host, give `anycard check` its memory with --ram GIB."


@dataclass(frozen=True)
class HostMemory:
    """How the host's RAM is spent, for all ranks together."""

    total: int
    experts: int
    offloaded: int  # All that --cpu-offload-gb allows, which may be more than it moves.
    kv_cache: int
    reserve: int  # For the engine's processes, and for the system.

    @property
    def held(self) -> int:
        return self.experts + self.offloaded + self.kv_cache

    @property
    def needed(self) -> int:
        return self.held + self.reserve

    @property
    def is_short(self) -> bool:
        return self.held > 0 and self.needed > self.total


@dataclass(frozen=True)
class ShortOfRam(Finding):
    """An `oom` that more RAM would mend."""


def host_memory(settings: Settings, experts_bytes: int = 0) -> HostMemory:
    ranks = settings.tensor_ranks * settings.stages * settings.replicas
    return HostMemory(
        total=settings.host_bytes,
        experts=experts_bytes,
        offloaded=settings.offloaded_bytes * ranks,
        kv_cache=settings.offloaded_cache_bytes * settings.replicas,
        reserve=CPU_PROCESS * ranks + (SYSTEM_RESERVE if experts_bytes else 0),
    )


def moved_bytes(
    weights: RankWeights,
    settings: Settings,
    target: str,
    quantized_at_load: bool,
    ties_head: bool = False,
) -> int:
    """vLLM offloads decoder layers and towers, but for those that it quantizes at load."""
    if target == "cpu":
        return 0
    if settings.args.get(PARAMS) == ONLY_TABLES:
        # vLLM moves a whole tensor as long as any of the allowance is left.
        moved = 0
        for size in table_bytes(weights, ties_head):
            if moved < settings.offloaded_bytes:
                moved += size
        return moved
    movable = 0
    for entries, planned in weights.groups:
        place = entries[0].place
        is_quantized_by_vllm = (
            quantized_at_load and place == "decoder" and names.axis(entries[0].name)
        )
        if place in ("decoder", "tower") and not is_quantized_by_vllm:
            movable += len(entries) * sum(one.bytes for one in planned if not one.is_on_host)
    return min(movable, settings.offloaded_bytes)


def table_bytes(weights: RankWeights, ties_head: bool) -> list[int]:
    """The size of each embedding table that is only looked up, in the order that they are moved.

    A table that is also the head is read whole at every step, so it stays on the card.
    """
    tables = [
        sum(layer.bytes for layer in planned)
        for entries, planned in weights.groups
        for entry in entries
        if entry.place == "top" and entry.leaf in names.TABLES
        if not (ties_head and entry.leaf in names.EMBEDDINGS)
    ]
    return sorted(tables, reverse=True)


def loads_whole(weights: RankWeights, card: catalog.Gpu, settings: Settings) -> bool:
    """Tables are moved after the load, so for a moment the card must hold them too."""
    return weights.bytes + CONTEXT + WORKSPACES <= capacity(card, 1, settings.host_bytes)


def for_tables(tables: list[int]) -> dict[str, str]:
    """The options that move `tables`. Torch rounds each block of pinned RAM up to a power of two."""
    pinned = sum(1 << (size - 1).bit_length() for size in tables)
    return {"cpu-offload-gb": str(math.ceil(pinned / GIB)), PARAMS: names.OFFLOADED_TABLES}


def findings(settings: Settings, target: str, experts_bytes: int = 0) -> Iterator[Finding]:
    host = host_memory(settings, experts_bytes)
    if target == "cpu" and settings.offloaded_bytes:
        message = "--cpu-offload-gb moves weights from a GPU to RAM, and on a CPU they are in RAM"
        yield Finding("bad-option", message, "Drop it, or name a GPU with --card.")
    elif host.is_short:
        asked = {
            "--host-experts": host.experts,
            "--cpu-offload-gb": host.offloaded,
            "--kv-offloading-size": host.kv_cache,
        }
        given = " and ".join(option for option, size in asked.items() if size)
        room = max(host.total - host.reserve, 0)
        message = (
            f"{given} would take {host.held / GIB:.1f} GiB of the host's "
            f"{host.total / GIB:.1f} GiB of RAM, where the engine leaves {room / GIB:.1f}"
        )
        if host.experts:
            message += f". A host with {math.ceil(host.needed / GIB)} GiB would do"
        yield ShortOfRam("oom", message, f"Offload less. {OTHER_HOST}")
