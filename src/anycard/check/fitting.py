"""Judges one checkpoint on one set of cards with one set of options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anycard.check import (
    attention,
    cache_type,
    draft_rules,
    expert_split,
    footprint,
    images,
    kv_cache,
    lora,
    memory,
    offload,
    rules,
    speculation,
    towers,
)
from anycard.check.analysis import Analysis
from anycard.check.drafter import Drafter
from anycard.check.kv_cache import Cache
from anycard.check.memory import GIB, Memory
from anycard.check.offload import HostMemory
from anycard.check.settings import Settings
from anycard.check.weights import RankWeights, stage_layers
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.method import FP8_AT_LOAD
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard.plan import card_kernels, fallbacks, table
from anycard.plan.model_plan import StockFormat

SHORTEST_USEFUL = 2048  # We call a shorter context too small, unless the user asks for it.
MEMORY_CODES = ("oom", "kv-cache-too-small", "mamba-cache-too-small")


@dataclass(frozen=True)
class RankFit:
    """One rank on its card."""

    load: RankWeights  # The weights that it loads.
    cache: Cache
    memory: Memory
    longest: int  # The longest context that fits.
    offloaded: int = 0  # The weights that --cpu-offload-gb moves to the host's RAM.


@dataclass(frozen=True)
class Fit:
    seats: Sequence[RankFit]  # One for each rank.
    findings: Sequence[Finding]
    needs: dict[str, str]  # Options that were not given, and without which vLLM would stop.
    limit: int = 0  # The model's own longest context.
    host: HostMemory | None = None

    @property
    def lacks_memory(self) -> bool:
        return any(f.severity == "error" and f.code in MEMORY_CODES for f in self.findings)

    @property
    def ok(self) -> bool:
        return all(finding.severity != "error" for finding in self.findings)

    @property
    def longest(self) -> int:
        return min(rank.longest for rank in self.seats)

    @property
    def usable(self) -> int:
        """`longest`, less the margin for error if it is the memory that limits it."""
        return self.longest if self.longest >= self.limit else rounded(self.longest)


def run(study: Analysis, cards: Sequence[catalog.Gpu], settings: Settings, as_written: bool) -> Fit:
    """`as_written` says that no option will be added, so one that is needed is an error."""
    drafting = speculation.of(study, settings.args)
    study, settings = drafting.applied(study, settings)
    config, inventory = study.config, study.inventory
    settings = images.with_default_batch(config, settings)
    split = list(rules.of_split(inventory, config, settings))
    ranks = list(_ranks(study, cards, settings, drafting.drafter))
    needs: dict[str, str] = {}
    fp8_at_load = study.method.at_load and study.method.name in FP8_AT_LOAD
    loads = [rank.load for rank in ranks]
    in_ram = sum(load.host_bytes for load in loads)
    findings = [
        *study.findings,
        *rules.of_model(config, settings),
        *rules.of_cards(cards, study.method, settings),
        *expert_split.findings(loads, config, settings, cards[0].arch.target),
        *offload.findings(settings, cards[0].arch.target, in_ram),
        *images.findings(config, settings),
        *towers.findings(study, settings),
        *attention.findings(inventory, config, study.method, cards, settings),
        *draft_rules.findings(drafting, study, settings, cards[0].arch.target),
        *lora.findings(ranks[0].load, config, settings, cards[0].arch.target),
        *split,
        *_kernel_findings(ranks, fp8_at_load),
        *rules.of_cache(inventory, config, settings, cards[0].arch.target),
    ]
    cannot_split = bool(split) and split[0].code == "tp-vs-heads"
    if inventory.entries and not cannot_split:
        findings += _memory_findings(ranks, config, settings, needs, as_written)
    host = offload.host_memory(settings, in_ram)
    return Fit(ranks, list(dict.fromkeys(findings)), needs, config.longest, host)


def _ranks(
    study: Analysis, cards: Sequence[catalog.Gpu], settings: Settings, drafter: Drafter | None
) -> Iterator[RankFit]:
    config = study.config
    is_fp8 = cache_type.of(config, study.method, settings) in kv_cache.ONE_BYTE
    value_bytes = 1 if is_fp8 else settings.float_bytes
    caches = []
    for stage in range(settings.stages):
        layers = stage_layers(config.layers, stage, settings.stages)
        caches.append(kv_cache.of_stage(study.inventory, config, settings, layers, value_bytes))
    if drafter:  # It runs on the last stage.
        caches[-1] = caches[-1].with_layers(drafter.cached_layers(settings, value_bytes))
    for number, card in enumerate(cards):
        stage, rank = divmod(
            number % (settings.tensor_ranks * settings.stages), settings.tensor_ranks
        )
        weights = study.scales.weigh(card.arch, settings, stage, rank, drafter is not None)
        buffers = expert_split.staging_bytes(weights, config, settings)
        weights = lora.with_slots(weights, config, settings, rank)
        if drafter and stage == settings.stages - 1:
            weights = weights.beside(drafter.weigh(config, card.arch, settings, rank))
            buffers += drafter.input_width * settings.batch_tokens * settings.float_bytes
        request = caches[stage].request_bytes(settings.length or config.longest)
        moved = offload.moved_bytes(
            weights, settings, card.arch.target, study.method.at_load, study.inventory.tied
        )
        if offload.PARAMS in settings.args and not offload.loads_whole(weights, card, settings):
            moved = 0
        usage = memory.spend(card, weights.bytes - moved, request, config, settings, buffers)
        longest = caches[stage].longest(usage.kv_cache, config.longest)
        yield RankFit(weights, caches[stage], usage, longest if usage.spare > 0 else 0, moved)


def _kernel_findings(ranks: Sequence[RankFit], fp8_at_load: bool) -> Iterator[Finding]:
    """A finding for each layer with no kernel or a slow one. The caller drops the repeats."""
    used = {
        (rank.memory.card.name, layer): rank.memory.card
        for rank in ranks
        for layer in rank.load.distinct_layers()
        if not layer.is_on_host
    }
    # Quantizing to FP8 at load is vLLM's own code, which keeps every expert on the card.
    if fp8_at_load and any(rank.load.host_bytes for rank in ranks):
        message = f"{expert_split.FLAG} cannot move experts that are quantized to FP8 at load"
        fix = "Use --quantization sym_int4, or the model's FP8 release."
        yield Finding("bad-option", message, fix)
    for (_, layer), card in used.items():
        if isinstance(layer.layout, StockFormat):
            yield not_checked("some layers are in a format that we do not know")
        elif fp8_at_load and layer.is_lowered and card_kernels.named(layer.kernel or "").ours:
            # Quantizing to FP8 at load is vLLM's own code, which cannot use our kernels.
            message = f"{card.name} has no kernel for weights that are quantized to FP8 at load"
            fix = "Use --quantization sym_int4, or the model's FP8 release."
            yield Finding("wrong-kernel-for-card", message, fix)
        elif slow := fallbacks.of_layer(layer, footprint.kernels_of(card.arch)):
            kernel = table.kernel_text(layer)
            message = f"on {card.name}, some layers {slow.how} ({kernel}), a slow fallback"
            yield Finding("slow-kernel", message, slow.advice, "note")
        elif fallbacks.is_untimed(layer, footprint.kernels_of(card.arch)):
            message = (
                f"on {card.name}, the experts run on our own Triton kernels ({layer.kernel}), "
                "which are rehearsed and have never been timed on this card"
            )
            fix = "If another kernel fits them, `anycard bench --kernels` finds the faster."
            yield Finding("untimed-kernel", message, fix, "note")


def _memory_findings(
    ranks: Sequence[RankFit],
    config: Config,
    settings: Settings,
    needs: dict[str, str],
    as_written: bool,
) -> Iterator[Finding]:
    tightest = min(ranks, key=lambda rank: (rank.longest, rank.memory.spare))
    usage, longest = tightest.memory, tightest.longest
    limit = config.longest
    room = f"{usage.card.name}'s {usage.total / GIB:.1f} GiB"
    if usage.spare <= 0:
        message = (
            f"the weights take {usage.weights / GIB:.1f} GiB of {room}, and running needs "
            f"{(usage.activations + usage.overhead) / GIB:.1f} GiB more before any KV cache"
        )
        yield Finding("oom", message, "Use a smaller or more quantized checkpoint.")
        return
    if settings.cache_bytes and settings.cache_bytes > usage.spare:
        message = f"--kv-cache-memory-bytes asks for more than the {usage.spare / GIB:.1f} GiB left"
        yield Finding("oom", message, "Lower it, or drop it.")
        return
    share = settings.utilization or 0
    if usage.card.arch.target == "xpu" and share * usage.total > usage.total - memory.CONTEXT:
        message = f"--gpu-memory-utilization {share:g} leaves the driver none of {room}"
        yield Finding("gpu-memory-not-free", message, "Lower it to 0.95.")
    if settings.length and settings.length > limit:
        yield rules.too_long(config, settings.length, longest)
        return
    if settings.length:
        wanted = settings.length
    elif "max-model-len" in settings.args or not as_written:  # It says auto, or `up` will set it.
        wanted = min(limit, SHORTEST_USEFUL)
    else:
        wanted = limit
    held = f"the {usage.kv_cache / GIB:.1f} GiB left for the KV cache hold {longest:,} tokens"
    if longest < wanted:
        yield Finding("kv-cache-too-small", f"{held}, not {wanted:,}", "Use a smaller checkpoint.")
        return
    if longest < limit and "max-model-len" not in settings.args:
        needs["max-model-len"] = str(rounded(longest))
        fix = f"Set --max-model-len {rounded(longest)}. `anycard up` shortens it for you."
        yield Finding("kv-cache-too-small", f"{held}, of the model's {limit:,}", fix, "warning")
    yield from _mamba_state_findings(ranks, settings, needs, as_written)


def rounded(tokens: int) -> int:
    """A round context length, about 3% below `tokens` to allow for error in the estimate."""
    return int(tokens * 0.97) // 1024 * 1024 if tokens >= 2 * SHORTEST_USEFUL else tokens


def _mamba_state_findings(
    ranks: Sequence[RankFit], settings: Settings, needs: dict[str, str], as_written: bool
) -> Iterator[Finding]:
    """To capture graphs, vLLM needs a Mamba state block for each request of the largest batch."""
    counts = [rank.cache.state_blocks(rank.memory.kv_cache) for rank in ranks]
    blocks = min((count for count in counts if count is not None), default=None)
    has_graphs = ranks[0].memory.card.arch.target in memory.MARGIN
    if blocks is None or not has_graphs or settings.is_on("enforce-eager"):
        return
    if blocks < settings.batch_requests:
        most = str(max(1, blocks * 9 // 10))
        message = (
            f"the cache has {blocks} blocks of Mamba state for {settings.batch_requests} requests"
        )
        finding = Finding("mamba-cache-too-small", message, f"Set --max-num-seqs {most}.")
        if as_written or "max-num-seqs" in settings.args:
            yield finding
        else:
            needs["max-num-seqs"] = most
            yield replace(finding, severity="warning")
