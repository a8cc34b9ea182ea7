"""Times the contenders in turns, so that a machine's slow minutes fall on all of them."""

from collections.abc import Sequence
from functools import partial

from anycard.process import say
from comparison.disturbance import Watch
from comparison.measures import MEASURES, Contender


def play(
    contenders: Sequence[Contender], number: int, watch: Watch
) -> dict[tuple[str, str], float]:
    """One round: each measure on each contender. Every other round runs them backwards."""
    rates = {}
    for measure in MEASURES:
        for one in reversed(contenders) if number % 2 else contenders:
            if measure in one.measures:
                rate = rates[one.name, measure.name] = watch.undisturbed(partial(one.rate, measure))
                say(f"round {number + 1}, {measure.name}, {one.name}: {rate:.1f}")
    return rates
