"""One token times a block of 32 weights in one of GGUF's encodings, in float32.

Converting integers is slow, so a code's bits are masked and read as a float. Zero points, scales
and mins are applied once, to the sums of a sub-block.
"""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_blocks import (
    code_bits,
    column_of,
    factors,
    first_bit,
    has_mins,
    low_bits,
    shifted,
    sub_blocks,
    two_quads,
    zero_code,
)
from anycard_engine.kernels.triton_floats import halves_of
from anycard_engine.kernels.triton_tables import permute, sealed

SUBNORMAL_GAIN = tl.constexpr(2.0**85)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _lift(width: int, at: int) -> int:
    """What `_lifted_dot` adds to each code. A narrow code gets less, to keep the sum's digits."""
    return 1024 if width > 4 else 256 >> at


@triton.constexpr_function  # type: ignore[untyped-decorator]
def _float16_bits(power_of_two: int) -> int:
    return (14 + power_of_two.bit_length()) << 10


@triton.jit  # type: ignore[untyped-decorator]
def _lifted_dot(
    dot: tl.tensor,
    quad: tl.tensor,
    inputs: tl.tuple,
    AT: tl.constexpr,
    WIDTH: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tensor:
    """Adds `(code + lift) * input`. Two codes at once become the mantissas of float16 values."""
    LEFT: tl.constexpr = 0 if WIDTH > 4 else 2
    MASK: tl.constexpr = (((1 << WIDTH) - 1) << (AT + LEFT)) * 0x00010001
    POWERS: tl.constexpr = _float16_bits(_lift(WIDTH, AT)) * 0x00010001
    for byte in tl.static_range(2):
        if AMDGCN and WIDTH == 8:  # Whole bytes need no mask, so one instruction places them.
            powers = tl.full(quad.shape, POWERS, tl.uint32)
            picks = tl.full(quad.shape, 0x07020500 + byte * 0x00010001, tl.uint32)
            pair = permute(quad, powers, picks, False)
        else:
            pair = shifted(quad, LEFT - 8 * byte) & MASK | POWERS
        near, far = halves_of(pair, AMDGCN)
        dot += near.to(tl.float32) * inputs[byte]
        dot += far.to(tl.float32) * inputs[byte + 2]
    return dot


@triton.jit  # type: ignore[untyped-decorator]
def _subnormal_dot(
    dot: tl.tensor,
    quad: tl.tensor,
    inputs: tl.tuple,
    AT: tl.constexpr,
    WIDTH: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """Adds `code * input / SUBNORMAL_GAIN`: a float's low 24 bits count in steps of 2^-149."""
    MASK: tl.constexpr = ((1 << WIDTH) - 1) << AT
    for byte in tl.static_range(3):
        code = (quad & (MASK << 8 * byte)).to(tl.float32, bitcast=True)
        dot += code * (inputs[byte] * 2.0 ** (64 - AT - 8 * byte))
    top = quad >> 24 if WIDTH == 8 else sealed(quad >> 24, PTX, False) & MASK
    return dot + top.to(tl.float32, bitcast=True) * (inputs[3] * 2.0 ** (64 - AT))


@triton.jit  # type: ignore[untyped-decorator]
def _sums(
    quads: tl.tuple,
    inputs: tl.tuple,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    ENCODING: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tuple:
    """The sums of `value * input` and of `input`, over COUNT quads."""
    WIDTH: tl.constexpr = code_bits(ENCODING)
    # The lift and the zero point add the same to every row, so each sum starts that much lower.
    summed, excess = tl.zeros_like(inputs[0][0]), tl.zeros_like(inputs[0][0])
    for quad in tl.static_range(FIRST, FIRST + COUNT):
        four = inputs[quad][0] + inputs[quad][1] + inputs[quad][2] + inputs[quad][3]
        summed += four
        if not SUBNORMALS:
            excess -= four * (_lift(WIDTH, first_bit(ENCODING, quad)) + zero_code(ENCODING))
    if SUBNORMALS and zero_code(ENCODING):
        excess = summed * (-zero_code(ENCODING) / SUBNORMAL_GAIN)
    dot = tl.broadcast_to(excess, quads[0].shape)
    for quad in tl.static_range(FIRST, FIRST + COUNT):
        if SUBNORMALS:
            dot = _subnormal_dot(
                dot, quads[quad], inputs[quad], first_bit(ENCODING, quad), WIDTH, PTX
            )
        else:
            dot = _lifted_dot(
                dot, quads[quad], inputs[quad], first_bit(ENCODING, quad), WIDTH, AMDGCN
            )
    return dot * SUBNORMAL_GAIN if SUBNORMALS else dot, summed


@triton.jit  # type: ignore[untyped-decorator]
def add_block(
    total: tl.tensor,
    words: tl.tuple,
    inputs: tl.tuple,
    item: tl.tensor,
    sub_items: tl.tuple,
    ENCODING: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tensor:
    """Adds each thread's block to `total`.

    `words` has the low plane's and then the high one's. `inputs` has four tuples of eight.
    """
    BITS: tl.constexpr = len(words)
    LOW: tl.constexpr = low_bits(BITS)
    SUBS: tl.constexpr = sub_blocks(ENCODING)
    quads: tl.tuple = ()
    by_quad: tl.tuple = ()
    for part in tl.static_range(4):
        high = words[LOW + part * (BITS - LOW) // 4] if BITS > LOW else None
        quads += two_quads(words[part * LOW // 4], high, 2 * part, ENCODING, BITS, PTX, AMDGCN)
        by_byte: tl.tuple = ()
        for byte in tl.static_range(8):
            by_byte += (inputs[part][column_of(ENCODING, byte, PTX)],)
        by_quad += (by_byte[:4], by_byte[4:])
    for sub in tl.static_range(SUBS):
        dot, summed = _sums(quads, by_quad, sub * 4, 8 // SUBS, ENCODING, SUBNORMALS, PTX, AMDGCN)
        scale, least = factors(item, None if sub_items is None else sub_items[sub], ENCODING)
        total += dot * scale
        if has_mins(ENCODING):
            total -= summed * least
    return total
