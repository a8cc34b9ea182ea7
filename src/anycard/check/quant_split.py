"""Chooses between a GGUF quant that fits the cards alone, and a finer one with experts in RAM.

A quant on the cards alone is much faster, so it wins down to 3 bits. Below that, answers suffer more
than most people would accept for the speed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from anycard.check import quant_choice, settings
from anycard.check.quant_choice import Judged
from anycard.check.settings import Args
from anycard.check.verdict import QuantFit, Verdict
from anycard.checkpoint import hub, reader
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf.places import Source
from anycard.checkpoint.gguf.quants import Quant
from anycard.checkpoint.reader import Checkpoint
from anycard.plan.host_experts import OPTION

FEWEST_BITS, FEWEST_TOKENS = 3, 8192  # What a quant on the cards alone must offer, to win.
USUAL_TYPE, USUAL_BITS = "Q4_K_M", 4


def best(source: Source, judge: Callable[[Checkpoint, Args], Verdict], args: Args) -> Judged:
    """`quant_choice.best`, for a model that may have experts. `args` are the user's own options."""
    length = settings.whole(args, "max-model-len")

    def on_cards_alone(checkpoint: Checkpoint) -> Verdict:
        has_experts = Config(checkpoint.config).experts
        return judge(checkpoint, {OPTION: "0", **args} if has_experts else args)

    alone = quant_choice.best(source, on_cards_alone, length)
    config, rows = Config(alone.checkpoint.config), alone.verdict.quants
    if OPTION in args or not config.experts:
        return alone
    pairs = list(zip(source.quants, rows, strict=True))
    quant, row = next(pair for pair in pairs if pair[1].chosen)
    is_long = row.max_context >= min(FEWEST_TOKENS, length or config.longest)
    if not (row.fits and is_long and (quant.bits or USUAL_BITS) >= FEWEST_BITS):
        for other in _finer(pairs, (quant.bits or USUAL_BITS) if row.fits else 0):
            try:
                checkpoint = reader.of_quant(source, other)
            except Unreadable as error:
                if error.code in hub.CODES:
                    raise
                continue
            found = judge(checkpoint, args)
            if found.answer != "no":
                return Judged(checkpoint, replace(found, quants=_rows(rows, other, found)))
    # With the option open again, the verdict says what a split or more RAM would give.
    found = judge(alone.checkpoint, args)
    if found.is_split and found.answer != "no":
        rows = _rows(rows, quant, found)
    return replace(alone, verdict=replace(found, quants=rows))


def _finer(pairs: Sequence[tuple[Quant, QuantFit]], bits: int) -> Iterator[Quant]:
    """For each width above `bits`, one quant to split. Narrower ones are for a host with less RAM.

    More than 4 bits would slow every token, so those are taken only if there is nothing else.
    """
    left = [
        quant
        for quant, row in pairs
        if not (row.fits or row.problem or quant.type.startswith(quant_choice.CODEBOOKS))
    ]
    widths = sorted({one.bits or USUAL_BITS for one in left}, reverse=True)
    for width in [one for one in widths if one <= USUAL_BITS] or widths[-1:]:
        if width > bits:
            alike = (one for one in left if (one.bits or USUAL_BITS) == width)
            yield max(alike, key=lambda one: (one.type == USUAL_TYPE, one.bytes))


def _rows(rows: Sequence[QuantFit], chosen: Quant, found: Verdict) -> list[QuantFit]:
    own = QuantFit(
        chosen.tag, chosen.bytes, True, found.max_context, chosen=True, is_split=found.is_split
    )
    return [own if row.tag == chosen.tag else replace(row, chosen=False) for row in rows]
