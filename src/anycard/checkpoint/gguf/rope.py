"""Rebuilds transformers' `rope_parameters` from a GGUF file's keys and its rope_freqs tensor."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from anycard.checkpoint.gguf.metadata import Metadata, shortest

# Each pair of a head's values has its frequency divided by one value of this tensor.
DIVISORS = "rope_freqs.weight"
USUAL_THETA = 10_000.0
NOT_ROTATED = 1e20  # Gemma 4's converter divides by 1e30 to stop a pair from rotating.
TOLERANCE = 1e-4  # The converter works in float32.

Parameters = dict[str, Any]


class Llama3(NamedTuple):
    """The settings of Llama 3's scaling, under their names in the config."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def divisor(self, turns_per_token: float) -> float:
        turns = turns_per_token * self.original_max_position_embeddings
        kept = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        kept = min(max(kept, 0), 1)
        return 1 / ((1 - kept) / self.factor + kept)


def unscaled(theta: float) -> Parameters:
    return {"rope_type": "default", "rope_theta": theta}


def parameters(keys: Metadata, head_size: int) -> Parameters:
    """Of the layers with full attention."""
    theta = keys.number("rope.freq_base", USUAL_THETA)
    found = unscaled(theta) | _stated_scaling(keys)
    if DIVISORS not in keys.tensors:
        return found
    divisors = keys.vector(DIVISORS, head_size // 2)
    if set(divisors) == {1}:
        return found
    recovered = _proportional(divisors) or _llama3(divisors, theta)
    if not recovered or found["rope_type"] != "default":
        raise keys.unsupported(f"has a RoPE scaling of its own in {DIVISORS}")
    return found | recovered


def trained_length(keys: Metadata) -> int:
    """The context before any scaling."""
    stated = keys.size("rope.scaling.original_context_length", 0, least=0)
    return stated or keys.size("context_length")


def _stated_scaling(keys: Metadata) -> Parameters:
    """As in llama.cpp, a factor with no type is linear, and a factor of 0 is none."""
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.unsupported(f"has the RoPE scaling {kind!r:.40}")
    older = keys.number("rope.scale_linear", 0, may_be_zero=True)
    factor = keys.number("rope.scaling.factor", older, may_be_zero=True) or 1.0
    magnitude = keys.number("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        return _yarn(keys, factor, magnitude)
    if magnitude != 1:
        raise keys.unsupported("scales its attention through RoPE, without YaRN")
    return {"rope_type": "linear", "factor": factor} if kind == "linear" and factor != 1 else {}


def _yarn(keys: Metadata, factor: float, magnitude: float) -> Parameters:
    if factor < 1:
        raise keys.malformed("rope.scaling.factor", "at least 1")
    found = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": trained_length(keys),
        "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
    damping = keys.number("rope.scaling.yarn_log_multiplier", 0, may_be_zero=True)
    if damping or magnitude != 1:
        growth = 0.1 * math.log(factor)
        found["attention_factor"] = magnitude * (1 + growth) / (1 + damping * growth)
    return found


def _proportional(divisors: Sequence[float]) -> Parameters | None:
    """Gemma 4 rotates only the first pairs, at the frequencies of a whole head."""
    rotated = divisors.count(1)
    if not rotated or min(divisors[rotated:]) < NOT_ROTATED:
        return None
    share = rotated / len(divisors)
    if int(share * len(divisors)) != rotated:  # Its readers round down.
        share = math.nextafter(share, 1)
    return {"rope_type": "proportional", "partial_rotary_factor": share}


def _llama3(divisors: Sequence[float], theta: float) -> Parameters | None:
    """Settings that give the same divisors. The file does not keep the ones that made them."""
    if theta <= 1 or not min(divisors) >= 1 < divisors[-1] < NOT_ROTATED:
        return None
    turns = [theta ** (-pair / len(divisors)) / math.tau for pair in range(len(divisors))]
    for settings in _llama3_candidates(divisors, turns):
        pairs = zip(map(settings.divisor, turns), divisors, strict=True)
        if all(math.isclose(ours, stored, rel_tol=TOLERANCE) for ours, stored in pairs):
            return {"rope_type": "llama3", **settings._asdict()}
    return None


def _llama3_candidates(divisors: Sequence[float], turns: Sequence[float]) -> Iterator[Llama3]:
    factor = shortest(divisors[-1])
    yield Llama3(factor, 1.0, 4.0, 8192)  # Meta's own.
    # Between the fast pairs and the slow ones, the share of its frequency that a pair keeps is a
    # straight line in that frequency. Two points give the line.
    kept = [(divisors[-1] / divisor - 1) / (divisors[-1] - 1) for divisor in divisors]
    between = [pair for pair, share in enumerate(kept) if 0 < share < 1]
    steps = [(fast, slow) for fast, slow in pairwise(range(len(kept))) if kept[fast] > kept[slow]]
    lines = [(between[0], between[-1])] if len(between) > 1 else steps[:2]
    for fast, slow in lines:
        if kept[fast] <= kept[slow]:
            continue
        width = (turns[fast] - turns[slow]) / (kept[fast] - kept[slow])
        start = turns[slow] - kept[slow] * width
        if start > 1e-9 and width > 0:
            length = max(round(1 / start), 1)
            yield Llama3(factor, 1.0, 4.0, length)
            yield Llama3(factor, start * length, (start + width) * length, length)
