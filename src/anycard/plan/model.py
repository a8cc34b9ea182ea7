"""Plans a whole checkpoint without the engine, by the names that most models use."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from anycard.checkpoint import quant_config
from anycard.checkpoint.formats import registry
from anycard.checkpoint.headers import Headers, Tensor
from anycard.checkpoint.module_layouts import ModuleLayouts
from anycard.checkpoint.weight_layout import WeightLayout, round_up
from anycard.plan import experts, host_experts, layer_plans, linear, names, table
from anycard.plan.card_kernels import CardKernels
from anycard.plan.model_plan import LayerPlan


@dataclass(frozen=True, eq=False)
class Module:
    """A module of the checkpoint. Identical ones share one object, so 40,000 experts cost little."""

    leaf: str  # The last part of its name, such as "q_proj".
    tensors: Mapping[str, Tensor]
    stored: WeightLayout | None  # None if it is no matrix, or in a format that we leave to vLLM.

    @property
    def is_unread(self) -> bool:
        """Whether it is quantized, in a format that we leave to vLLM."""
        return self.stored is None and registry.quantized_codes(self.tensors) is not None

    @property
    def is_quantized(self) -> bool:
        return self.stored.quantized if self.stored else self.is_unread


@dataclass(frozen=True)
class Layer:
    """What vLLM builds as one: a module, the parts of a fused matrix, or routed experts."""

    parts: tuple[Module, ...] = ()
    experts: tuple[tuple[Module, ...], ...] = ()


@dataclass(frozen=True)
class Rank:
    """Tensor-parallel rank `number`, out of `of` ranks."""

    number: int = 0
    of: int = 1
    kv_heads: int = 0
    expert_parallel: bool = False
    host_experts: int = 0  # How many of each layer's experts are asked to be in the host's RAM.

    def ways(self, axis: names.Axis | None) -> int:
        """The number of different shards that the ranks make of a module."""
        if axis in ("whole", None):
            return 1
        return min(self.of, self.kv_heads or self.of) if axis == "heads" else self.of

    def experts(self, count: int) -> range:
        """The experts that this rank holds. The first ranks take any that are left over."""
        if not self.expert_parallel:
            return range(count)
        each, spare = divmod(count, self.of)
        start = self.number * each + min(self.number, spare)
        return range(start, start + (each + 1 if self.number < spare else each))


def layers(
    checkpoint: ModuleLayouts,
    columns_of: Callable[[str], int | None] = lambda _: None,
    sym_int4: bool = False,
) -> dict[str, Layer]:
    """Every module, under vLLM's name for its layer. `columns_of` gives inputs from the config."""
    known: dict[object, Module] = {}
    needs_columns: dict[tuple[str, ...], bool] = {}  # Asking for each module would be slow.
    fused: dict[str, dict[int, Module]] = defaultdict(dict)
    routed: dict[str, dict[int, list[Module]]] = defaultdict(lambda: defaultdict(list))
    for name, tensors in checkpoint.modules.items():
        parent, dot, leaf = name.rpartition(".")
        expert = names.EXPERT.fullmatch(name) if leaf in names.ROLES else None
        suffixes = tuple(tensors)
        if suffixes not in needs_columns:
            needs_columns[suffixes] = registry.columns_come_from_config(tensors)
        columns = columns_of(name) if needs_columns[suffixes] else None
        rounded = sym_int4 and _is_rounded_at_load(name)
        key = (leaf, columns, rounded, checkpoint.claim(name), *tensors.items())
        if key not in known:
            known[key] = Module(leaf, tensors, _stored(checkpoint, name, columns, rounded))
        if expert:
            routed[expert[1]][int(expert[2])].append(known[key])
        else:
            into, place = names.FUSED_INTO.get(leaf, (leaf, 0))
            fused[f"{parent}{dot}{into}"][place] = known[key]
    found = {
        name: Layer(parts=tuple(parts[place] for place in sorted(parts)))
        for name, parts in fused.items()
    }
    for name, by_number in routed.items():
        found[name] = Layer(experts=tuple(tuple(by_number[n]) for n in sorted(by_number)))
    return found


def _is_rounded_at_load(module: str) -> bool:
    axis = names.axis(module)
    is_linear = axis != "vocabulary" and names.NUMBERED.match(module)
    return bool(is_linear) and not names.LEFT_ALONE.search(module)


def _stored(
    checkpoint: ModuleLayouts, module: str, columns: int | None, rounded: bool
) -> WeightLayout | None:
    if not checkpoint.is_matrix(module):
        return None
    stored = checkpoint.stored(module, columns or checkpoint.columns(module) or 1)
    if stored and rounded and not stored.quantized:
        return WeightLayout.sym_int4(stored.rows, stored.columns)
    return stored


def rounded_experts(
    stacked: Module,
    hidden: int,
    layout_of: Callable[[int, int], WeightLayout] = WeightLayout.sym_int4,
) -> Layer | None:
    """16-bit experts that a checkpoint stacks in one tensor, once they are quantized at load."""
    down = stacked.tensors.get("down_proj") or stacked.tensors.get("down_proj.weight")
    if not down or len(down.shape) != 3 or "down_proj_bias" in stacked.tensors:
        return None
    inner = math.prod(down.shape[1:]) // hidden
    shapes = {
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
    }
    expert = tuple(Module(leaf, {}, layout_of(*shape)) for leaf, shape in shapes.items())
    return Layer(experts=(expert,) * down.shape[0])


def is_lowered(layer: Layer) -> bool:
    """Whether we read every matrix of the layer, and at least one of them is quantized."""
    layouts = [module.stored for group in {layer.parts, *layer.experts} for module in group]
    return all(layouts) and any(stored and stored.quantized for stored in layouts)


def lower(name: str, layer: Layer, card: CardKernels, rank: Rank) -> Iterator[LayerPlan]:
    """One rank's plan for a layer that `is_lowered`."""
    device = layer_plans.device_of(card)
    if not layer.experts:
        yield from layer_plans.of_linear(name, linear_plan(name, layer, card, rank), device)
        return
    counts = expert_matrices(layer, rank)
    if not any(stored.quantized for _, stored in counts):
        return
    split = (0, 1) if rank.expert_parallel else (rank.number, rank.of)
    own = rank.experts(len(layer.experts))
    moved = host_experts.count(rank.host_experts, len(own), len(layer.experts))
    on_host = _matrices_of(layer, own[len(own) - moved :])
    host_plan = host_experts.plan(on_host, *split) if moved and device == "gpu" else None
    if host_plan:
        counts, card = counts - on_host, host_experts.card_kernels_beside(card)
    if counts:
        yield from layer_plans.of_experts(name, experts.plan(counts, card, *split), counts, device)
    if host_plan:
        yield from layer_plans.of_experts(name, host_plan, on_host, "cpu")


def rows(name: str, layer: Layer, card: CardKernels, rank: Rank) -> Iterator[table.Row]:
    """`lower`, in words."""
    return map(table.row_of, lower(name, layer, card, rank))


def expert_matrices(layer: Layer, rank: Rank) -> Counter[experts.Matrix]:
    return _matrices_of(layer, rank.experts(len(layer.experts)))


def _matrices_of(layer: Layer, numbers: range) -> Counter[experts.Matrix]:
    counts: Counter[experts.Matrix] = Counter()
    own = Counter(layer.experts[number] for number in numbers)
    for expert, count in own.items():
        counts.update({(names.ROLES[m.leaf], m.stored): count for m in expert if m.stored})
    return counts


def linear_plan(name: str, layer: Layer, card: CardKernels, rank: Rank) -> linear.LinearPlan:
    parent = name.rpartition(".")[0]
    axes = [names.axis(f"{parent}.{module.leaf}") for module in layer.parts]
    parts = [
        linear.Part(module.leaf, module.stored, _own_rows(module.stored, axis, rank))
        for module, axis in zip(layer.parts, axes, strict=True)
        if module.stored
    ]
    split = (rank.number, rank.of) if axes[0] == "columns" else (0, 1)
    if layer.parts[0].leaf in names.TABLES:
        card = card.only_ours()
    return linear.plan(parts, card, *split)


def _own_rows(stored: WeightLayout, axis: names.Axis | None, rank: Rank) -> int:
    if axis == "vocabulary":
        return round_up(stored.rows, names.VOCABULARY_STEP) // rank.of
    return stored.rows // (1 if axis == "columns" else rank.ways(axis))


def plan(
    config: Mapping[str, Any],
    headers: Headers,
    card: CardKernels,
    ranks: int = 1,
    expert_parallel: bool = False,
) -> list[table.Row]:
    """The table of the first rank's lowered layers. It is empty for a format left to vLLM."""
    reader = quant_config.reader(config.get("quantization_config") or {})
    if reader is None:
        return []
    kv_heads = (config.get("text_config") or config).get("num_key_value_heads") or 0
    first = Rank(0, ranks, kv_heads, expert_parallel)
    found = layers(ModuleLayouts(headers, reader)).items()
    return [row for name, one in found if is_lowered(one) for row in rows(name, one, card, first)]
