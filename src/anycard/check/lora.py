"""The slots that --enable-lora reserves for adapters, and what it cannot run on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from anycard.check.layer_index import Entry
from anycard.check.settings import Settings, whole
from anycard.check.weights import RankWeights, class_of
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.plan import card_kernels, names
from anycard.plan.gemm import PLAIN_KERNEL
from anycard.plan.model import Layer, Module, Rank
from anycard.plan.model_plan import LayerPlan, Unquantized

USUAL_RANK = 16
SLOT_BYTES = 2  # --lora-dtype has only 16-bit types.
LARGEST_HEAD = 258048  # vLLM adapts no head with more rows.
# vLLM gives each part of these fused matrices a pair of its own.
SLICES = {"in_proj_qkv": 3}
# The names of the experts' kernels that apply adapters begin with one of these.
ADAPTING_EXPERTS = ("Marlin", "Triton", "XPUExperts")
MERGE_IT = "Drop --enable-lora, and merge the adapter into the model."


@dataclass(frozen=True)
class Slots:
    count: int  # --max-loras
    rank: int
    expert_rank: int
    targets: tuple[str, ...]  # --lora-target-modules


def with_slots(held: RankWeights, config: Config, settings: Settings, rank: int) -> RankWeights:
    """A rank's weights, and its slots as one more layer. vLLM allocates them all at start-up."""
    slots = _slots(settings)
    if slots is None or not any(planned for _, planned in held.groups):
        return held
    share = Rank(rank, settings.tensor_ranks, 0, settings.is_on("enable-expert-parallel"))
    values = 0
    for entries, _ in held.groups:
        entry = entries[0]
        if not _is_adapted(entry, slots, settings):
            continue
        if entry.leaf == "experts":
            each = _expert_values(entry, config, settings, share) * slots.expert_rank
        else:
            own = replace(share, kv_heads=config.attention(entry.number or 0)[0])
            widths = (_values(entry, module, settings, own) for module in entry.layer.parts)
            each = sum(widths) * slots.rank
        values += len(entries) * each
    size = values * slots.count * max(SLOT_BYTES, settings.float_bytes)
    device = next(held.distinct_layers()).device
    layer = LayerPlan("lora", Unquantized(bits=8 * SLOT_BYTES), PLAIN_KERNEL, device, size, 0)
    return replace(held, groups=[*held.groups, ([Entry("lora", Layer(), "top")], [layer])])


def findings(
    held: RankWeights, config: Config, settings: Settings, target: str
) -> Iterator[Finding]:
    slots = _slots(settings)
    if slots is None:
        return
    if not class_of(config).get("lora", True):
        message = f"vLLM takes no LoRA adapter for {config.architectures[0]}"
        yield Finding("unsupported-architecture", message, MERGE_IT)
    adapts_head = _is_adapted(Entry("lm_head", Layer(), "top"), slots, settings)
    if adapts_head and config.vocabulary > LARGEST_HEAD:
        message = f"vLLM adapts no lm_head with more than {LARGEST_HEAD:,} tokens"
        yield Finding("bad-option", message, "Leave lm_head out, with --lora-target-modules.")
    if settings.is_on("fully-sharded-loras") and slots.rank % settings.tensor_ranks:
        message = f"{settings.tensor_ranks} ranks do not divide --max-lora-rank {slots.rank}"
        yield Finding("tp-vs-heads", message, "Drop --fully-sharded-loras.")
    for layer in held.distinct_layers():
        if layer.is_on_host:
            continue  # That has a finding of its own.
        if kernel := layer.experts_kernel:
            if card_kernels.named(kernel).ours:
                message = f"LoRA cannot run on experts that use {kernel}"
                yield Finding("wrong-kernel-for-card", message, MERGE_IT)
            elif not kernel.startswith(ADAPTING_EXPERTS):
                yield not_checked(f"whether LoRA runs on experts that use {kernel}")
        elif target == "cpu" and layer.name.endswith(".experts"):
            yield not_checked("whether LoRA runs on the CPU's experts")


def _slots(settings: Settings) -> Slots | None:
    if not settings.is_on("enable-lora"):
        return None
    args = settings.args
    count, rank = whole(args, "max-loras") or 1, whole(args, "max-lora-rank") or USUAL_RANK
    expert_rank = whole(args, "max-expert-lora-rank") or rank
    if expert_rank > rank:
        cause = f"--max-expert-lora-rank {expert_rank} is above --max-lora-rank {rank}"
        raise AnycardError(cause, "Lower the first, or raise the second.")
    if (whole(args, "max-cpu-loras") or count) < count:
        raise AnycardError(f"--max-cpu-loras is below --max-loras {count}", "Raise it, or drop it.")
    given = args.get("lora-target-modules", ())
    return Slots(count, rank, expert_rank, given if isinstance(given, tuple) else (str(given),))


def _is_adapted(entry: Entry, slots: Slots, settings: Settings) -> bool:
    if entry.place == "tower" and not settings.is_on("enable-tower-connector-lora"):
        return False
    if slots.targets:
        leaves = {entry.leaf, *(module.leaf for module in entry.layer.parts)}
        return bool(leaves & set(slots.targets))
    return entry.place != "top" or settings.is_on("enable-lora-embedding-modules")


def _values(entry: Entry, module: Module, settings: Settings, share: Rank) -> int:
    """The size of a matrix's pair of adapter matrices, for each unit of LoRA's rank."""
    if "conv" in module.leaf and "weight" in module.tensors:  # vLLM holds it as a linear layer.
        return module.tensors["weight"].shape[0] // share.of
    if module.stored is None:
        return 0
    rows, columns = module.stored.rows, module.stored.columns
    axis = names.axis(f"{entry.name.rpartition('.')[0]}.{module.leaf}")
    if axis == "vocabulary":
        return rows + columns
    # The side that the layer does not split is split too, if the adapters are fully sharded.
    other = share.ways(axis) if settings.is_on("fully-sharded-loras") else 1
    if axis == "columns":
        return columns // share.of + rows // other
    return rows // share.ways(axis) + SLICES.get(module.leaf, 1) * columns // other


def _expert_values(entry: Entry, config: Config, settings: Settings, share: Rank) -> int:
    count = len(share.experts(config.experts))
    shards = 1 if share.expert_parallel else share.of
    inner = config.number("moe_intermediate_size", "intermediate_size") // shards
    hidden = config.hidden // (shards if settings.is_on("fully-sharded-loras") else 1)
    is_shared = settings.is_on("enable-moe-shared-loras")
    halves = len(entry.layer.experts[0]) - 1 if entry.layer.experts else 2  # Gate and up.
    is_unstacked = is_shared or settings.is_on("enable-mixed-moe-lora-format")
    inputs = 1 if class_of(config).get("stacks_experts") and not is_unstacked else halves
    return count * (halves + 1) * inner + (1 if is_shared else count) * (inputs + 1) * hidden
