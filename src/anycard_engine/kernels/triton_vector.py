"""One token times packed weights, in float32: matrix instructions would idle 15 lanes of 16.

Converting integers is slow, so a code's bits are masked and read as a float.
"""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_block_dot import add_block
from anycard_engine.kernels.triton_blocks import has_blocks, low_bits, sub_blocks
from anycard_engine.kernels.triton_floats import decode, decode_scales, gain
from anycard_engine.kernels.triton_routing import follow


@triton.jit  # type: ignore[untyped-decorator]
def _unbind(tile: tl.tensor) -> tl.tuple:
    """The slices along the last of three axes, which stay in their threads' registers."""
    A: tl.constexpr = tile.shape[0]
    B: tl.constexpr = tile.shape[1]
    if tile.shape[2] == 1:
        slices = (tile.reshape(A, B),)
    else:
        low, high = tile.reshape(A, B, 2, tile.shape[2] // 2).permute(0, 1, 3, 2).split()
        slices = _unbind(low) + _unbind(high)
    return slices


@triton.jit  # type: ignore[untyped-decorator]
def _load_chunks(
    items: tl.tensor, row: tl.tensor, chunk: tl.tensor, ROW_ITEMS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    """Each chunk's COUNT items, in loads that are as wide as the alignment of rows allows."""
    ROWS: tl.constexpr = row.shape[0]
    LANES: tl.constexpr = chunk.shape[0]
    WIDTH: tl.constexpr = COUNT if ROW_ITEMS % COUNT == 0 else 2 - ROW_ITEMS % 2
    loaded: tl.tuple = ()
    start = (row * ROW_ITEMS + chunk[None, :] * COUNT)[:, :, None]
    for first in tl.static_range(0, COUNT, WIDTH):
        item = start + tl.arange(first, first + WIDTH)
        item = tl.max_contiguous(tl.multiple_of(item.reshape(ROWS * LANES * WIDTH), WIDTH), WIDTH)
        loaded += _unbind(tl.load(items + item).reshape(ROWS, LANES, WIDTH))
    return loaded


@triton.jit  # type: ignore[untyped-decorator]
def _load_block(
    words: tl.tensor, row: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, BITS: tl.constexpr
) -> tl.tuple:
    LOW: tl.constexpr = low_bits(BITS)
    loaded = _load_chunks(words, row, block, BLOCKS * BITS, LOW)
    if BITS > LOW:
        loaded += _load_chunks(words + BLOCKS * LOW, row, block, BLOCKS * BITS, BITS - LOW)
    return loaded


@triton.jit  # type: ignore[untyped-decorator]
def _lifted(word: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """With its byte at the top of a mantissa, a code reads as 256 more, or a high nibble as 16."""
    BYTE: tl.constexpr = BIT // 8 * 8
    moved = word << (15 - BYTE) if BYTE < 15 else word >> (BYTE - 15)
    code = moved & (((1 << BITS) - 1) << (15 + BIT % 8))
    return (code | ((135 - BIT % 8) << 23)).to(tl.float32, bitcast=True)


@triton.jit  # type: ignore[untyped-decorator]
def _subnormal_product(
    word: tl.tensor, inputs: tl.tensor, BIT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """`code * inputs / 2^85`, with fewer shifts: a float's low 24 bits count in steps of 2^-149."""
    PLACE: tl.constexpr = BIT if BIT < 24 else BIT - 8
    code = (word >> (BIT - PLACE)) & (((1 << BITS) - 1) << PLACE)
    return code.to(tl.float32, bitcast=True) * (inputs * 2.0 ** (64 - PLACE))


@triton.jit  # type: ignore[untyped-decorator]
def _integer_dot(
    words: tl.tuple, inputs: tl.tuple, zero: tl.tensor, BITS: tl.constexpr, SUBNORMALS: tl.constexpr
) -> tl.tensor:
    """The sum of `(code - zero) * input`. `inputs` has a tuple for each word."""
    dot, summed = tl.zeros_like(zero), tl.zeros_like(inputs[0][0])
    excess = tl.zeros_like(summed)
    for w in tl.static_range(len(words)):
        for c in tl.static_range(32 // BITS):
            summed += inputs[w][c]
            if SUBNORMALS:
                dot += _subnormal_product(words[w], inputs[w][c], c * BITS, BITS)
            else:
                dot += _lifted(words[w], c * BITS, BITS) * inputs[w][c]
                excess += (256 >> c * BITS % 8) * inputs[w][c]
    return (dot * 2.0**85 if SUBNORMALS else dot - excess) - zero * summed


@triton.jit  # type: ignore[untyped-decorator]
def _float_dot(
    words: tl.tuple,
    inputs: tl.tuple,
    BITS: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    AMDGCN: tl.constexpr,
) -> tl.tensor:
    dot = tl.zeros(words[0].shape, tl.float32)
    for w in tl.static_range(len(words)):
        codes = decode(words[w], BITS, SUBNORMALS, AMDGCN)
        for c in tl.static_range(32 // BITS):
            dot += codes[c].to(tl.float32) * inputs[w][c]
    return dot * gain(BITS, SUBNORMALS)


@triton.jit  # type: ignore[untyped-decorator]
def row_sums(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    sub_scales: tl.tensor,
    above: tl.tensor,
    left: tl.tensor,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """`x` times ROWS rows from row `above` of the stack on, of which `left` are in its matrix.

    The columns are split among LANES threads, in chunks of WORDS words.
    A chunk lies within one group, so its scale and zero point are applied once, to its sum.
    Only NVFP4's may hold a pair of groups. In a block encoding, a chunk is a block.
    """
    IN_BLOCKS: tl.constexpr = has_blocks(ENCODING)
    CODES: tl.constexpr = 8 if IN_BLOCKS else 32 // BITS  # The inputs of one load.
    LOADS: tl.constexpr = 4 if IN_BLOCKS else WORDS
    CHUNKS: tl.constexpr = COLUMNS // (CODES * LOADS)
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    PAIRED: tl.constexpr = ENCODING == "nvfp4" and WORDS == 4
    words += above * (CHUNKS * WORDS)
    scales += above * GROUPS
    if zeros is not None:
        zeros += above * GROUPS
    if sub_scales is not None:
        SUBS: tl.constexpr = sub_blocks(ENCODING)
        sub_scales += above * (CHUNKS * SUBS)
    row = tl.minimum(tl.arange(0, ROWS), left - 1)[:, None]
    total = tl.zeros((ROWS, LANES), tl.float32)
    for first in range(0, CHUNKS, LANES):
        chunk = first + tl.arange(0, LANES)
        inside = chunk < CHUNKS
        if CHUNKS % LANES:
            chunk = tl.minimum(chunk, CHUNKS - 1)
        # Each load is shaped so that Triton gives a thread the same chunk in all of them.
        if IN_BLOCKS:
            packed = _load_block(words, row, chunk, CHUNKS, BITS)
        else:
            word = (chunk[:, None] * WORDS + tl.arange(0, WORDS)[None, :]).reshape(1, LANES * WORDS)
            word = row * (CHUNKS * WORDS) + word
            word = tl.max_contiguous(tl.multiple_of(word, (1, WORDS)), (1, WORDS))
            packed = _unbind(tl.load(words + word).reshape(ROWS, LANES, WORDS))
        group = (row * GROUPS + (chunk * (CODES * LOADS) // GROUP)[None, :]).reshape(ROWS * LANES)
        if PAIRED:
            item = tl.load((scales + group).to(tl.pointer_type(tl.uint16))).reshape(ROWS, LANES)
        else:
            item = tl.load(scales + group).reshape(ROWS, LANES)
        if CHUNKS % LANES:
            item = tl.where(inside[None, :], item, 0)
        if not IN_BLOCKS:
            scale = decode_scales(item, ENCODING, SUBNORMALS, AMDGCN)
        inputs: tl.tuple = ()
        for w in tl.static_range(LOADS):
            column = (chunk[:, None] * LOADS + w) * CODES + tl.arange(0, CODES)[None, :]
            inputs += (_unbind(tl.load(x + column).to(tl.float32).reshape(1, LANES, CODES)),)
        if IN_BLOCKS:
            subs = None
            if sub_scales is not None:
                subs = _load_chunks(sub_scales, row, chunk, CHUNKS * SUBS, SUBS)
            total = add_block(total, packed, inputs, item, subs, ENCODING, SUBNORMALS, PTX, AMDGCN)
        elif ENCODING == "int":
            zero = tl.full((ROWS, LANES), 1 << (BITS - 1), tl.float32)
            if zeros is not None:
                zero = tl.load(zeros + group).to(tl.float32).reshape(ROWS, LANES)
            total += _integer_dot(packed, inputs, zero, BITS, SUBNORMALS) * scale[0]
        elif PAIRED:
            total += _float_dot(packed[:2], inputs[:2], BITS, SUBNORMALS, AMDGCN) * scale[0]
            total += _float_dot(packed[2:], inputs[2:], BITS, SUBNORMALS, AMDGCN) * scale[1]
        else:
            total += _float_dot(packed, inputs, BITS, SUBNORMALS, AMDGCN) * scale[0]
    sums = tl.sum(total, 1)
    if row_scales is not None:
        sums *= tl.load(row_scales + above + row.reshape(ROWS))
    return sums


@triton.jit  # type: ignore[untyped-decorator]
def vector_kernel(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    row_scales: tl.tensor,
    sub_scales: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    block_slots: tl.tensor,
    expert_map: tl.tensor,
    places: tl.tensor,
    rows: tl.tensor,
    out_stride: tl.tensor,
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
    """ROWS outputs of one token, or with `block_slots`, of one pair."""
    first_row = tl.program_id(0) * ROWS
    above = first_row.to(tl.int64)
    if block_slots is not None:
        slot = follow(tl.load(block_slots + tl.program_id(1)), expert_map, places).to(tl.int64)
        if slot < 0:
            return
        above += slot * rows
        pair = tl.program_id(1).to(tl.int64)
        if pairs is not None:
            pair = tl.load(pairs + pair).to(tl.int64)
        x += pair // PAIRS_PER_INPUT * COLUMNS
        out += pair * out_stride
    sums = row_sums(
        x, words, scales, zeros, row_scales, sub_scales, above, rows - first_row,
        COLUMNS, ENCODING, BITS, GROUP, SUBNORMALS, PTX, AMDGCN, ROWS, LANES, WORDS,
    )  # fmt: skip
    n = first_row + tl.arange(0, ROWS)
    tl.store(out + n, sums.to(out.dtype.element_ty), mask=n < rows)
