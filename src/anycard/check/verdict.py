"""Whether a checkpoint will serve on some cards, and if not, what would."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

from anycard.check import (
    analysis,
    fitting,
    nearest,
    purpose,
    search,
    settings,
    speculation,
    speed,
    split_at_start,
    split_search,
)
from anycard.check.advice import advice_on, costs_of
from anycard.check.concessions import Concession
from anycard.check.fitting import Fit, RankFit
from anycard.check.memory import Memory
from anycard.check.nearest import Alternative
from anycard.check.offload import HostMemory, ShortOfRam
from anycard.check.settings import Args
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import NotChecked
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard.plan import host_experts, table
from anycard.plan.model_plan import ModelPlan
from anycard.profile import options

Answer = Literal["yes", "no", "not checked"]
EVIDENCE = "predicted"
# These findings are dropped if one of their options is given.
SETTLED_BY = {
    "tokenizer-missing": ("tokenizer", "skip-tokenizer-init"),
    "chat-template-missing": ("chat-template", "tokenizer"),
}
# A checkpoint that cannot be read for one of these reasons is intact, and gets a no.
REFUSAL_CODES = ("unsupported-architecture", "unknown-quantization")
# An alternative with more cards than this has enough of them to hold the whole model.
MOST_CARDS_BESIDE_RAM = 2


@dataclass(frozen=True)
class QuantFit:
    """One of the quants of a GGUF model that was named without a tag."""

    tag: str
    bytes: int  # Of its files.
    fits: bool
    max_context: int
    estimated: bool = False  # From its size and another quant's header.
    chosen: bool = False  # The verdict is about this one.
    problem: str | None = None  # Why it does not run, if that is not memory.
    is_split: bool = False  # It fits only with experts in the host's RAM.


@dataclass(frozen=True)
class Verdict:
    model: str
    answer: Answer
    weights_bytes_per_gpu: int  # On the fullest card.
    kv_bytes_per_token_per_gpu: int
    kv_bytes_per_request_per_gpu: int  # At `context`, with windows and recurrent state counted.
    max_context: int  # The longest that fits, up to the model's own limit.
    context: int  # The length that was asked for, else the longest.
    concurrent_requests: int  # Of that length.
    layers: Sequence[table.LayerGroup]
    memory: Sequence[Memory]  # For each rank.
    findings: Sequence[Finding]  # The reason for a no comes first.
    needs: Mapping[str, str]  # Options that a yes depends on, and that were not given.
    alternatives: Sequence[Alternative]
    download_bytes: int
    plans: Sequence[ModelPlan] = ()  # For the first rank of each pipeline stage.
    quants: Sequence[QuantFit] = ()
    ranks: Sequence[RankFit] = field(default=(), repr=False, compare=False)
    concessions: Sequence[Concession] = ()  # Those of `needs` that were chosen to make room.
    # `ranks` with every concession made. A GGUF model's other quants are estimated from it.
    leanest: Sequence[RankFit] = field(default=(), repr=False, compare=False)
    has_mtp: bool = False  # Whether the checkpoint has a layer that can draft tokens.
    host_bytes: int = 0  # All ranks' weights in the host's RAM.
    host_memory: HostMemory | None = None  # If the cards keep anything in the host's RAM.
    # With experts in RAM: the limit that both memories set on one stream, and the RAM's bandwidth.
    decode_tokens_per_s: float | None = None
    ram_gb_per_s: float | None = None

    @property
    def ok(self) -> bool:
        return self.answer == "yes"

    @property
    def is_split(self) -> bool:
        """Whether some experts are in the host's RAM."""
        return bool(self.host_memory and self.host_memory.experts)

    @property
    def ram_for_split(self) -> int:
        """The bytes that the host needs, with its reserves. It is 0 for a model that is not split."""
        return self.host_memory.needed if self.host_memory and self.is_split else 0

    @property
    def lacks_ram(self) -> bool:
        return any(isinstance(finding, ShortOfRam) for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        memory = [asdict(rank) | {"card": rank.card.id} for rank in self.memory]
        fields = asdict(replace(self, plans=(), ranks=(), leanest=()))
        for detail in ("plans", "ranks", "leanest"):  # `layers` and `memory` sum them up.
            del fields[detail]
        # A subclass of Finding may have fields that are only for our own use.
        keys = Finding.__dataclass_fields__
        fields["findings"] = [{key: one[key] for key in keys} for one in fields["findings"]]
        return {"ok": self.ok, **fields, "memory": memory, "evidence": EVIDENCE}


def judge(
    subject: Checkpoint,
    cards: Sequence[catalog.Gpu],
    args: Mapping[str, options.Value],
    as_written: bool = False,
    host_bytes: int | None = None,
    *,
    suggests: bool = True,
    ram_gb_per_s: float | None = None,
) -> Verdict:
    """Judges the checkpoint `subject` on `cards`, which has one card for each rank.

    With `as_written`, no option will be added before serving, but for the split that `serve` adds.
    `host_bytes` is the host's RAM, by default this machine's, and `ram_gb_per_s` its bandwidth.
    Without `suggests`, a no has no alternatives, which take longer to find than the answer.
    """
    config = config_of(subject, args)
    used_for = purpose.of(config, args)

    @cache
    def analyze(quantization: str | None) -> analysis.Analysis:
        return analysis.of(subject, config, quantization, pools=used_for == "pooling")

    def settle(
        other_cards: Sequence[catalog.Gpu], other_args: Args, explains: bool = False
    ) -> search.Outcome:
        other_settings = settings.read(other_args, other_cards, host_bytes)
        study = analyze(_quantization(other_args))
        if as_written:
            fit = fitting.run(study, other_cards, other_settings, as_written)
            return split_at_start.applied(study, other_cards, search.Outcome(fit, other_settings))
        return split_search.settle(study, other_cards, other_settings, explains)

    def split_anew() -> search.Outcome | None:
        """The split that we would choose, whatever --host-experts says."""
        left = {name: value for name, value in args.items() if name != host_experts.OPTION}
        left_open = settings.read(left, cards, host_bytes)
        if not split_search.may_split(search.Trials(analyzed, cards, left_open).plain):
            return None
        return split_search.chosen(analyzed, cards, left_open)

    def attempt(other_cards: Sequence[catalog.Gpu], other_args: Args) -> Fit:
        if len(other_cards) > max(len(cards), MOST_CARDS_BESIDE_RAM):
            other_args = {host_experts.OPTION: "0", **other_args}
        return settle(other_cards, other_args).fit

    outcome = settle(cards, args, explains=suggests)
    fit, given = outcome.fit, outcome.settings
    analyzed = analyze(_quantization(args))

    leanest = fit
    if (subject.is_gguf or fit.lacks_memory) and not as_written:
        open_settings = settings.read(args, cards, host_bytes)
        leanest = search.settle(analyzed, cards, open_settings, leanest=True).fit

    advice = costs_of(outcome)
    if not as_written:
        advice = advice_on(outcome, config, args, partial(settle, cards), split_anew)
    dropped = {code for code, flags in SETTLED_BY.items() if any(map(args.get, flags))}
    if used_for != "text":
        dropped.add("chat-template-missing")
    kept = (finding for finding in (*fit.findings, *advice) if finding.code not in dropped)
    findings = sorted(kept, key=_importance)

    answer: Answer
    alternatives = []
    if fit.ok:
        answer = "yes"
    elif isinstance(findings[0], NotChecked):
        answer = "not checked"
    elif not suggests:
        answer = "no"
    else:
        answer = "no"
        asked = replace(given, args=args)
        reach, split = leanest.longest, None
        if fit.lacks_memory and config.experts:
            if as_written or host_experts.OPTION in args:
                split = split_anew()
            if given.length and reach < fitting.SHORTEST_USEFUL:
                reach = split_search.reach(analyzed, cards, asked)
        is_plain = not analyzed.method.settings
        alternatives = nearest.search(
            fit,
            findings[0].code,
            cards,
            asked,
            is_plain,
            attempt,
            reach=reach,
            moved=split.fit.needs if split else None,
        )
    if alternatives:
        fix = f"It fits with {'; or with '.join(map(str, alternatives))}."
        findings[0] = replace(findings[0], fix=fix)

    context = min(given.length or fit.longest, config.longest)
    drafting = speculation.of(analyzed, args)
    context = min(context, drafting.longest or context)
    first_ranks = fit.seats[: given.tensor_ranks * given.stages : given.tensor_ranks]
    found = Verdict(
        model=subject.name,
        answer=answer,
        weights_bytes_per_gpu=max(rank.memory.weights for rank in fit.seats),
        kv_bytes_per_token_per_gpu=max(rank.cache.token_bytes for rank in fit.seats),
        kv_bytes_per_request_per_gpu=max(rank.cache.request_bytes(context) for rank in fit.seats),
        max_context=fit.longest,
        context=context,
        concurrent_requests=_concurrent_requests(fit.seats, context, given),
        layers=_layer_groups(first_ranks, fit.seats),
        memory=[rank.memory for rank in fit.seats],
        findings=findings,
        needs=fit.needs,
        alternatives=alternatives,
        download_bytes=subject.download_bytes + drafting.download_bytes,
        plans=[rank.load.plan() for rank in first_ranks],
        ranks=fit.seats,
        leanest=leanest.seats,
        has_mtp=speculation.has_mtp(analyzed),
        concessions=outcome.concessions,
        host_bytes=sum(rank.load.host_bytes + rank.offloaded for rank in fit.seats),
        host_memory=fit.host if fit.host and fit.host.held else None,
    )
    if not (found.is_split and found.ok):
        return found
    bandwidth = ram_gb_per_s or speed.USUAL_RAM_GB_PER_S
    limit = speed.tokens_per_s(found, config, given.stages, ram_gb_per_s=bandwidth)
    return replace(found, decode_tokens_per_s=limit and round(limit, 1), ram_gb_per_s=bandwidth)


def refusal(model: str, error: AnycardError) -> Verdict:
    """The no for an error with one of REFUSAL_CODES, which holds on any card."""
    return Verdict(
        model=model,
        answer="no",
        weights_bytes_per_gpu=0,
        kv_bytes_per_token_per_gpu=0,
        kv_bytes_per_request_per_gpu=0,
        max_context=0,
        context=0,
        concurrent_requests=0,
        layers=[],
        memory=[],
        findings=[Finding(str(error.code), error.cause, error.fix)],
        needs={},
        alternatives=[],
        download_bytes=0,
    )


def _quantization(args: Args) -> str | None:
    option = args.get("quantization")
    return str(option) if option else None


def _concurrent_requests(ranks: Sequence[RankFit], context: int, given: settings.Settings) -> int:
    if not context:
        return 0
    held = (rank.memory.kv_cache // max(rank.cache.request_bytes(context), 1) for rank in ranks)
    return min(*held, given.batch_requests) * given.replicas


def config_of(checkpoint: Checkpoint, args: Args) -> Config:
    """The config that the engine will run with, after --hf-overrides."""
    return Config(_overridden(checkpoint.config, args), checkpoint.encoder)


def _layer_groups(
    first_ranks: Sequence[RankFit], ranks: Sequence[RankFit]
) -> list[table.LayerGroup]:
    """The table of `first_ranks`, then whatever the other ranks run differently."""
    rows = [row for rank in first_ranks for row in rank.load.rows()]
    shown = {(row.layout, row.kernel) for row in rows}
    for rank in ranks:
        own = {(row.layout, row.kernel) for row in table.rows(rank.load.distinct_layers())}
        if new := own - shown:
            rows += [row for row in rank.load.rows() if (row.layout, row.kernel) in new]
            shown |= new
    return table.kinds(rows)


def _importance(finding: Finding) -> int:
    """The lowest comes first: errors, what was not checked, warnings, and then notes."""
    if isinstance(finding, NotChecked):
        return 1
    return {"error": 0, "warning": 2, "note": 3}[finding.severity]


def _overridden(config: Mapping[str, Any], args: Args) -> Mapping[str, Any]:
    try:
        overrides = json.loads(str(args.get("hf-overrides", "{}")))
        nested = {
            key: config[key] | value
            for key, value in overrides.items()
            if key == "text_config" and key in config
        }
    except (ValueError, AttributeError, TypeError):
        raise AnycardError("--hf-overrides is no JSON object", "Mend its value.") from None
    return {**config, **overrides, **nested}
