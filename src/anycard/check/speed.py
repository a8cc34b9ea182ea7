"""The top speed of one stream: each token reads the weights once, at the memory's bandwidth."""

from anycard.check.layer_index import Entry
from anycard.check.verdict import Verdict
from anycard.check.weights import RankWeights
from anycard.checkpoint.config import Config
from anycard.plan import names

ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")
# Tables of which a step reads one row.
LOOKED_UP = (*names.EMBEDDINGS, "embed_tokens_per_layer", "embed_positions", "wpe")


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
    verdict: Verdict, config: Config, stages: int = 1, gb_per_s: float | None = None
) -> float | None:
    """None if a card's bandwidth is unknown, and `gb_per_s` does not stand in for it.

    A stage is as slow as its slowest card, and a token passes through the stages in turn.
    """
    entries = (entry for rank in verdict.ranks for alike, _ in rank.load.groups for entry in alike)
    tied = not any(entry.place == "top" and entry.leaf in names.HEADS for entry in entries)
    seconds = []
    for rank in verdict.ranks:
        bandwidth = rank.memory.card.bandwidth or gb_per_s
        size = _step_bytes(rank.load, config, tied)
        if not (bandwidth and size):
            return None
        seconds.append(size / (bandwidth * 1e9))
    each = len(seconds) // stages
    return 1 / sum(max(seconds[start : start + each]) for start in range(0, len(seconds), each))


def _step_bytes(weights: RankWeights, config: Config, tied: bool) -> float | None:
    total = 0.0
    for entries, planned in weights.groups:
        size = sum(layer.bytes for layer in planned)
        for entry in entries:
            if not is_read(entry, tied):
                continue
            share = routed_share(config) if is_routed(entry) else 1
            if share is None:
                return None
            total += size * share
    return total
