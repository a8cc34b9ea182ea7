"""A whole layer of experts on our Triton kernels, from the router's choices to the layer's output.

A few tokens take three launches: gate and up with the activation, down, and the weighted sum. More
tokens are first sorted by expert, and run on the matrix kernel. Only shapes decide what is launched.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import triton
from torch import Tensor
from torch.nn.functional import pad

from anycard_engine.kernels import portable, triton_cards, triton_launch
from anycard_engine.kernels.triton_experts import activation_kernel, combine_kernel, gate_up_kernel
from anycard_engine.kernels.triton_launch import COPY_BLOCK, Blocks, Weights

Function = Literal["silu", "gelu", "gelu_tanh", "relu2"]


class Activation(NamedTuple):
    """`function(gate) * (up + beta)`, or `function(gate)` if the experts have no up."""

    function: Function = "silu"
    limit: float | None = None  # Gate is first clamped to this from above, and up on both sides.
    alpha: float = 1.0  # SiLU is `gate * sigmoid(alpha * gate)`.
    beta: float = 0.0


class Stack(NamedTuple):
    """The matrices of one role and layout, from whichever experts have it."""

    weights: Weights
    places: Tensor  # Each expert's matrix in the stack, or -1. One more entry is -1.
    gather: Tensor | None = None  # For act-order, the input that each column of a matrix reads.
    padding: tuple[int, int] = (0, 0)  # The columns before and after those that have an input.

    @property
    def experts(self) -> int:
        return len(self.places) - 1

    @property
    def is_whole(self) -> bool:
        """Whether it has every expert's matrix. Those must then be in the experts' order."""
        return len(self.weights.words) == self.experts

    @property
    def layout(self) -> tuple[object, ...]:
        """Stacks in which this is equal can share a launch."""
        weights = self.weights
        absent = weights.zeros is None, self.gather is None
        return weights.words.shape, weights.bits, weights.group, weights.encoding, *absent


class Layer(NamedTuple):
    """Each role's stacks together hold one matrix for every expert of this rank."""

    gate: Sequence[Stack]
    up: Sequence[Stack]  # Empty if the activation is not gated.
    down: Sequence[Stack]
    activation: Activation
    expert_map: Tensor | None = None  # From the router's ids to this rank's experts, or -1.
    gate_up_biases: Tensor | None = None  # For each expert, gate's and then up's.
    down_biases: Tensor | None = None

    @property
    def inner(self) -> int:
        return self.gate[0].weights.rows


def forward(layer: Layer, x: Tensor, shares: Tensor, ids: Tensor) -> Tensor:
    """For each token, the sum of its experts' outputs times its `shares`. An id of -1 adds nothing."""
    tokens, choices = ids.shape
    width, experts = x.shape[1], layer.down[0].experts
    out = x.new_empty(tokens, width)
    if not tokens:
        return out
    x, ids = x.contiguous(), ids.contiguous()
    if portable.is_worth_sorting(ids, portable.routed_experts(experts, layer.expert_map)):
        blocks = Blocks(*portable.sort_pairs(ids, experts, layer.expert_map))
    else:
        blocks = Blocks(None, ids.view(-1), 1, layer.expert_map)

    # Down's input is written with its padding, unless the stacks differ in theirs.
    paddings = {stack.padding for stack in layer.down}
    padding = paddings.pop() if len(paddings) == 1 else (0, 0)
    hidden = x.new_empty(ids.numel(), layer.inner + sum(padding))
    if blocks.size == 1 and _can_fuse([*layer.gate, *layer.up]):
        _fused_gate_up(layer, hidden, padding[0], x, blocks)
    else:
        _separate_gate_up(layer, hidden, padding[0], x, ids, blocks)

    outputs = x.new_empty(ids.numel(), width)
    for stack in layer.down:
        _product(outputs, hidden, stack, blocks)
    combine_kernel[tokens, triton.cdiv(width, COPY_BLOCK)](
        *(outputs, ids, layer.expert_map, shares.contiguous(), layer.down_biases, out),
        WIDTH=width,
        CHOICES=choices,
        BLOCK=COPY_BLOCK,
    )
    return out


def _can_fuse(stacks: Sequence[Stack]) -> bool:
    return (
        all(stack.is_whole for stack in stacks)
        and len({(stack.layout, stack.padding) for stack in stacks}) == 1
        and triton_launch.suits_vector_kernel(stacks[0].weights)
    )


def _padded(x: Tensor, stack: Stack) -> Tensor:
    return x if x.shape[1] == stack.weights.columns else pad(x, stack.padding)


def _product(out: Tensor, x: Tensor, stack: Stack, blocks: Blocks) -> None:
    # Sorted pairs leave empty blocks, which the last of the places marks.
    if blocks.pairs is not None or not stack.is_whole:
        blocks = blocks._replace(places=stack.places)
    if stack.gather is not None:
        x = triton_launch.gathered(x, stack.gather, blocks, len(out))
    triton_launch.product(out, _padded(x, stack), stack.weights, blocks)


def _activation_options(layer: Layer, hidden: Tensor, lead: int) -> dict[str, Any]:
    constants = {name.upper(): value for name, value in layer.activation._asdict().items()}
    return constants | {"INNER": layer.inner, "LEAD": lead, "WIDTH": hidden.shape[1]}


def _fused_gate_up(layer: Layer, hidden: Tensor, lead: int, x: Tensor, blocks: Blocks) -> None:
    gate, up = layer.gate[0], layer.up[0] if layer.up else None
    count = len(hidden)
    if gate.gather is None:
        gate_x = up_x = _padded(x, gate)
    else:
        both = triton_launch.gathered(x, gate.gather, blocks, count, up.gather if up else None)
        gate_x, up_x = both[:count], both[-count:]
    up_tensors = up.weights.tensors if up else (None,) * len(gate.weights.tensors)
    card = triton_cards.card(x.device)
    options = triton_launch.vector_options(card, gate.weights, count * layer.inner)
    gate_up_kernel[triton.cdiv(layer.inner, options["ROWS"]), count](
        *(gate_x, *gate.weights.tensors, up_x, *up_tensors),
        *(blocks.slots, layer.expert_map, layer.gate_up_biases, hidden),
        PAIRS_PER_INPUT=count // len(gate_x),
        **_activation_options(layer, hidden, lead),
        **options,
    )


def _separate_gate_up(
    layer: Layer, hidden: Tensor, lead: int, x: Tensor, ids: Tensor, blocks: Blocks
) -> None:
    inner, is_gated = layer.inner, bool(layer.up)
    projected = x.new_empty(len(hidden), 2 * inner if is_gated else inner)
    for stack in layer.gate:
        _product(projected[:, :inner], x, stack, blocks)
    for stack in layer.up:
        _product(projected[:, inner:], x, stack, blocks)
    activation_kernel[len(hidden), triton.cdiv(hidden.shape[1], COPY_BLOCK)](
        *(projected, ids, layer.expert_map, layer.gate_up_biases, hidden),
        **_activation_options(layer, hidden, lead),
        GATED=is_gated,
        BLOCK=COPY_BLOCK,
    )
