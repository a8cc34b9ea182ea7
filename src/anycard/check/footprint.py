"""Plans any one layer for one rank: those that we lower, and those that are left to vLLM."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from anycard.check.layer_index import Entry
from anycard.check.settings import Settings
from anycard.checkpoint.config import Config
from anycard.checkpoint.module_layouts import FLOATS
from anycard.checkpoint.weight_layout import WeightLayout, round_up
from anycard.errors import AnycardError
from anycard.hardware import catalog, isa
from anycard.plan import card_kernels, host_experts, layer_plans, model, names, table
from anycard.plan.gemm import PLAIN_KERNEL
from anycard.plan.model import Module, Rank
from anycard.plan.model_plan import (
    Auxiliary,
    LayerPlan,
    Layout,
    StockFormat,
    Unquantized,
)

LayoutAndKernel = tuple[Layout, str | None]
AUXILIARY: LayoutAndKernel = (Auxiliary(), None)
EMBEDDING_KERNEL = layer_plans.LOOKUP
UNKNOWN_KERNEL = "not checked"
# On ROCm, vLLM pads some weights by 256 bytes a row, if a row is a multiple of 512 bytes.
ROCM_ROW_STEP, ROCM_ROW_PADDING = 512, 256


def kernels_of(architecture: catalog.Architecture) -> card_kernels.CardKernels:
    """On a CPU with only AVX2, none of vLLM's own integer kernels is available."""
    card = card_kernels.card(architecture.kernels)
    if architecture.name != "cpu" or has_avx512():
        return card
    return card.only_ours()


def kernels_for(
    architecture: catalog.Architecture, config: Config, settings: Settings
) -> card_kernels.CardKernels:
    """Those that the engine plans with, for this model and these settings."""
    card = kernels_of(architecture).for_dtype(config.dtype(settings.text("dtype")))
    return card.for_options(
        has_lora=settings.is_on("enable-lora"), moe_backend=settings.text("moe-backend")
    )


@cache
def has_avx512() -> bool:
    try:
        return isa.current().name != "avx2"
    except AnycardError:
        return False


@dataclass(frozen=True)
class Footprint:
    config: Config
    arch: catalog.Architecture
    card: card_kernels.CardKernels
    rank: Rank
    float_bytes: int
    ties_head: bool = False

    def plan(self, entry: Entry) -> Iterator[LayerPlan]:
        sizes: dict[LayoutAndKernel, float] = defaultdict(float)
        lowered: list[LayerPlan] = []
        if model.is_lowered(entry.layer):
            lowered += model.lower(entry.name, entry.layer, self.card, self.rank)
        is_head = self.ties_head and entry.leaf in names.EMBEDDINGS
        if entry.leaf in names.TABLES and not is_head:
            lowered = [replace(layer, kernel=EMBEDDING_KERNEL) for layer in lowered]
        yield from lowered
        moved = self._host_share(entry) if any(layer.is_on_host for layer in lowered) else 0.0
        host_biases = 0.0
        for module, count in self._modules(entry).items():
            axis = names.axis(f"{entry.name.rpartition('.')[0]}.{module.leaf}")
            if not lowered:
                kind, size = self._as_stored(entry, module, axis)
                sizes[kind] += count * size
            elif module.stored and "bias" in module.tensors:
                values = count * self._biases(entry, module.stored, axis)
                sizes[AUXILIARY] += (1 - moved) * values * self._bias_bytes(lowered[0])
                host_biases += moved * values * self._bias_bytes(lowered[-1])
            matrix = module.stored if lowered else None
            if matrix and module.leaf == "kv_b_proj":  # MLA keeps a 16-bit copy.
                sizes[AUXILIARY] += matrix.rows * matrix.columns * self.float_bytes // self.rank.of
        device = layer_plans.device_of(self.card)
        for (layout, kernel), size in sizes.items():
            yield LayerPlan(
                entry.name, layout, kernel, device, bytes=round(size), stored_bytes=round(size)
            )
        if size := round(host_biases):
            kernel = card_kernels.for_host_experts().name
            yield LayerPlan(entry.name, *AUXILIARY, "cpu", size, size, experts_kernel=kernel)

    def rows(self, entry: Entry) -> Iterator[table.Row]:
        """`plan`, in words."""
        return map(table.row_of, self.plan(entry))

    def _modules(self, entry: Entry) -> Counter[Module]:
        """The modules that this rank holds, and how many of each."""
        experts = entry.layer.experts
        own = (module for number in self.rank.experts(len(experts)) for module in experts[number])
        return Counter([*entry.layer.parts, *own])

    def _host_share(self, entry: Entry) -> float:
        """The share of this rank's experts that is in the host's RAM."""
        total = len(entry.layer.experts)
        own = len(self.rank.experts(total))
        return host_experts.count(self.rank.host_experts, own, total) / own

    def _bias_bytes(self, layer: LayerPlan) -> int:
        return card_kernels.named(str(layer.kernel)).bias_bits // 8 or self.float_bytes

    def _biases(self, entry: Entry, stored: WeightLayout, axis: names.Axis | None) -> int:
        if entry.layer.experts and not stored.biased_expert:
            return 0  # GPTQ's writers add biases of zeros, which are dropped.
        is_whole = axis == "columns" or (entry.layer.experts and self.rank.expert_parallel)
        return stored.rows // (1 if is_whole else self.rank.ways(axis))

    def _as_stored(
        self, entry: Entry, module: Module, axis: names.Axis | None
    ) -> tuple[LayoutAndKernel, float]:
        """A module that we do not lower: its layout and kernel, and its bytes."""
        is_experts = bool(entry.layer.experts) or axis == "experts"
        shards = self.rank.ways(axis)
        if entry.layer.experts and self.rank.expert_parallel:
            shards = 1
        elif axis is None and entry.place == "decoder" and _is_per_head(module):
            shards = self.rank.of
        size = self._bytes(module, axis, shards, keeps_scales=module.is_unread)
        if module.is_unread:
            return (StockFormat(), UNKNOWN_KERNEL), size
        if not (module.stored or is_experts):
            return AUXILIARY, size
        if is_experts:
            size += self._expert_padding(module, axis, shards)
        kernel = EMBEDDING_KERNEL if module.leaf in names.EMBEDDINGS else PLAIN_KERNEL
        return (Unquantized(bits=8 * self.float_bytes), kernel), size

    def _bytes(
        self, module: Module, axis: names.Axis | None, shards: int, keeps_scales: bool
    ) -> float:
        total = 0.0
        for suffix, tensor in module.tensors.items():
            shape = tensor.shape
            if axis == "vocabulary" and shape:
                shape = (round_up(shape[0], names.VOCABULARY_STEP), *shape[1:])
            size = tensor._replace(shape=shape).bytes
            if tensor.dtype in FLOATS:  # vLLM casts to the model's type, and scales to float32.
                is_scale = keeps_scales and "scale" in suffix
                size = math.prod(shape) * (4 if is_scale else self.float_bytes)
            is_replicated = (suffix == "bias" and axis == "columns") or math.prod(shape) == 1
            total += size if is_replicated else size / shards
        return total

    def _expert_sizes(self) -> tuple[int, int]:
        """One expert's intermediate size on this rank, and the hidden size."""
        inner = self.config.number("moe_intermediate_size", "intermediate_size")
        shards = 1 if self.rank.expert_parallel else self.rank.of
        return max(inner // shards, 1), max(self.config.hidden, 1)

    def _expert_padding(self, module: Module, axis: names.Axis | None, shards: int) -> int:
        width = self.float_bytes
        if module.stored:
            return self._row_padding(module.stored.rows, module.stored.columns, axis, shards, width)
        inner, hidden = self._expert_sizes()
        each = self._row_padding(2 * inner, hidden, None, 1, width)
        each += self._row_padding(hidden, inner, None, 1, width)
        return each * len(self.rank.experts(self.config.experts))

    def _row_padding(
        self, rows: int, columns: int, axis: names.Axis | None, shards: int, width: int
    ) -> int:
        rows, columns = (
            (rows, columns // shards) if axis == "columns" else (rows // shards, columns)
        )
        is_padded = self.arch.target == "rocm" and columns * width % ROCM_ROW_STEP == 0
        return rows * ROCM_ROW_PADDING if is_padded else 0


def _is_per_head(module: Module) -> bool:
    return "conv" in module.leaf or bool(module.tensors.keys() & {"A_log", "dt_bias", "sinks"})
