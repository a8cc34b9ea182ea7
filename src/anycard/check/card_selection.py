"""Chooses the cards that `check` judges a model on: named ones, a profile's, or this machine's."""

import math
from collections.abc import Callable, Mapping, Sequence

from anycard.check import settings
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect, drivers, unserved
from anycard.profile import flags, options
from anycard.profile.profiles import Profile

OTHER_PARALLEL_SIZES = ("pipeline-parallel-size", "data-parallel-size")


def detected(on_note: Callable[[str], None]) -> list[catalog.Gpu]:
    """This machine's GPUs. Of several vendors', those of the vendor with the largest card."""
    found = detect.cards()
    if not found:
        return []
    gpus = [gpu for card in found if (gpu := card.as_gpu())]
    if not gpus:
        if refusal := found[0].refusal:
            fix = f"{refusal.fix} `--card cpu` judges this machine's CPU."
            raise unserved.UnservedCard(refusal.message, fix)
        unknown = detect.unknown_memory(found) or drivers.findings(found)
        raise AnycardError(unknown[0].message, unknown[0].fix)
    for warning in detect.unknown_memory(found):
        on_note(f"warning: {warning.message}. {warning.fix}")
    largest = max(gpus, key=lambda gpu: gpu.memory or 0)
    return [gpu for gpu in gpus if gpu.arch.target == largest.arch.target]


def to_share_a_model(
    named: list[catalog.Gpu], count: int | None, on_note: Callable[[str], None]
) -> list[catalog.Gpu]:
    """The `named` cards, or this machine's. `count` is --gpus."""
    if count is not None and count < 1:
        raise AnycardError(f"--gpus cannot be {count}", "Give a count of 1 or more.")
    if len(named) > 1 and count not in (None, len(named)):
        raise AnycardError(f"--gpus is {count}, and {len(named)} cards are named", "Drop --gpus.")
    found = [] if named else largest(detected(on_note), count)
    args = {flags.TENSOR_PARALLEL: str(count)} if count else {}
    cards = for_each_rank(named or found or [cpu(on_note)], args, are_detected=bool(found))
    targets = sorted({card.arch.target for card in cards})
    if len(targets) > 1:
        cause = f"the cards need both the {targets[0]} and the {targets[1]} image"
        raise AnycardError(cause, "A model runs on one vendor's cards: name only those.")
    if targets == ["cpu"] and len(cards) > 1:
        raise AnycardError(f"the CPU is not {len(cards)} cards", "Drop --gpus, or name a card.")
    return cards


def largest(found: Sequence[catalog.Gpu], count: int | None = None) -> list[catalog.Gpu]:
    """The `count` largest cards. By default, all of the largest kind, since ranks get equal shares."""
    by_size = sorted(found, key=lambda gpu: -(gpu.memory or 0))
    return by_size[:count] if count else [gpu for gpu in by_size if gpu.id == by_size[0].id]


def cpu(on_note: Callable[[str], None]) -> catalog.Gpu:
    """The CPU, for a machine with no usable GPU. The note says why there is none."""
    refusals = detect.unserved_cards(detect.adapters())
    reason = refusals[0].message if refusals else "found no GPU here"
    on_note(f"{reason}, so judging this machine's CPU; --card names a card")
    return catalog.gpu_named("cpu")


def smallest_in(profile: Profile) -> catalog.Gpu:
    """The smallest of the cards that the profile lists."""
    if not profile.cards and profile.target not in (None, "cpu"):
        raise AnycardError("the profile is for a GPU, and this machine has none", "Add --card ID.")
    listed = map(catalog.gpu_named, profile.cards or ["cpu"])
    return min(listed, key=lambda gpu: gpu.memory or math.inf)


def for_each_rank(
    available: list[catalog.Gpu], args: Mapping[str, options.Value], *, are_detected: bool
) -> list[catalog.Gpu]:
    """A single card that the user named is repeated for every rank. Detected cards are not."""
    groups = math.prod(settings.whole(args, option) or 1 for option in OTHER_PARALLEL_SIZES)
    tensor_ranks = settings.whole(args, flags.TENSOR_PARALLEL) or max(len(available) // groups, 1)
    ranks = groups * tensor_ranks
    if ranks > settings.MAX_RANKS:
        raise AnycardError(f"{ranks} cards are too many", f"The limit is {settings.MAX_RANKS}.")
    if not are_detected:
        return available * ranks if len(available) == 1 else available
    if ranks > len(available):
        raise AnycardError(
            f"that takes {ranks} cards, and this machine has {len(available)}",
            "Name a card with --card to judge more of them.",
        )
    return available[:ranks]
