"""Picks the parallel sizes, the context and the cache that the user left open."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from anycard.check import concessions, needs, settings
from anycard.check.fitting import MEMORY_CODES
from anycard.check.search import CPU_CONTEXT, WANTED_CONTEXT
from anycard.check.verdict import Verdict
from anycard.hardware import catalog
from anycard.plan import host_experts
from anycard.profile.options import Value
from anycard.serve import devices

Args = Mapping[str, Value]
Judge = Callable[[Sequence[catalog.Gpu], Args], Verdict]  # `anycard check` of one checkpoint.
TENSOR, PIPELINE, DATA = (f"{kind}-parallel-size" for kind in ("tensor", "pipeline", "data"))
CONTEXT, CACHE = "max-model-len", "kv-cache-memory-bytes"
SPLIT_CODES = ("tp-vs-heads", "tp-vs-group-size")
CPU_REQUESTS = 4
CPU_CACHE_IF_UNKNOWN = "4G"
CPU_CACHE_SETTINGS = {"VLLM_CPU_KVCACHE_SPACE", *devices.SHARE_OPTIONS}
GIB = 1 << 30


@dataclass(frozen=True)
class Sized:
    count: int  # How many cards it uses.
    added: dict[str, Value]  # The options that we add to the user's.
    verdict: Verdict

    @property
    def may_run(self) -> bool:
        return self.verdict.answer != "no"


def ranks(args: Args) -> int:
    return math.prod(settings.whole(args, option) or 1 for option in (TENSOR, PIPELINE, DATA))


def on_cards(judge: Judge, cards: Sequence[catalog.Gpu], args: Args, *, use_all: bool) -> Sized:
    """The fewest of `cards` that give a useful context, which leaves the rest to other models."""
    tried: list[Sized] = []
    for count, split in _splits(args, len(cards), use_all):
        if tried and count < len(cards) and _too_small(cards[:count], tried[0]):
            continue
        tried.append(last := Sized(count, split, judge(cards[:count], {**args, **split})))
        is_cramped = CONTEXT in last.verdict.needs and last.verdict.max_context < WANTED_CONTEXT
        # A card that is free anyway costs less than anything that one card would give up.
        if last.may_run and not (is_cramped or last.verdict.concessions):
            break
    best = max(tried, key=_preference)
    return completed(judge, cards[: best.count], args, best)


def completed(judge: Judge, cards: Sequence[catalog.Gpu], args: Args, sized: Sized) -> Sized:
    """With the options that its verdict needs, and a context if none is set."""
    if not sized.may_run:
        return sized
    verdict = sized.verdict
    added = sized.added | needs.as_args(verdict.needs)
    if CONTEXT not in args and CONTEXT not in sized.added:
        # Near the limit our estimate could be too high, so there vLLM chooses the length.
        is_roomy = CONTEXT not in verdict.needs and verdict.concurrent_requests >= 2
        added[CONTEXT] = str(verdict.max_context) if is_roomy else "auto"
    final = judge(cards, {**args, **added})
    return Sized(sized.count, added, _with_reasons(final, verdict))


def _with_reasons(final: Verdict, first: Verdict) -> Verdict:
    """`final` was given the options that `first` needs, so it no longer says why they are there."""
    said = {finding.code for finding in final.findings}
    reasons = [
        finding
        for finding in first.findings
        if finding.code not in (*said, *MEMORY_CODES) and finding.severity != "error"
    ]
    findings = [*final.findings, *reasons]
    return replace(final, findings=findings, concessions=first.concessions)


def at_most(judge: Judge, cards: Sequence[catalog.Gpu], args: Args, use_all: bool) -> Verdict:
    """The verdict with as many of `cards` as the model can be split over, or on the CPU if none."""
    if not cards:
        return judge([catalog.gpu_named("cpu")] * ranks(args), args)
    verdict = on_cards(judge, cards, args, use_all=True).verdict
    if verdict.answer == "no" and verdict.findings[0].code in SPLIT_CODES and not use_all:
        return at_most(judge, cards[:-1], args, use_all) if len(cards) > ranks(args) else verdict
    return verdict


def _splits(args: Args, most: int, use_all: bool) -> Iterator[tuple[int, dict[str, Value]]]:
    """Each card count and its options. Tensor parallel is faster, so it comes before pipelines."""
    given = ranks(args)
    if TENSOR in args:
        yield given, {}
        return
    sizes = [most // given] if use_all else range(1, most // given + 1)
    for size in sizes:
        yield size * given, {TENSOR: str(size)} if size > 1 else {}
    if PIPELINE in args:
        return
    for size in sizes:
        for stages in (n for n in range(2, size + 1) if size % n == 0):
            yield size * given, {TENSOR: str(size // stages), PIPELINE: str(stages)}


def _too_small(cards: Sequence[catalog.Gpu], first: Sized) -> bool:
    smallest = min(card.memory or 0 for card in cards) * GIB
    in_ram = first.verdict.host_bytes if first.verdict.is_split else 0
    return smallest * len(cards) < first.verdict.weights_bytes_per_gpu * first.count + in_ram


def _preference(sized: Sized) -> tuple[bool, bool, int, int, int]:
    """A sort key. If nothing runs, the refusal worth showing is the one for the most cards,
    unless it only concerns a split that we chose.
    """
    if sized.may_run:
        cost = concessions.cost_of(sized.verdict.concessions)
        context, host = min(sized.verdict.max_context, WANTED_CONTEXT), sized.verdict.host_memory
        # Any number of cards that holds the model beats a split that we chose.
        is_whole = host_experts.OPTION not in sized.verdict.needs
        return True, is_whole, context, 0 if is_whole or not host else -host.experts, -cost
    return False, sized.verdict.findings[0].code not in SPLIT_CODES, sized.count, 0, 0


def on_cpu(judge: Judge, args: Args, *, cache_is_set: bool) -> Sized:
    """A context and a cache for one person's use, which is less than the engine would take."""
    cards = [catalog.gpu_named("cpu")] * ranks(args)
    added: dict[str, Value] = {}
    first = verdict = judge(cards, args)
    if verdict.answer == "no":
        return Sized(len(cards), added, verdict)
    added |= needs.as_args(verdict.needs)
    if CONTEXT not in args:
        fits = int(verdict.needs.get(CONTEXT, verdict.max_context))
        added[CONTEXT] = str(min(fits, CPU_CONTEXT)) if fits else "auto"
        verdict = judge(cards, {**args, **added})
    if not cache_is_set and CACHE not in args:
        added[CACHE] = _cpu_cache(verdict)
        verdict = judge(cards, {**args, **added})
    return Sized(len(cards), added, _with_reasons(verdict, first))


def _cpu_cache(verdict: Verdict) -> str:
    """A KV cache for a few requests, within half the spare memory, but for one request at least."""
    if not verdict.concurrent_requests or not verdict.weights_bytes_per_gpu:
        return CPU_CACHE_IF_UNKNOWN
    spare = min(spent.spare for spent in verdict.memory)
    # This errs on the large side, because concurrent_requests is rounded down.
    request = min(spent.kv_cache for spent in verdict.memory) / verdict.concurrent_requests
    wanted = max(min(CPU_REQUESTS * request, spare / 2), request)
    return f"{max(int(wanted) >> 20, 1)}M"
