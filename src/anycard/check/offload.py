"""The options that move weights or the KV cache into the host's RAM, and whether it has room."""

import math
from collections.abc import Iterator

from anycard.check.memory import CONTEXT, CPU_PROCESS, GIB, WORKSPACES, capacity
from anycard.check.settings import Settings
from anycard.check.weights import RankWeights
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard.plan import names

PARAMS = "cpu-offload-params"
ONLY_TABLES = (names.OFFLOADED_TABLES,)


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
            movable += len(entries) * sum(layer.bytes for layer in planned)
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


def findings(settings: Settings, target: str) -> Iterator[Finding]:
    ranks = settings.tensor_ranks * settings.stages * settings.replicas
    # The first is counted for each card, and the second for each replica.
    asked = {
        "--cpu-offload-gb": settings.offloaded_bytes * ranks,
        "--kv-offloading-size": settings.offloaded_cache_bytes * settings.replicas,
    }
    given = " and ".join(option for option, size in asked.items() if size)
    if not given:
        return
    room = max(settings.host_bytes - CPU_PROCESS * ranks, 0)
    if target == "cpu" and settings.offloaded_bytes:
        message = "--cpu-offload-gb moves weights from a GPU to RAM, and on a CPU they are in RAM"
        yield Finding("bad-option", message, "Drop it, or name a GPU with --card.")
    elif sum(asked.values()) > room:
        message = (
            f"{given} would take {sum(asked.values()) / GIB:.1f} GiB of the host's "
            f"{settings.host_bytes / GIB:.1f} GiB of RAM, where the engine leaves {room / GIB:.1f}"
        )
        fix = "Offload less. For another host, give `anycard check` its memory with --ram GIB."
        yield Finding("oom", message, fix)
