"""The top speed of one stream: each token reads the weights once, at the memory's bandwidth."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from anycard.check.layer_index import Entry
from anycard.check.memory import Memory
from anycard.check.weights import RankWeights
from anycard.checkpoint.config import Config
from anycard.plan import names

ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
# Tables of which a step reads one row.
LOOKED_UP = (*names.EMBEDDINGS, "embed_tokens_per_layer", "embed_positions", "wpe")
# A desktop's two channels of DDR4-3200. Measuring the host's own would disturb it, and take long.
USUAL_RAM_GB_PER_S = 50


class Rank(Protocol):
    @property
    def load(self) -> RankWeights: ...
    @property
    def memory(self) -> Memory: ...


class Judged(Protocol):
    """A `Verdict`. That holds a speed, so it cannot be imported here."""

    @property
    def ranks(self) -> Sequence[Rank]: ...


def is_read(entry: Entry, tied: bool) -> bool:
    """Whether a decoding step reads the layer, or the experts of it that are routed to."""
    if entry.place != "top":
        return entry.place == "decoder"
    if entry.leaf in names.HEADS:
        return not tied
    return entry.leaf not in LOOKED_UP or (tied and entry.leaf in names.EMBEDDINGS)


def is_routed(entry: Entry) -> bool:
    is_expert = "experts" in entry.name.split(".") or entry.leaf in (
        "input_linear",
        "output_linear",
    )
    return is_expert and "shared" not in entry.name


def routed_share(config: Config) -> float | None:
    """The share of the experts that one token uses, if the config says."""
    routed = config.number(*ROUTED_KEYS)
    return routed / config.experts if routed and config.experts else None


def tokens_per_s(
    verdict: Judged,
    config: Config,
    stages: int = 1,
    gb_per_s: float | None = None,
    ram_gb_per_s: float = USUAL_RAM_GB_PER_S,
) -> float | None:
    """None if a card's bandwidth is unknown, and `gb_per_s` does not stand in for it.

    A stage is as slow as its slowest card, and a token passes through the stages in turn. A layer's
    experts in RAM are read while the card reads its own, and a stage's ranks share the RAM.
    """
    ranks = verdict.ranks
    entries = (entry for rank in ranks for alike, _ in rank.load.groups for entry in alike)
    tied = not any(entry.place == "top" and entry.leaf in names.HEADS for entry in entries)
    each, total = len(ranks) // stages, 0.0
    for start in range(0, len(ranks), each):
        in_ram: dict[str, float] = defaultdict(float)
        on_cards = []
        for rank in ranks[start : start + each]:
            bandwidth = rank.memory.card.bandwidth or gb_per_s
            sizes = _step_bytes(rank.load, config, tied)
            if not (bandwidth and sizes):
                return None
            on_cards.append({name: own / bandwidth for name, (own, _) in sizes.items()})
            for name, (_, moved) in sizes.items():
                in_ram[name] += moved / ram_gb_per_s
        total += max(sum(max(ns, in_ram[name]) for name, ns in one.items()) for one in on_cards)
    return 1e9 / total if total else None  # Bytes over GB/s are nanoseconds.


def _step_bytes(
    weights: RankWeights, config: Config, tied: bool
) -> dict[str, tuple[float, float]] | None:
    """For each layer that a step reads, its bytes on the rank's device and in the host's RAM."""
    sizes = {}
    for entries, planned in weights.groups:
        own = sum(layer.bytes for layer in planned if not layer.is_on_host)
        moved = sum(layer.bytes for layer in planned if layer.is_on_host)
        for entry in entries:
            if not is_read(entry, tied):
                continue
            share = routed_share(config) if is_routed(entry) else 1
            if share is None:
                return None
            sizes[entry.name] = own * share, moved * share
    return sizes
