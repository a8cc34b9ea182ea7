"""FP8 and FP4 codes and their scales, decoded by moving bits, so that no card needs FP8 hardware.

A code's sign, exponent and mantissa go to their places in a float16, two codes to a register. That
gives its value over a power of two, which `gain` returns. It also makes a subnormal code a
subnormal float16, so without SUBNORMALS those codes take a few more steps.
"""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_dequantize import repeat, to_bfloat16

SIGNS = tl.constexpr(0x80008000)


@triton.constexpr_function  # type: ignore[untyped-decorator]
def gain(bits: int, subnormals: bool) -> float:
    """What the results of `decode` must be multiplied by."""
    if bits == 8:
        return 2.0**8 if subnormals else 1.0
    return 2.0**14 if subnormals else 2.0**13


@triton.jit  # type: ignore[untyped-decorator]
def opaque(value: tl.tensor, AMDGCN: tl.constexpr) -> tl.tensor:
    """The same value, in whole registers. Otherwise Radeon's compiler works a code at a time."""
    if AMDGCN:
        PACK: tl.constexpr = 32 // value.dtype.primitive_bitwidth
        value = tl.inline_asm_elementwise("", "=v,0", [value], value.dtype, is_pure=True, pack=PACK)
    return value


@triton.jit  # type: ignore[untyped-decorator]
def _halves(pair: tl.tensor) -> tl.tensor:
    return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16))


@triton.jit  # type: ignore[untyped-decorator]
def halves_of(pair: tl.tensor, AMDGCN: tl.constexpr) -> tl.tuple:
    """A word's two float16 values."""
    return _halves(opaque(pair, AMDGCN)).to(tl.float16, bitcast=True).split()


@triton.jit  # type: ignore[untyped-decorator]
def _e4m3_pair(word: tl.tensor, SUBNORMALS: tl.constexpr, AMDGCN: tl.constexpr) -> tl.tuple:
    """Bytes 1 and 3."""
    magnitudes = word >> 1 & 0x3F803F80
    if not SUBNORMALS:
        # With float16's bias, a subnormal code reads as half its value plus 2^-7. Undoing that
        # makes such a code smaller and no other, so the lesser of the two is always right.
        normal = opaque(_halves(magnitudes + 0x20002000), AMDGCN)
        subnormal = normal.to(tl.float16, bitcast=True) * 2.0 - 2.0**-6
        lesser = opaque(tl.minimum(normal, subnormal.to(tl.int16, bitcast=True)), AMDGCN)
        low, high = lesser.to(tl.uint16, bitcast=True).to(tl.uint32).split()
        magnitudes = high << 16 | low
    return halves_of(word & SIGNS | magnitudes, AMDGCN)


@triton.jit  # type: ignore[untyped-decorator]
def _normal_e2m1(word: tl.tensor) -> tl.tensor:
    """Eight magnitudes with a third exponent bit for the sign, and 1 added to the exponent.

    That makes 0.5 normal: 0 stays, 1 becomes 2, and the others grow by 2.
    """
    magnitudes = word & 0x77777777
    from_two = (magnitudes + 0x66666666) >> 3 & 0x11111111
    return magnitudes + from_two + (word & 0x11111111 | from_two)


@triton.jit  # type: ignore[untyped-decorator]
def _e2m1_quad(
    signs: tl.tensor, magnitudes: tl.tensor, SUBNORMALS: tl.constexpr, AMDGCN: tl.constexpr
) -> tl.tuple:
    """Four codes, with their signs at bit 7 of each byte and their magnitudes from bit 1 up."""
    KEPT: tl.constexpr = 0x8E008E00 if SUBNORMALS else 0x9E009E00
    signs, magnitudes = opaque(signs, AMDGCN), opaque(magnitudes, AMDGCN)
    tops = opaque(signs & 0x80808080 | magnitudes & 0x7F7F7F7F, AMDGCN)
    first, third = halves_of(tops << 8 & KEPT, AMDGCN)
    second, fourth = halves_of(tops & KEPT, AMDGCN)
    return first, second, third, fourth


@triton.jit  # type: ignore[untyped-decorator]
def decode(
    word: tl.tensor, BITS: tl.constexpr, SUBNORMALS: tl.constexpr, AMDGCN: tl.constexpr
) -> tl.tuple:
    """A float16 for each code of a word, in the order of their columns."""
    word = word.to(tl.uint32, bitcast=True)
    if BITS == 8:
        even = _e4m3_pair(word << 8, SUBNORMALS, AMDGCN)
        odd = _e4m3_pair(word, SUBNORMALS, AMDGCN)
    else:
        magnitudes = word if SUBNORMALS else _normal_e2m1(word)
        even = _e2m1_quad(word << 4, magnitudes << 1, SUBNORMALS, AMDGCN)
        odd = _e2m1_quad(word, magnitudes >> 3, SUBNORMALS, AMDGCN)
    codes: tl.tuple = ()
    for index in tl.static_range(16 // BITS):
        codes += (even[index], odd[index])
    return codes


@triton.jit  # type: ignore[untyped-decorator]
def decode_scales(
    item: tl.tensor, ENCODING: tl.constexpr, SUBNORMALS: tl.constexpr, AMDGCN: tl.constexpr
) -> tl.tuple:
    """The scales in an item, in float32: one, or two of NVFP4's. An E8M0 byte of 0 reads as 0."""
    if ENCODING == "nvfp4":
        bits = item.to(tl.uint32)
        low, high = _e4m3_pair(bits << 8 | bits << 16 & 0xFF000000, SUBNORMALS, AMDGCN)
        GAIN: tl.constexpr = gain(8, SUBNORMALS)
        scales: tl.tuple = low.to(tl.float32) * GAIN, high.to(tl.float32) * GAIN
    elif item.dtype == tl.uint8:
        scales = ((item.to(tl.int32) << 23).to(tl.float32, bitcast=True),)
    else:
        scales = (item.to(tl.float32),)
    return scales


@triton.jit  # type: ignore[untyped-decorator]
def interleave(tiles: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Every STEP-th tile from FIRST on, a column of each in turn."""
    if len(tiles) == STEP:
        merged = tiles[FIRST]
    else:
        even, odd = interleave(tiles, FIRST, 2 * STEP), interleave(tiles, FIRST + STEP, 2 * STEP)
        merged = tl.interleave(even, odd)
    return merged


@triton.jit  # type: ignore[untyped-decorator]
def _scaled(codes: tl.tuple, scales: tl.tensor) -> tl.tensor:
    WORDS: tl.constexpr = codes[0].shape[1]
    if scales.shape[1] > WORDS:  # An odd group ends inside a word.
        weights = interleave(codes, 0, 1).to(tl.float32) * repeat(scales, WORDS * len(codes))
    else:  # Threads may have to exchange scales, so they get one for a word, not for a code.
        scales = repeat(scales, WORDS)
        products: tl.tuple = ()
        for index in tl.static_range(len(codes)):
            products += (codes[index].to(tl.float32) * scales,)
        weights = interleave(products, 0, 1)
    return weights


@triton.jit  # type: ignore[untyped-decorator]
def dequantize_floats(
    words: tl.tensor,
    scale: tl.tensor,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    DTYPE: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tensor:
    """A tile of weights, each rounded at most once, without their row's scale.

    `scale` has a column for each equal run of the tile's columns, or is None.
    """
    GAIN: tl.constexpr = gain(BITS, SUBNORMALS)
    codes = decode(words, BITS, SUBNORMALS, AMDGCN)
    if scale is None:
        weights = (interleave(codes, 0, 1) * GAIN).to(tl.float32)
    else:
        scales = decode_scales(scale, ENCODING, SUBNORMALS, AMDGCN)[0]
        if ENCODING == "fp8" or ENCODING == "nvfp4":
            weights = _scaled(codes, scales * GAIN)
        elif DTYPE.is_fp16():  # Past the limit, only a code of 0 has a finite weight.
            weights = _scaled(codes, tl.minimum(scales, 2.0**64) * GAIN)
        else:  # E8M0 spans all of float32, which leaves no room for the gain.
            weights = (interleave(codes, 0, 1) * GAIN).to(tl.float32)
            weights *= repeat(scales, weights.shape[1])
    if not DTYPE.is_bf16() or PTX:
        weights = weights.to(DTYPE)
    elif ENCODING == "fp8" and scale is not None:
        weights = to_bfloat16(weights)
    else:  # The other products have at most six significant bits, so nothing needs rounding.
        weights = (weights.to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    return weights
