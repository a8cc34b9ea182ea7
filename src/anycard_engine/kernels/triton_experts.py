"""The steps of a layer of experts around its products. Each reads the router's ids itself.

A pair whose expert is not on this rank is skipped by every step, so no buffer needs clearing.
"""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_routing import follow
from anycard_engine.kernels.triton_vector import row_sums


@triton.jit  # type: ignore[untyped-decorator]
def _activated(
    gate: tl.tensor,
    up: tl.tensor,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
) -> tl.tensor:
    """As `experts.Activation` describes. `up` is None for experts that have only two matrices."""
    if LIMIT is not None:
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if FUNCTION == "silu":
        result = gate * tl.sigmoid(ALPHA * gate)
    elif FUNCTION == "gelu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.5**0.5))
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), and 2 sqrt(2 / pi) is 1.59...
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    else:
        tl.static_assert(FUNCTION == "relu2")
        result = tl.maximum(gate, 0.0) * tl.maximum(gate, 0.0)
    if up is not None:
        result *= up + BETA
    return result


@triton.jit  # type: ignore[untyped-decorator]
def _clear_padding(
    hidden: tl.tensor, INNER: tl.constexpr, LEAD: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Writes the zeros around one pair's features, which down's padded columns read."""
    for first in range(0, WIDTH - INNER, 32):
        index = first + tl.arange(0, 32)
        column = tl.where(index < LEAD, index, index + INNER)
        zeros = tl.zeros((32,), tl.float32).to(hidden.dtype.element_ty)
        tl.store(hidden + column, zeros, mask=column < WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def gate_up_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    sub_scales: tl.tensor,
    up_x: tl.tensor,
    up_words: tl.tensor,
    up_scales: tl.tensor,
    up_zeros: tl.tensor,
    up_row_scales: tl.tensor,
    up_sub_scales: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    biases: tl.tensor,
    hidden: tl.tensor,
    INNER: tl.constexpr,
    LEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """ROWS of one pair's INNER features: gate, up, their biases and the activation, in float32."""
    pair = tl.program_id(1).to(tl.int64)
    expert = follow(tl.load(ids + pair), expert_map, None).to(tl.int64)
    if expert < 0:
        return
    first_row = tl.program_id(0) * ROWS
    n = first_row + tl.arange(0, ROWS)
    above, left = expert * INNER + first_row, INNER - first_row
    start = pair // PAIRS_PER_INPUT * COLUMNS
    gate = row_sums(
        x + start, words, scales, zeros, row_scales, sub_scales, above, left,
        COLUMNS, ENCODING, BITS, GROUP, SUBNORMALS, PTX, AMDGCN, ROWS, LANES, WORDS,
    )  # fmt: skip
    up = None
    if up_words is not None:
        up = row_sums(
            up_x + start, up_words, up_scales, up_zeros, up_row_scales, up_sub_scales, above, left,
            COLUMNS, ENCODING, BITS, GROUP, SUBNORMALS, PTX, AMDGCN, ROWS, LANES, WORDS,
        )  # fmt: skip
    if biases is not None:
        biases += expert * (2 * INNER)
        gate += tl.load(biases + n, mask=n < INNER, other=0).to(tl.float32)
        if up_words is not None:
            up += tl.load(biases + INNER + n, mask=n < INNER, other=0).to(tl.float32)
    result = _activated(gate, up, FUNCTION, LIMIT, ALPHA, BETA)
    hidden += pair * WIDTH
    tl.store(hidden + LEAD + n, result.to(hidden.dtype.element_ty), mask=n < INNER)
    if WIDTH > INNER:  # noqa: SIM102  Triton settles this condition as it compiles.
        if first_row == 0:
            _clear_padding(hidden, INNER, LEAD, WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def activation_kernel(
    projected: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    biases: tl.tensor,
    hidden: tl.tensor,
    INNER: tl.constexpr,
    LEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
    LIMIT: tl.constexpr,
    ALPHA: tl.constexpr,
    BETA: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What `gate_up_kernel` does after its products, for a row of gate's outputs and then up's."""
    pair = tl.program_id(0).to(tl.int64)
    expert = follow(tl.load(ids + pair), expert_map, None).to(tl.int64)
    if expert < 0:
        return
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    n = column - LEAD
    inside = (n >= 0) & (n < INNER)
    projected += pair * (2 * INNER if GATED else INNER)
    gate = tl.load(projected + n, mask=inside, other=0).to(tl.float32)
    up = None
    if GATED:
        up = tl.load(projected + INNER + n, mask=inside, other=0).to(tl.float32)
    if biases is not None:
        biases += expert * (2 * INNER)
        gate += tl.load(biases + n, mask=inside, other=0).to(tl.float32)
        if GATED:
            up += tl.load(biases + INNER + n, mask=inside, other=0).to(tl.float32)
    # Every activation takes 0 to 0, which fills the padding.
    result = _activated(gate, up, FUNCTION, LIMIT, ALPHA, BETA)
    tl.store(hidden + pair * WIDTH + column, result.to(hidden.dtype.element_ty), column < WIDTH)


@triton.jit  # type: ignore[untyped-decorator]
def combine_kernel(
    outputs: tl.tensor,
    ids: tl.tensor,
    expert_map: tl.tensor,
    shares: tl.tensor,
    biases: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    CHOICES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds down's biases, and sums a token's pairs by the router's weights, in a fixed order."""
    token = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        expert = follow(tl.load(ids + pair), expert_map, None)
        wanted = (n < WIDTH) & (expert >= 0)
        output = tl.load(outputs + pair * WIDTH + n, mask=wanted, other=0).to(tl.float32)
        if biases is not None:
            output += tl.load(biases + expert * WIDTH + n, mask=wanted, other=0).to(tl.float32)
        total += output * tl.load(shares + pair, mask=expert >= 0, other=0).to(tl.float32)
    tl.store(out + token * WIDTH + n, total.to(out.dtype.element_ty), mask=n < WIDTH)
