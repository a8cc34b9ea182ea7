"""Fills in the options that the user left open, so that a model runs with a useful context."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from anycard.check import concessions, fitting, needs
from anycard.check.analysis import Analysis
from anycard.check.concessions import Concession
from anycard.check.fitting import Fit
from anycard.check.needs import Need
from anycard.check.settings import Settings, read
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import NotChecked
from anycard.findings import Finding
from anycard.hardware import catalog

WANTED_CONTEXT = 32768
USEFUL_CONTEXT = 16384  # A shorter context gets a warning.
CPU_CONTEXT = 8192  # A CPU takes minutes to read a longer prompt.
# If the wanted context is out of reach, we aim for this share of the longest that fits, so that
# nothing is given up for a small gain.
NEARLY = 0.9


@dataclass(frozen=True)
class Outcome:
    fit: Fit  # Its `needs` has every option that was added.
    settings: Settings  # With those options, except the ones that follow from the cache's size.
    concessions: tuple[Concession, ...] = ()

    @property
    def context(self) -> int:
        """The context that it would be served with, or 0 if it does not fit."""
        if self.fit.lacks_memory:
            return 0
        return self.settings.length or self.fit.usable

    @property
    def is_refused(self) -> bool:
        """Whether it has an error that more memory would not mend."""
        return any(not isinstance(error, NotChecked) for error in _errors(self.fit))

    @property
    def is_split(self) -> bool:
        """Whether some experts are in the host's RAM."""
        return bool(self.fit.host and self.fit.host.experts)

    @property
    def target(self) -> str:
        return self.fit.seats[0].memory.card.arch.target


def aim(config: Config, settings: Settings, target: str) -> int:
    usual = CPU_CONTEXT if target == "cpu" else WANTED_CONTEXT
    return settings.length or min(usual, config.longest)


class Trials:
    """Judges one model on its cards with any concessions, and with what vLLM cannot start without."""

    def __init__(self, study: Analysis, cards: Sequence[catalog.Gpu], settings: Settings) -> None:
        self._study, self._cards, self._settings = study, cards, settings
        self._required: dict[str, str] = {}
        self._reasons: list[Finding] = []
        self.plain = self._run({})
        while need := _open_need(self.plain):
            self._required |= need.options
            words = needs.as_words(need.options)
            fix = f"`anycard up` adds {words}. Any other launch needs it too."
            self._reasons.append(Finding(need.code, need.message, fix, "warning"))
            self.plain = self._run({})

    def conceding(self, steps: Sequence[Concession]) -> Outcome:
        tried = self._run(concessions.options_of(steps))
        # Some models need a whole image in one batch, so they cannot have a smaller one.
        if self.adds_error(tried):
            steps = [one for one in steps if one.kind != "batches"]
            tried = self._run(concessions.options_of(steps))
        return replace(tried, concessions=tuple(steps))

    def adds_error(self, tried: Outcome) -> bool:
        return _adds_error(tried, self.plain)

    def explained(self, outcome: Outcome) -> Outcome:
        """With the reason for each option that vLLM cannot start without."""
        findings = [*outcome.fit.findings, *self._reasons]
        return replace(outcome, fit=replace(outcome.fit, findings=findings))

    def _run(self, chosen: Mapping[str, str]) -> Outcome:
        added, given = {**self._required, **chosen}, self._settings
        changed = read({**given.args, **needs.as_args(added)}, self._cards, given.host_bytes)
        fit = fitting.run(self._study, self._cards, changed, as_written=False)
        return Outcome(replace(fit, needs={**added, **fit.needs}), changed)


def settle(
    study: Analysis, cards: Sequence[catalog.Gpu], settings: Settings, leanest: bool = False
) -> Outcome:
    """Adds what vLLM cannot start without, and then gives up the least that reaches the aim.

    With `leanest`, it gives up all that it may. It moves no experts: `split_search` does that.
    """
    trials = Trials(study, cards, settings)
    best = plain = trials.plain
    wanted = aim(study.config, settings, plain.target)
    if (leanest or plain.context < wanted) and study.inventory.entries and not plain.is_refused:
        ladders = concessions.ladders(study, plain.fit, plain.settings)
        if leanest:
            best = trials.conceding([ladder[-1] for ladder in ladders])
        else:
            best = least(ladders, trials.conceding, plain, wanted)
    return trials.explained(best)


def _open_need(outcome: Outcome) -> Need | None:
    """The first whose options the user left open, and that we have not added yet."""
    for finding in outcome.fit.findings:
        if not (isinstance(finding, Need) and finding.options):
            continue
        is_open = all(outcome.settings.text(name) == "auto" for name in finding.options)
        if is_open and not finding.options.keys() & outcome.fit.needs.keys():
            return finding
    return None


def least(
    ladders: Sequence[Sequence[Concession]],
    conceding: Callable[[Sequence[Concession]], Outcome],
    plain: Outcome,
    wanted: int,
) -> Outcome:
    """Gives up everything, and then takes back as much of each kind as it can, the dearest first."""

    def context(outcome: Outcome) -> int:
        # A length that the user gave needs the same margin for error as one that we choose.
        runs = outcome.context and not _adds_error(outcome, plain)
        return outcome.fit.usable if runs else 0

    held = {ladder[0].kind: ladder[-1] for ladder in ladders}
    best = conceding(list(held.values()))
    if context(best) < wanted and "tower" in held:
        # Images are not given up for a context that falls short anyway, unless it is of no use.
        seeing = conceding([one for one in held.values() if one.kind != "tower"])
        if context(seeing) >= min(wanted, USEFUL_CONTEXT):
            best = seeing
            del held["tower"]
    if context(best) < wanted:
        wanted = int(NEARLY * context(best))
    if context(plain) >= wanted:
        return plain
    for ladder in reversed(ladders):
        kind = ladder[0].kind
        if kind not in held:
            continue
        milder_sets = [held | {kind: step} for step in ladder[:-1]]
        # While anything else is given up, the cache is too small for vLLM's default of hundreds of
        # requests. So that limit stays, and the memory that it saves is a margin for error.
        if kind != "requests" or len(held) == 1:
            milder_sets.insert(0, {other: one for other, one in held.items() if other != kind})
        for milder in milder_sets:
            if context(tried := conceding(list(milder.values()))) >= wanted:
                held, best = milder, tried
                break
    return best


def _errors(fit: Fit) -> list[Finding]:
    """Those that more memory would not mend."""
    errors = (finding for finding in fit.findings if finding.severity == "error")
    return [error for error in errors if error.code not in fitting.MEMORY_CODES]


def _adds_error(tried: Outcome, plain: Outcome) -> bool:
    known = {error.code for error in _errors(plain.fit)}
    return any(error.code not in known for error in _errors(tried.fit))
