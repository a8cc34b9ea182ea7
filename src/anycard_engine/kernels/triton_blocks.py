"""The codes and scales of GGUF's block encodings, laid out as `anycard_engine.kernels.blocks` says.

A quad is a word with a code in each byte, perhaps among other bits. Eight columns are two quads.
"""

import triton
import triton.language as tl

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard_engine.kernels.triton_dequantize import repeat, to_bfloat16
from anycard_engine.kernels.triton_floats import halves_of, interleave, opaque
from anycard_engine.kernels.triton_tables import BIAS, EACH_BYTE, look_up, select


@triton.constexpr_function  # type: ignore[untyped-decorator]
def has_blocks(encoding: str) -> bool:
    return encoding in BLOCK_ENCODINGS


@triton.constexpr_function  # type: ignore[untyped-decorator]
def has_mins(encoding: str) -> bool:
    return BLOCK_ENCODINGS[encoding].has_mins


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _has_table(encoding: str) -> bool:
    return bool(BLOCK_ENCODINGS[encoding].table)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def sub_blocks(encoding: str) -> int:
    """In a block. Without sub-scales, the whole block counts as one."""
    return 2 if BLOCK_ENCODINGS[encoding].sub_block == 16 else 1


@triton.constexpr_function  # type: ignore[untyped-decorator]
def low_bits(bits: int) -> int:
    """The width of the low plane."""
    return 4 if bits >= 4 else 2


@triton.constexpr_function  # type: ignore[untyped-decorator]
def code_bits(encoding: str) -> int:
    """In a quad, where a table's value has taken the place of its code."""
    kind = BLOCK_ENCODINGS[encoding]
    return 8 if kind.table else kind.bits


@triton.constexpr_function  # type: ignore[untyped-decorator]
def zero_code(encoding: str) -> int:
    kind = BLOCK_ENCODINGS[encoding]
    return int(BIAS.value) if kind.table else kind.zero


@triton.constexpr_function  # type: ignore[untyped-decorator]
def first_bit(encoding: str, quad: int) -> int:
    """Where the codes start in the bytes of a block's quad. A lone plane is not shifted."""
    kind = BLOCK_ENCODINGS[encoding]
    return quad * kind.bits % 8 if kind.bits in (2, 4) and not kind.table else 0


@triton.constexpr_function  # type: ignore[untyped-decorator]
def byte_of(encoding: str, column: int, ptx: bool) -> int:
    """Which of the eight bytes of two quads has this column."""
    return column % 4 * 2 + column // 4 if ptx and BLOCK_ENCODINGS[encoding].table else column


@triton.jit  # type: ignore[untyped-decorator]
def shifted(word: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return word << LEFT if LEFT >= 0 else word >> -LEFT


@triton.jit  # type: ignore[untyped-decorator]
def two_quads(
    low: tl.tensor,
    high: tl.tensor,
    FIRST: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tuple:
    """A block's quad number FIRST and the next, from the word of each plane that holds them."""
    LOW: tl.constexpr = low_bits(BITS)
    low = low.to(tl.uint32, bitcast=True)
    if _has_table(ENCODING):
        quads: tl.tuple = look_up(low, ENCODING, PTX, AMDGCN)
    elif BITS == LOW:
        quads = low, low
    else:
        high = high.to(tl.uint32, bitcast=True)
        mask = tl.full(low.shape, ((1 << LOW) - 1) * EACH_BYTE, tl.uint32)
        quads = ()
        for quad in tl.static_range(FIRST, FIRST + 2):
            above = shifted(high, LOW - quad * (BITS - LOW) % 8)
            quads += (opaque(select(mask, low >> (quad * LOW % 8), above), AMDGCN),)
    return quads


@triton.jit  # type: ignore[untyped-decorator]
def _low_half(item: tl.tensor) -> tl.tensor:
    return item.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def factors(item: tl.tensor, sub_item: tl.tensor, ENCODING: tl.constexpr) -> tl.tuple:
    """A sub-block's scale and min, which are exact in float32. Without mins, the second is 0.

    `item` has its group's scale and min, and `sub_item`, which is signed, its own.
    """
    if has_mins(ENCODING):
        scale, least = _low_half(item), _low_half(item >> 16)
        if sub_item is not None:
            if sub_blocks(ENCODING) == 2:
                scale *= (sub_item & 15).to(tl.float32)
                least *= (sub_item >> 4 & 15).to(tl.float32)
            else:
                scale *= sub_item.to(tl.int8).to(tl.float32)
                least *= (sub_item >> 8).to(tl.float32)
    else:
        scale, least = item.to(tl.float32), tl.zeros(item.shape, tl.float32)
        if sub_item is not None:
            scale *= sub_item.to(tl.float32)
    return scale, least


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
        words = repeat(words, BLOCK_K // 8) >> (tl.arange(0, BLOCK_K // 8) * 2 * WIDTH % 8)[None, :]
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
        MASK: tl.constexpr = ((1 << WIDTH) - 1 << AT) * 0x00010001
        first, third = halves_of(quad & MASK, AMDGCN)
        second, fourth = halves_of(quad >> 8 & MASK, AMDGCN)
        codes = first, second, third, fourth
        scale *= 2.0 ** (24 - AT)
    else:  # Radeon converts any byte of a register in one instruction.
        quad = opaque(quad >> AT & ((1 << WIDTH) - 1) * EACH_BYTE, AMDGCN)
        codes = quad & 255, quad >> 8 & 255, quad >> 16 & 255, quad >> 24
    weights: tl.tuple = ()
    for byte in tl.static_range(4):
        weights += (codes[byte].to(tl.float32) * scale + offset,)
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
    return to_bfloat16(weights) if DTYPE.is_bf16() and not PTX else weights.to(DTYPE)
