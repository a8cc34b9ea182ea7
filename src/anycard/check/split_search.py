"""Puts experts in the host's RAM when a MoE model does not fit its cards, and as few as will do.

With a split, other things are dear than without. Whatever frees the card's memory keeps more
experts on it, while each step of a prompt costs one copy of all the host's experts, however few
tokens it has.
"""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from anycard.check import concessions, expert_split, fitting, offload, search
from anycard.check.analysis import Analysis
from anycard.check.concessions import Concession
from anycard.check.memory import GIB
from anycard.check.search import Outcome, Trials
from anycard.check.settings import Settings
from anycard.hardware import catalog
from anycard.plan.host_experts import OPTION, STREAM_OPTION

Cards = Sequence[catalog.Gpu]
Ladders = Sequence[Sequence[Concession]]
CHEAP_KINDS = ("requests", "images", "embedding")
ENDLESS_RAM = 1 << 60
NO_STREAMING = Concession(
    "streaming",
    {STREAM_OPTION: "0"},
    "the CPU computes its experts for prompts too, so long prompts are much slower",
)


def settle(study: Analysis, cards: Cards, settings: Settings, explains: bool = True) -> Outcome:
    """`search.settle`, and then a split if the model does not fit and the user left that open.

    With `explains`, a no says how much RAM would do, which takes one more search.
    """
    if settings.host_experts:
        return _Search(study, cards, settings).best() or search.settle(study, cards, settings)
    whole = search.settle(study, cards, settings)
    if not (whole.fit.lacks_memory and may_split(whole)):
        return whole
    if _may_have_ram(whole) and (found := chosen(study, cards, settings)):
        return found
    roomy = explains and chosen(study, cards, replace(settings, host_bytes=ENDLESS_RAM))
    return _short_of_ram(whole, roomy) if roomy else whole


def may_split(whole: Outcome) -> bool:
    """Whether a split is ours to choose, for a model that was judged without one."""
    ranks, host = whole.fit.seats, whole.fit.host
    architectures = {rank.memory.card.arch.name for rank in ranks}
    if OPTION in whole.settings.args or whole.is_refused or (host and host.is_short):
        return False
    has_own_memory = architectures.isdisjoint(("cpu", *concessions.SHARED_MEMORY))
    return has_own_memory and expert_split.has_lowered_experts([rank.load for rank in ranks])


def chosen(study: Analysis, cards: Cards, settings: Settings) -> Outcome | None:
    """The split that keeps the most on the cards, or None if none fits."""
    return _Search(study, cards, settings).best()


def reach(study: Analysis, cards: Cards, settings: Settings) -> int:
    """The longest context of any split, for when the one that was asked for is out of reach."""
    args = {name: value for name, value in settings.args.items() if name != "max-model-len"}
    if not (settings.host_experts or may_split(Trials(study, cards, settings).plain)):
        return 0
    unbounded = replace(settings, args=args, length=None)
    found = _Search(study, cards, unbounded, study.config.longest).best()
    return found.fit.longest if found else 0


def _may_have_ram(whole: Outcome) -> bool:
    """False if the experts alone are more than the cards and the RAM hold. It saves a search."""
    experts = sum(
        len(entries) * layer.stored_bytes
        for rank in whole.fit.seats
        for entries, planned in rank.load.groups
        for layer in planned
        if layer.experts_kernel
    )
    return experts < whole.settings.host_bytes + sum(rank.memory.total for rank in whole.fit.seats)


def _short_of_ram(whole: Outcome, roomy: Outcome) -> Outcome:
    """The no without a split, whose reason also says how much RAM would make it a yes."""
    needed = roomy.fit.host.needed if roomy.fit.host else 0
    errors = (one for one in whole.fit.findings if one.severity == "error")
    reason = next(one for one in errors if one.code in fitting.MEMORY_CODES)
    message = (
        f"{reason.message}. With experts in the host's RAM, {math.ceil(needed / GIB)} GiB of RAM "
        f"would do, and the host has {whole.settings.host_bytes / GIB:.1f}"
    )
    fix = f"Add RAM, or use a smaller checkpoint. {offload.OTHER_HOST}"
    short = offload.ShortOfRam("oom", message, fix)
    findings = [short if one is reason else one for one in whole.fit.findings]
    return replace(whole, fit=replace(whole.fit, findings=findings))


class _Search:
    def __init__(self, study: Analysis, cards: Cards, settings: Settings, wanted: int = 0) -> None:
        self._trials = Trials(study, cards, settings)
        plain = self._trials.plain
        self._given, self._experts = settings.host_experts, study.config.experts
        self._streaming = [] if STREAM_OPTION in settings.args else [NO_STREAMING]
        self._wanted = wanted or search.aim(study.config, settings, plain.target)
        self._is_hopeless = plain.is_refused or not (self._experts and study.inventory.entries)
        ladders = [] if self._is_hopeless else concessions.ladders(study, plain.fit, plain.settings)
        self._ladders = {ladder[0].kind: ladder for ladder in ladders}

    def best(self) -> Outcome | None:
        if self._is_hopeless:
            return None
        first, *others = self._dear_sets()
        found = self._with(first)
        # If giving up everything does not help, the sets in between need not be tried.
        if found is None and others and self._with(others[-1]):
            found = next(filter(None, map(self._with, others)))
        return found and self._trials.explained(self._described(found))

    def _dear_sets(self) -> Iterator[list[Concession]]:
        """What is given up only if nothing else fits, from nothing to everything."""
        batches = [_dearer(step) for step in self._ladders.get("batches", ())]
        ladders = (self._streaming, self._ladders.get("tower", ()), batches)
        for steps in itertools.product(*([None, *ladder] for ladder in ladders)):
            yield [step for step in reversed(steps) if step]

    def _with(self, dear: Sequence[Concession]) -> Outcome | None:
        has_tower = all(step.kind != "tower" for step in dear)
        kinds = [kind for kind in CHEAP_KINDS if has_tower or kind != "images"]
        cheap = [self._ladders[kind] for kind in kinds if kind in self._ladders]
        found = self._fewest(cheap, dear)
        if "embedding" in self._ladders and self._context(found) < self._wanted:
            # The table's pinned block is rounded up, so experts make better use of scarce RAM.
            other = self._fewest([one for one in cheap if one[0].kind != "embedding"], dear)
            found = max(found, other, key=self._context)
        return found

    def _fewest(self, cheap: Ladders, dear: Sequence[Concession]) -> Outcome | None:
        """Gives up all of `cheap` to find the count, and then takes back what buys no expert."""

        def tried(count: int, steps: Sequence[Concession]) -> Outcome:
            moved = [] if self._given else [Concession("experts", {OPTION: str(count)}, "")]
            return self._trials.conceding([*moved, *steps, *dear])

        @cache
        def leanest(count: int) -> Outcome:
            return tried(count, [ladder[-1] for ladder in cheap])

        def is_short_of_ram(count: int) -> bool:
            host = leanest(count).fit.host
            return host is not None and host.is_short

        counts = [self._given] if self._given else range(1, self._experts + 1)
        if is_short_of_ram(counts[-1]):
            counts = counts[: bisect_left(counts, True, key=is_short_of_ram)]
        longest = self._context(leanest(counts[-1])) if counts else 0
        if not longest:
            return None
        wanted = self._wanted if longest >= self._wanted else int(search.NEARLY * longest)
        count = counts[bisect_left(counts, wanted, key=lambda n: self._context(leanest(n)))]
        return search.least(cheap, lambda steps: tried(count, steps), tried(count, []), wanted)

    def _context(self, outcome: Outcome | None) -> int:
        if outcome is None or not outcome.context or self._trials.adds_error(outcome):
            return 0
        return outcome.fit.usable

    def _described(self, found: Outcome) -> Outcome:
        size = found.fit.host.experts if found.fit.host else 0
        cost = (
            f"{found.settings.host_experts} of each layer's {self._experts} experts "
            f"({size / GIB:.1f} GiB) are in the host's RAM, where the CPU computes them. That is "
            "slower than a card that holds them all"
        )
        steps = [replace(s, cost=cost) if s.kind == "experts" else s for s in found.concessions]
        return replace(found, concessions=tuple(steps))


def _dearer(batch: Concession) -> Concession:
    (tokens,) = batch.options.values()
    cost = f"prompts are read {int(tokens):,} tokens at a time, which is much slower with a split"
    return replace(batch, cost=cost)
