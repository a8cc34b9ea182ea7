"""A tile of weights in one of GGUF's encodings, each computed in float32 and rounded once.

The tile is decoded in runs of eight columns. With whole blocks, Triton exchanges far more data
between threads.
"""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_blocks import (
    byte_of,
    code_bits,
    factors,
    first_bit,
    has_mins,
    low_bits,
    sub_blocks,
    two_quads,
    zero_code,
)
from anycard_engine.kernels.triton_dequantize import repeat, to_bfloat16
from anycard_engine.kernels.triton_floats import halves_of, interleave, opaque
from anycard_engine.kernels.triton_tables import EACH_BYTE


@triton.jit  # type: ignore[untyped-decorator]
def _load_runs(
    rows: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    ROW_ITEMS: tl.constexpr,
    ITEMS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """A step's COUNT items of each row, of ITEMS in all. Past those, it gives 0."""
    item = step * COUNT + tl.arange(0, COUNT)[None, :]
    if ITEMS % COUNT:
        tile = tl.load(rows + (row * ROW_ITEMS + item), mask=item < ITEMS, other=0)
    else:
        tile = tl.load(rows + (row * ROW_ITEMS + item))
    return tile


@triton.jit  # type: ignore[untyped-decorator]
def _load_plane(
    plane: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A word for each eight columns, shifted so that they are its first."""
    words = _load_runs(plane, row, step, BLOCKS * BITS, BLOCKS * WIDTH, BLOCK_K // 32 * WIDTH)
    if WIDTH < 4:
        shifts = tl.arange(0, BLOCK_K // 8) * 2 * WIDTH % 8
        words = repeat(words, BLOCK_K // 8) >> shifts[None, :]
    return words


@triton.jit  # type: ignore[untyped-decorator]
def _weights(
    quad: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    AT: tl.constexpr,
    WIDTH: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tuple:
    """`code * scale + offset` in float32, for each of a quad's codes."""
    if SUBNORMALS:  # A float16's low bits count in steps of 2^-24.
        MASK: tl.constexpr = (((1 << WIDTH) - 1) << AT) * 0x00010001
        first, third = halves_of(quad & MASK, AMDGCN)
        second, fourth = halves_of(quad >> 8 & MASK, AMDGCN)
        codes = first, second, third, fourth
        scale *= 2.0 ** (24 - AT)
    else:  # Radeon converts any byte of a register in one instruction.
        quad = opaque(quad >> AT & ((1 << WIDTH) - 1) * EACH_BYTE, AMDGCN)
        codes = quad & 255, quad >> 8 & 255, quad >> 16 & 255, quad >> 24
    weights: tl.tuple = ()
    for byte in tl.static_range(4):
        weights += (tl.fma(codes[byte].to(tl.float32), scale, offset),)
    return weights


@triton.jit  # type: ignore[untyped-decorator]
def dequantize_blocks(
    words: tl.tensor,
    item: tl.tensor,
    sub_scales: tl.tensor,
    row: tl.tensor,
    step: tl.tensor,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Reads a step's tile of weights, each rounded once, without their row's scale.

    `item` has a scale and any min for each equal run of the tile's columns.
    """
    BLOCKS: tl.constexpr = COLUMNS // 32
    LOW: tl.constexpr = low_bits(BITS)
    low, high, sub_item = _load_plane(words, row, step, BITS, LOW, BLOCKS, BLOCK_K), None, None
    if BITS > LOW:
        high = _load_plane(words + BLOCKS * LOW, row, step, BITS, BITS - LOW, BLOCKS, BLOCK_K)
    if sub_scales is not None:
        SUBS: tl.constexpr = sub_blocks(ENCODING)
        ITEMS: tl.constexpr = BLOCKS * SUBS
        sub_item = _load_runs(sub_scales, row, step, ITEMS, ITEMS, BLOCK_K // 32 * SUBS)
        item = repeat(item, BLOCK_K // 32 * SUBS)
    scale, least = factors(item, sub_item, ENCODING)
    scale = repeat(scale, BLOCK_K // 8)
    offset = -repeat(least, BLOCK_K // 8) if has_mins(ENCODING) else scale * -zero_code(ENCODING)
    quads = two_quads(low, high, 0, ENCODING, BITS, PTX, AMDGCN)
    by_byte: tl.tuple = ()
    for quad in tl.static_range(2):
        by_byte += _weights(
            quads[quad],
            scale,
            offset,
            first_bit(ENCODING, quad),
            code_bits(ENCODING),
            SUBNORMALS,
            AMDGCN,
        )
    by_column: tl.tuple = ()
    for column in tl.static_range(8):
        by_column += (by_byte[byte_of(ENCODING, column, PTX)],)
    weights = interleave(by_column, 0, 1)
    if PTX:
        # This hides how narrow the loads were. Triton would choose an operand layout to suit them,
        # which costs a move for each weight and rules out `ldmatrix`.
        weights = tl.inline_asm_elementwise(
            "", "=r,0", [weights], tl.float32, is_pure=False, pack=1
        )
    return to_bfloat16(weights) if DTYPE.is_bf16() and not PTX else weights.to(DTYPE)
