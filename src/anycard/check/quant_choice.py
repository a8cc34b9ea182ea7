"""Which quants of a GGUF model fit, and which of those is best.

A repository may have 25 quants with a header of 10 MB each. So one header is read, the other quants
are estimated from their sizes, and the best of them is then judged by its own header.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anycard.check.fitting import MEMORY_CODES, SHORTEST_USEFUL, RankFit
from anycard.check.search import WANTED_CONTEXT
from anycard.check.verdict import QuantFit, Verdict
from anycard.checkpoint import hub, reader
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import types
from anycard.checkpoint.gguf.places import Source
from anycard.checkpoint.gguf.quants import Quant
from anycard.checkpoint.reader import Checkpoint

# The first of these wishes that some quant meets decides: at least so many bits, and so many tokens.
# Below 4 bits answers get clearly worse, so context is given up first.
WISHES = ((4, 32768), (4, 16384), (4, 8192), (0, 8192), (0, 0))
MOST_HEADERS = 5
CODEBOOKS = ("IQ1", "IQ2", "IQ3")
WIDENED_BITS = 4.6  # What a weight of those types takes once it is loaded.


@dataclass(frozen=True)
class Judged:
    checkpoint: Checkpoint
    verdict: Verdict


def best(source: Source, judge: Callable[[Checkpoint], Verdict], length: int | None) -> Judged:
    """The best quant that fits, or else the smallest. Its verdict lists them all.

    `length` is the context that the user asked for.
    """
    refused = {one: why for one in source.quants if (why := _refusal(one))}
    judged: dict[Quant, Judged] = {}
    quant = _usual([one for one in source.quants if one not in refused] or source.quants)
    for _ in range(MOST_HEADERS):
        try:
            checkpoint = reader.of_quant(source, quant)
            judged[quant] = Judged(checkpoint, judge(checkpoint))
            refused.pop(quant, None)
        except Unreadable as error:
            refused[quant], failure = error.cause, error
            if error.code in hub.CODES or len(refused) == len(source.quants):
                raise
            if error.code == "unsupported-architecture" and not judged:
                raise
        left = [one for one in source.quants if one not in refused]
        if not judged:
            quant = _usual(left)
        elif (quant := _choose(left, judged, length)) in judged:
            break
    if not judged:
        raise failure
    chosen = _choose(list(judged), judged, length)
    rows = [
        QuantFit(one.tag, one.bytes, fits=False, max_context=0, problem=refused[one])
        if one in refused
        else replace(_fit(one, judged, length), chosen=one == chosen)
        for one in source.quants
    ]
    return replace(judged[chosen], verdict=replace(judged[chosen].verdict, quants=rows))


def _refusal(quant: Quant) -> str | None:
    if not quant.is_whole:
        return "a part is missing"
    if quant.type in types.UNSUPPORTED.values():
        return "this engine does not load its type"
    return None


def _usual(quants: Sequence[Quant]) -> Quant:
    """The one to read first. A quant of middling size tells the most about the others."""
    return min(quants, key=lambda one: (_is_widened(one), abs((one.bits or 16) - 4), -one.bytes))


def _choose(quants: Sequence[Quant], judged: dict[Quant, Judged], length: int | None) -> Quant:
    fits = {one: _fit(one, judged, length) for one in quants}
    sample = next(iter(judged.values()))
    limit = length or Config(sample.checkpoint.config).longest
    for bits, tokens in WISHES:
        enough = [
            one
            for one, fit in fits.items()
            if fit.fits and (one.bits or bits) >= bits and fit.max_context >= min(tokens, limit)
        ]
        if enough:
            return _finest(enough)
    if _is_ruled_out(sample.verdict):
        return next(iter(judged))
    return min(quants, key=lambda one: _held_bytes(one, sample.checkpoint))


def _finest(quants: Sequence[Quant]) -> Quant:
    """The largest, but no wider than needed: 8 bits answer as well as 16, at twice the speed."""
    lossless = [one.bits for one in quants if one.bits and one.bits >= 8]
    if lossless:
        quants = [one for one in quants if one.bits == min(lossless)]
    return max(quants, key=lambda one: one.bytes)


def _fit(quant: Quant, judged: dict[Quant, Judged], length: int | None) -> QuantFit:
    if quant in judged:
        verdict = judged[quant].verdict
        problem = verdict.findings[0].message if _is_ruled_out(verdict) else None
        fits = verdict.answer != "no"
        return QuantFit(quant.tag, quant.bytes, fits, verdict.max_context, problem=problem)
    nearest = min(judged, key=lambda one: (_is_widened(one), abs(one.bytes - quant.bytes)))
    checkpoint, verdict = judged[nearest].checkpoint, judged[nearest].verdict
    limit, known = Config(checkpoint.config).longest, _held_bytes(nearest, checkpoint)
    more = _held_bytes(quant, checkpoint) - known

    def longest_on(rank: RankFit) -> int:
        share = min(rank.memory.weights / max(known, 1), 1)
        return rank.cache.longest(rank.memory.spare - int(more * share), limit)

    longest = min(map(longest_on, verdict.ranks), default=limit)
    # Where that falls short, the search for settings would make room, up to its aim.
    in_reach = min(map(longest_on, verdict.leanest), default=0)
    longest = max(longest, min(in_reach, length or WANTED_CONTEXT))
    fits = longest >= (length or min(limit, SHORTEST_USEFUL)) and not _is_ruled_out(verdict)
    return QuantFit(quant.tag, quant.bytes, fits, longest, estimated=True)


def _is_ruled_out(verdict: Verdict) -> bool:
    """Whether it is a no that a smaller quant would get too."""
    return verdict.answer == "no" and verdict.findings[0].code not in MEMORY_CODES


def _is_widened(quant: Quant) -> bool:
    return quant.type.startswith(CODEBOOKS)


def _held_bytes(quant: Quant, sample: Checkpoint) -> int:
    widened = int(sample.parameters * WIDENED_BITS / 8) if _is_widened(quant) else 0
    return max(quant.bytes, widened)
