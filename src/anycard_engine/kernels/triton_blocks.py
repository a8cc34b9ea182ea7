"""The codes and scales of GGUF's block encodings, laid out as `anycard_engine.kernels.blocks` says.

A quad is a word with a code in each byte, perhaps among other bits. Eight columns are two quads.
"""

import triton
import triton.language as tl

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard_engine.kernels.triton_tables import BIAS, EACH_BYTE, look_up, sealed, select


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


@triton.constexpr_function  # type: ignore[untyped-decorator]
def column_of(encoding: str, byte: int, ptx: bool) -> int:
    """The inverse of `byte_of`."""
    return byte % 2 * 4 + byte // 2 if ptx and BLOCK_ENCODINGS[encoding].table else byte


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
        mask = sealed(tl.full(low.shape, ((1 << LOW) - 1) * EACH_BYTE, tl.uint32), PTX, AMDGCN)
        quads = ()
        for quad in tl.static_range(FIRST, FIRST + 2):
            above = shifted(high, LOW - quad * (BITS - LOW) % 8)
            quads += (sealed(select(mask, low >> (quad * LOW % 8), above), PTX, AMDGCN),)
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
