"""The split that `serve` adds to a profile. `check` judges profiles by the same rule."""

from collections.abc import Sequence

from anycard.check import split_search
from anycard.check.analysis import Analysis
from anycard.check.search import Outcome
from anycard.hardware import catalog


def applied(study: Analysis, cards: Sequence[catalog.Gpu], written: Outcome) -> Outcome:
    """`written` is the profile as it stands, and is kept unless its weights cannot fit.

    A model that would fit with other settings is left alone, since those cost less than a split.
    """
    has_room = all(rank.memory.spare > 0 for rank in written.fit.seats)
    is_spread = written.settings.text("nnodes") not in ("auto", "1")  # We see only one's RAM.
    if has_room or is_spread or not split_search.may_split(written):
        return written
    settled = split_search.settle(study, cards, written.settings)
    return settled if settled.is_split or settled.fit.lacks_memory else written
