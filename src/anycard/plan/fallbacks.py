"""Whether a layer runs on a slow fallback, and what would put it on the card's tuned kernel."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels, gemm, table
from anycard.plan.card_kernels import CardKernels, Kernel
from anycard.plan.model_plan import LayerPlan

SHORTEST_FAST_GROUP = 16  # Our Triton kernels take a slow tile for groups that are no multiple.


@dataclass(frozen=True)
class Fallback:
    how: str  # The end of the sentence "These layers ...".
    advice: str


def find(
    gemm_kernel: Kernel,
    experts_kernel: Kernel | None,
    card: CardKernels,
    faulty: Collection[str] = (),
    stored: WeightLayout | None = None,
) -> Fallback | None:
    """None unless these kernels make a layer slow.

    `gemm_kernel` is that of a `Gemm`. `experts_kernel` is that of an `ExpertsPlan`, or None for a
    linear layer. `faulty` names the kernels that have failed the self-test on this card. `stored`
    is the layer's layout; without it, the advice is that for integers.
    """
    how = gemm_kernel.fallback
    if not how and experts_kernel and not gemm_kernel.batches_experts:
        how = experts_kernel.fallback
    if not how or _is_untimed(gemm_kernel.name, stored, card):
        return None
    is_fused = experts_kernel is not None and not card.experts[0].uses_linear_kernels
    kernels = [one for one in (card.experts if is_fused else card.linear) if not one.fallback]
    if stored and stored.encoding in BLOCK_ENCODINGS:
        return Fallback(how, _advice_for_blocks(kernels, faulty, stored))
    if stored and stored.is_float:
        return Fallback(how, _advice_for_floats(kernels, is_fused, faulty, stored))
    return Fallback(how, _advice(kernels, is_fused, faulty))


def of_layer(layer: LayerPlan, card: CardKernels, faulty: Collection[str] = ()) -> Fallback | None:
    """`find`, for a layer that we lower."""
    if layer.kernel is None or not isinstance(layer.layout, WeightLayout):
        return None
    experts_kernel = card_kernels.named(layer.experts_kernel) if layer.experts_kernel else None
    return find(card_kernels.named(layer.kernel), experts_kernel, card, faulty, layer.layout)


def is_untimed(layer: LayerPlan, card: CardKernels) -> bool:
    """Whether it runs on our kernel as the card's own path, which nobody has timed on that card."""
    return isinstance(layer.layout, WeightLayout) and _is_untimed(layer.kernel, layer.layout, card)


def _is_untimed(kernel: str | None, stored: WeightLayout | None, card: CardKernels) -> bool:
    ours = card.experts[-1]
    if not ours.untimed or kernel != ours.name or stored is None or stored.encoding != "int":
        return False
    bits = gemm.kernel_bits(stored)
    symmetric = stored.symmetric or stored.bits < bits  # Widened codes are symmetric.
    # If a tuned kernel takes such codes, something else has kept this layer off it.
    has_tuned = any(one.tuned and one.takes(bits, symmetric) for one in card.experts)
    return not has_tuned and stored.group % SHORTEST_FAST_GROUP == 0


def of(kernel: str, card: CardKernels, faulty: Collection[str] = ()) -> Fallback | None:
    """`find`, for a name as the log prints it, such as `Marlin` or `ExpertLoop/TileDequant`."""
    kernels = [card_kernels.named(name) for name in kernel.split("/")]
    return find(kernels[-1], kernels[0] if kernels[0].for_experts else None, card, faulty)


def layer_warnings(
    layers: Iterable[LayerPlan], card: CardKernels, faulty: Collection[str] = ()
) -> Iterator[str]:
    slow = [(layer, found) for layer in layers if (found := of_layer(layer, card, faulty))]
    for fallback in dict.fromkeys(found for _, found in slow):
        for group in table.kinds(table.rows(layer for layer, found in slow if found == fallback)):
            yield _warning(group, fallback)


def warnings(
    rows: Iterable[table.Row], card: CardKernels, faulty: Collection[str] = ()
) -> Iterator[str]:
    """`layer_warnings`, for the rows of layers that we lower."""
    for group in table.kinds(rows):
        if found := of(group.kernel, card, faulty):
            yield _warning(group, found)


def _warning(group: table.LayerGroup, found: Fallback) -> str:
    named = f"{group.count} x {', '.join(group.names)} ({group.layout})"
    return f"{group.kernel} is a slow fallback: {named} {found.how}. {found.advice}"


def _advice_for_blocks(
    kernels: Sequence[Kernel], faulty: Collection[str], stored: WeightLayout
) -> str:
    if failed := _failed([kernel for kernel in kernels if kernel.suits(stored)], faulty):
        return failed
    advice = "No vendor's kernel takes K-quants and their like exactly."
    for kernel in kernels:
        if "int" in kernel.encodings and kernel.takes(4, symmetric=True) and kernel.takes_group(32):
            return f"{advice} {kernel.name} takes the model's Q4_0 quant, which is less accurate."
    return advice


def _advice_for_floats(
    kernels: Sequence[Kernel], is_fused: bool, faulty: Collection[str], stored: WeightLayout
) -> str:
    is_grouped = stored.group < stored.columns
    fast = [kernel for kernel in kernels if kernel.suits(stored)]
    if stored.encoding == "fp8":
        fast = [kernel for kernel in fast if _takes_scales(kernel, stored, is_grouped)]
    if not fast:
        layers = "experts" if is_fused else "layers"
        return f"vLLM has no tuned kernel on this card for {layers} in {stored}."
    if failed := _failed(fast, faulty):
        return failed
    terms = "the layer's experts are all alike and fill" if is_fused else "the layer fills"
    terms += " its tiles on each rank"
    if all(kernel.needs_bfloat16 for kernel in fast):
        terms = f"the dtype is bfloat16 and {terms}"
    return f"{' or '.join(kernel.name for kernel in fast)} takes {stored}, if {terms}."


def _takes_scales(kernel: Kernel, stored: WeightLayout, is_grouped: bool) -> bool:
    """Whether FP8's scales can be repeated to suit the kernel."""
    if not is_grouped and kernel.channel_wise:
        return True
    shared = math.gcd(
        stored.group if is_grouped else 0, stored.row_block if kernel.square_blocks else 0
    )
    sizes = (*kernel.groups, kernel.group_multiple)
    return any(size and shared % size == 0 for size in sizes)


def _failed(fast: Sequence[Kernel], faulty: Collection[str]) -> str:
    names = " and ".join(kernel.name for kernel in fast if kernel.name in faulty)
    return names and f"{names} failed a trial on this card; `anycard verify` tries again."


def _advice(kernels: Sequence[Kernel], is_fused: bool, faulty: Collection[str]) -> str:
    fast = [kernel for kernel in kernels if kernel.takes(4, symmetric=True)]
    if not fast:
        return "vLLM has no tuned kernel for integer experts on this card, whatever their layout."
    if failed := _failed(fast, faulty):
        return failed
    weights = "4-bit weights in groups of 128"
    if not any(kernel.takes(4, symmetric=False) for kernel in fast):
        weights = f"symmetric {weights}"
    terms = (
        "if a layer's experts are all alike, with no act-order and no group split between ranks"
        if is_fused
        else "in layers large enough to fill its tiles"
    )
    return f"{' or '.join(kernel.name for kernel in fast)} takes {weights}, {terms}."
