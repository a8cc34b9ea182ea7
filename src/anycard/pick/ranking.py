"""Puts the releases that run on some cards in order. docs/reference/pick.md states the rule."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from typing import Any

from anycard.hardware import catalog
from anycard.pick import candidates, catalogue
from anycard.pick.candidates import Candidate, Choice
from anycard.pick.catalogue import Release

MODELS_FOR_EACH_USE = 2
MODELS_FOR_ONE_USE = 4

Drawbacks = Callable[[Candidate], tuple[bool, ...]]  # The worst comes first, so that they sort.
Judge = Callable[[Release], Candidate | None]


@dataclass(frozen=True)
class Picks:
    cards: Sequence[catalog.Gpu]
    choices: Sequence[Choice]  # The best first.

    def as_json(self) -> dict[str, Any]:
        choices = [asdict(choice) for choice in self.choices]
        return {"cards": [card.id for card in self.cards], "choices": choices}


def pick(
    cards: Sequence[catalog.Gpu],
    use: str | None = None,
    host_bytes: int | None = None,
    name_cards: bool = False,
) -> Picks:
    """The best few models for each use, or for one. With `name_cards`, commands have --card."""

    @cache
    def judged(release: Release, keeps_tower: bool) -> Candidate | None:
        return candidates.judged(
            release, cards, host_bytes, keeps_tower=keeps_tower, name_cards=name_cards
        )

    def judged_for(wanted: str, release: Release) -> Candidate | None:
        one = judged(release, use == "vision")
        return judged(release, True) if one and wanted not in one.choice.uses else one

    count = MODELS_FOR_ONE_USE if use else MODELS_FOR_EACH_USE
    uses = [use] if use else catalogue.USES
    lists = {one: _for_use(one, partial(judged_for, one), count) for one in uses}
    return Picks(cards, list(_merged(lists)))


def _usual(one: Candidate) -> tuple[bool, ...]:
    return one.is_cramped, one.is_short, one.is_slow


def _for_first_place(one: Candidate) -> tuple[bool, ...]:
    return one.is_cramped, one.wastes_card, one.is_short, one.is_slow


def _for_use(use: str, judge: Judge, count: int) -> list[Choice]:
    releases = catalogue.ranked(use)
    best = _best(releases, judge, count, _usual)
    if not best:
        return []
    first = _best(releases, judge, 1, _for_first_place)[0] if use == "chat" else best[0]
    others = (one for one in best if one.release.model != first.release.model)
    listed = [first.choice, *(one.choice for one in others if not one.is_cramped)][:count]
    # Where a better model runs with experts in RAM, the user gets to choose between it and speed.
    other_kind = []
    if all(choice.is_split for choice in listed):
        other_kind = _best(releases, partial(_of_kind, judge, False), 1, _usual)
    elif not any(choice.is_split for choice in listed):
        better = itertools.takewhile(lambda one: one.model != first.release.model, releases)
        other_kind = _best(list(better), partial(_of_kind, judge, True), 1, _usual)
    if other_kind and not other_kind[0].is_cramped:
        choice = other_kind[0].choice
        same_model = (one.name for one in releases if one.model == other_kind[0].release.model)
        if {one.model for one in listed}.isdisjoint(same_model):
            listed[count - 1 :] = [choice]
    return listed


def _of_kind(judge: Judge, is_split: bool, release: Release) -> Candidate | None:
    one = judge(release)
    return one if one and one.choice.is_split == is_split else None


def _split_speed(one: Candidate) -> int:
    """Of two releases that are both split, the faster is better than the more precise."""
    return (one.choice.decode_tokens_per_s or 0) if one.choice.is_split else 0


def _best(
    releases: Sequence[Release], judge: Judge, count: int, drawbacks: Drawbacks
) -> list[Candidate]:
    """One release for each model. Judging takes time, so it stops when the rest cannot win."""
    found: list[Candidate] = []
    for _, of_model in itertools.groupby(releases, lambda release: release.model):
        running = []
        for one in filter(None, map(judge, of_model)):
            running.append(one)
            if not (any(drawbacks(one)) or one.given_up):
                break
        if running:
            found.append(
                min(running, key=lambda one: (drawbacks(one), one.given_up, -_split_speed(one)))
            )
        if sum(not any(drawbacks(one)) for one in found) == count:
            break
    return sorted(found, key=drawbacks)[:count]


def _merged(lists: Mapping[str, Sequence[Choice]]) -> Iterator[Choice]:
    """Each use's first choice, then each use's second, and so on."""
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*lists.values()))
    for choice in {one.command: one for one in in_turn if one}.values():
        best_for = tuple(use for use, listed in lists.items() if choice in listed[:1])
        yield replace(choice, best_for=best_for)
