"""Looks up 4-bit codes in a table of 16 bytes that is held in constants, four codes at a time."""

import triton
import triton.language as tl

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard_engine.kernels.triton_floats import opaque

BIAS = tl.constexpr(128)  # It is added to each value, so that a result is an unsigned byte.
EACH_BYTE = tl.constexpr(0x01010101)
# Multiplies by a 1 that NVIDIA's assembler cannot see. It would reload a constant at each use.
PINNED = tl.constexpr(
    "{.reg .b32 one; mov.b32 one, %lanemask_eq; popc.b32 one, one; mul.lo.u32 $0, $1, one;}"
)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _entry(encoding: str, code: int) -> int:
    return BLOCK_ENCODINGS[encoding].table[code] + int(BIAS.value)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _entries(encoding: str, first: int) -> int:
    """Four entries as a word."""
    table = BLOCK_ENCODINGS[encoding].table
    return int.from_bytes(bytes(value + BIAS.value for value in table[first : first + 4]), "little")


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _distances(encoding: str, first: int) -> int:
    """How far four entries are from entry 7, as a word. Tables rise, by under 128 on each side."""
    table = BLOCK_ENCODINGS[encoding].table
    distances = bytes(abs(value - table[7]) for value in table[first : first + 4])
    return int.from_bytes(distances, "little")


@triton.jit  # type: ignore[untyped-decorator]
def sealed(value: tl.tensor, PTX: tl.constexpr, AMDGCN: tl.constexpr) -> tl.tensor:
    """The same 32 bits, hidden from LLVM, whose rewrites of masks and floats add instructions."""
    if PTX:
        value = tl.inline_asm_elementwise("", "=r,0", [value], value.dtype, is_pure=True, pack=1)
    return opaque(value, AMDGCN)


@triton.jit  # type: ignore[untyped-decorator]
def select(mask: tl.tensor, ones: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """Each bit from `ones` where `mask` has a 1, else from `zeros`. It is one instruction."""
    return (ones ^ zeros) & mask ^ zeros


@triton.jit  # type: ignore[untyped-decorator]
def permute(low: tl.tensor, high: tl.tensor, picks: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Four of the eight bytes of two words. A pick is a nibble on NVIDIA, and a byte on Radeon."""
    ASSEMBLY: tl.constexpr = "prmt.b32 $0, $1, $2, $3;" if PTX else "v_perm_b32 $0, $2, $1, $3"
    REGISTERS: tl.constexpr = "=r,r,r,r" if PTX else "=v,v,v,v"
    return tl.inline_asm_elementwise(
        ASSEMBLY, REGISTERS, [low, high, picks], tl.uint32, is_pure=True, pack=1
    )


@triton.jit  # type: ignore[untyped-decorator]
def _pick(LOW: tl.constexpr, HIGH: tl.constexpr, picks: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    low, high = tl.full(picks.shape, LOW, tl.uint32), tl.full(picks.shape, HIGH, tl.uint32)
    if PTX:
        low = tl.inline_asm_elementwise(PINNED, "=r,r", [low], tl.uint32, is_pure=True, pack=1)
    return permute(low, high, picks, PTX)


@triton.jit  # type: ignore[untyped-decorator]
def _on_nvidia(codes: tl.tensor, flipped: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """A pick of 8 or more gives its byte's sign, here 0. So each half of the table answers only
    for its own codes, and the two answers can be added."""
    below = _pick(_distances(ENCODING, 0), _distances(ENCODING, 4), codes, True)
    values = tl.full(codes.shape, _entry(ENCODING, 7) * EACH_BYTE, tl.uint32) - below
    if _entry(ENCODING, 15) > _entry(ENCODING, 7):
        values += _pick(_distances(ENCODING, 8), _distances(ENCODING, 12), flipped, True)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _on_radeon(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    picks = codes & 0x07070707
    low = _pick(_entries(ENCODING, 0), _entries(ENCODING, 4), picks, False)
    high = _pick(_entries(ENCODING, 8), _entries(ENCODING, 12), picks, False)
    return permute(low, high, codes >> 1 & 0x04040404 | 0x03020100, False)


@triton.jit  # type: ignore[untyped-decorator]
def _by_bits(
    masks: tl.tuple, ENCODING: tl.constexpr, FIRST: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Chooses among the entries from FIRST on, by the low BITS bits of the codes."""
    if _entry(ENCODING, FIRST) == _entry(ENCODING, FIRST + (1 << BITS) - 1):
        values = tl.full(masks[0].shape, _entry(ENCODING, FIRST) * EACH_BYTE, tl.uint32)
    else:
        low = _by_bits(masks, ENCODING, FIRST, BITS - 1)
        high = _by_bits(masks, ENCODING, FIRST + (1 << (BITS - 1)), BITS - 1)
        values = select(masks[BITS - 1], high, low)
    return values


@triton.jit  # type: ignore[untyped-decorator]
def _on_any_card(codes: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    masks: tl.tuple = ()
    for bit in tl.static_range(4):
        masks += ((codes >> bit & EACH_BYTE) * 255,)
    return _by_bits(masks, ENCODING, 0, 4)


@triton.jit  # type: ignore[untyped-decorator]
def look_up(
    word: tl.tensor, ENCODING: tl.constexpr, PTX: tl.constexpr, AMDGCN: tl.constexpr
) -> tl.tuple:
    """Two words, with a byte for each of the eight codes of `word`.

    They are in the order of their columns, except on NVIDIA, where that is 0, 4, 1, 5, 2, 6, 3, 7.
    """
    if PTX:
        flipped = word ^ 0x88888888
        first = _on_nvidia(word, flipped, ENCODING)
        second = _on_nvidia(word >> 16, flipped >> 16, ENCODING)
    elif AMDGCN:
        first, second = _on_radeon(word, ENCODING), _on_radeon(word >> 4, ENCODING)
    else:
        first, second = _on_any_card(word, ENCODING), _on_any_card(word >> 4, ENCODING)
    return first, second
