"""When the answer is no, finds the smallest changes to the options that make it yes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from anycard.check import fitting, needs
from anycard.check.fitting import Fit
from anycard.check.settings import Args, Settings
from anycard.hardware import catalog
from anycard.plan.gemm import divisors
from anycard.profile import options

Cards = Sequence[catalog.Gpu]
Changes = dict[str, options.Value]
CARD_COUNTS = (1, 2, 3, 4, 6, 8, 16, 32, 64)
MEMORY_CODES = ("oom", "kv-cache-too-small")
SPLIT_CODES = ("tp-vs-heads", "tp-vs-group-size")


@dataclass(frozen=True)
class Alternative:
    args: Changes  # These override the options that were judged.
    cards: int
    max_context: int

    def __str__(self) -> str:
        count = ""
        if "tensor-parallel-size" in self.args:
            count = "1 card, " if self.cards == 1 else f"{self.cards} cards, "
        return f"{needs.as_words(self.args)} ({count}up to {self.max_context:,} tokens)"


def search(
    failed: Fit,
    code: str,
    cards: Cards,
    settings: Settings,
    is_plain: bool,
    attempt: Callable[[Cards, Args], Fit],
    reach: int = 0,
    moved: Mapping[str, str] | None = None,
) -> list[Alternative]:
    """The smallest change comes first.

    `code` is the reason for the no. `is_plain` says that the checkpoint is not quantized.
    `reach` is the longest context that fits once all is given up that the user left open.
    `moved` are the options of a split between the cards and the host's RAM, if one fits.
    """

    def first_that_fits(candidates: Iterable[tuple[Cards, Changes]]) -> list[Alternative]:
        for others, changes in candidates:
            tried = attempt(others, {**settings.args, **changes})
            if tried.ok:
                return [
                    Alternative(changes | needs.as_args(tried.needs), len(others), tried.longest)
                ]
        return []

    found: list[Alternative] = []
    if code in MEMORY_CODES:
        singles = list(_savings(failed, settings, is_plain, max(reach, failed.longest)))
        for changes in singles:
            found += first_that_fits([(cards, changes)])
        if not found:
            together = {name: value for changes in singles for name, value in changes.items()}
            shorter = attempt(cards, {**settings.args, **together}).longest
            combined = [together]
            if shorter >= fitting.SHORTEST_USEFUL:
                combined.append(together | {"max-model-len": str(fitting.rounded(shorter))})
            found += first_that_fits((cards, changes) for changes in combined)
    if moved and code in fitting.MEMORY_CODES:
        found += first_that_fits([(cards, needs.as_args(moved))])
    if code in MEMORY_CODES + SPLIT_CODES and settings.replicas == 1:
        if code in SPLIT_CODES:
            found += first_that_fits(_splits(cards, len(cards), settings))
            fewer = [count for count in reversed(CARD_COUNTS) if count < len(cards)]
            found += first_that_fits((cards[:count], _split(count, 1, settings)) for count in fewer)
        if cards[0].arch.target != "cpu" and not (code in SPLIT_CODES and found):
            more = [count for count in CARD_COUNTS if count > len(cards)]
            found += first_that_fits(
                split for count in more for split in _splits(cards, count, settings)
            )
    return found


def _savings(failed: Fit, settings: Settings, is_plain: bool, longest: int) -> Iterator[Changes]:
    """Each option that would free memory on the same cards."""
    if longest >= fitting.SHORTEST_USEFUL:
        yield {"max-model-len": str(fitting.rounded(longest))}
    if settings.text("kv-cache-dtype") == "auto":
        yield {"kv-cache-dtype": "fp8"}
    if (settings.utilization or 1) < 0.92:
        yield {"gpu-memory-utilization": "0.92"}
    if any(entries[0].place == "tower" for entries, _ in failed.seats[0].load.groups):
        yield {"language-model-only": True}
    if is_plain and settings.text("quantization") != "sym_int4":
        yield {"quantization": "sym_int4"}


def _splits(cards: Cards, count: int, settings: Settings) -> Iterator[tuple[Cards, Changes]]:
    """Ways to spread the model over `count` cards, with the fewest pipeline stages first."""
    smallest = min(cards, key=lambda card: card.memory or 0)
    others = [*cards, *[smallest] * (count - len(cards))]
    for stages in divisors(count)[:4]:
        changes = _split(count // stages, stages, settings)
        yield others, changes
        if stages == 1 and count == len(cards) and not settings.is_on("enable-expert-parallel"):
            yield others, changes | {"enable-expert-parallel": True}


def _split(ranks: int, stages: int, settings: Settings) -> Changes:
    changes: Changes = {"tensor-parallel-size": str(ranks)}
    if stages > 1 or settings.stages > 1:
        changes["pipeline-parallel-size"] = str(stages)
    return changes
