"""Blocks of tokens times packed or plain weights, on the card's matrix instructions."""

import triton
import triton.language as tl

from anycard_engine.kernels.triton_block_tile import dequantize_blocks
from anycard_engine.kernels.triton_blocks import has_blocks, sub_blocks
from anycard_engine.kernels.triton_dequantize import dequantize
from anycard_engine.kernels.triton_floats import dequantize_floats
from anycard_engine.kernels.triton_routing import follow


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def matrix_kernel(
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
    count: tl.tensor,
    rows: tl.tensor,
    out_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,  # Columns that share a scale wherever a tile starts.
    PAIRS_PER_INPUT: tl.constexpr,
    PAIRS_PER_BLOCK: tl.constexpr,
    SUBNORMALS: tl.constexpr,
    PTX: tl.constexpr,
    AMDGCN: tl.constexpr,
    INTERPRETED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One [BLOCK_M, BLOCK_N] tile of `out`. With `block_slots`, each block has its own matrix.

    The grid's third axis splits the columns, and each split fills its own `count` rows.
    """
    IN_BLOCKS: tl.constexpr = has_blocks(ENCODING)
    # Floats are decoded by the word, and integers by the byte.
    FLOATS: tl.constexpr = ENCODING != "int" and not IN_BLOCKS
    PER_ITEM: tl.constexpr = 32 // BITS if FLOATS else 2 if BITS == 4 else 1
    GROUPS: tl.constexpr = (COLUMNS + GROUP - 1) // GROUP
    STEPS: tl.constexpr = (COLUMNS + BLOCK_K - 1) // BLOCK_K
    WHOLE: tl.constexpr = COLUMNS % BLOCK_K == 0
    lane = tl.arange(0, BLOCK_M)
    m = tl.program_id(0).to(tl.int64) * PAIRS_PER_BLOCK + lane
    first_row = tl.program_id(1) * BLOCK_N
    above = first_row.to(tl.int64)  # Offsets from here on take 32 bits, which saves registers.
    if block_slots is not None:
        slot = follow(tl.load(block_slots + tl.program_id(0)), expert_map, places).to(tl.int64)
        if slot < 0:
            return
        above += slot * rows
        if pairs is not None:
            m = tl.load(pairs + m, mask=lane < PAIRS_PER_BLOCK, other=count).to(tl.int64)
        else:
            m = tl.where(lane < PAIRS_PER_BLOCK, m, count)
    row = tl.minimum(tl.arange(0, BLOCK_N), rows - 1 - first_row)[:, None]
    k, item = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_K // PER_ITEM)[None, :]
    inputs = x + (m // PAIRS_PER_INPUT)[:, None] * COLUMNS
    if BITS < 16 and ENCODING == "int":
        words = words.to(tl.pointer_type(tl.uint8))
    if scales is not None:
        scales += above * GROUPS
    if zeros is not None:
        zeros += above * GROUPS
    if sub_scales is not None:
        sub_scales += above * (COLUMNS // 32 * sub_blocks(ENCODING))
    words += above * (COLUMNS // 32 * BITS if IN_BLOCKS else COLUMNS // PER_ITEM)
    split, splits = tl.program_id(2), tl.num_programs(2)
    total = tl.zeros((BLOCK_N, BLOCK_M) if PTX else (BLOCK_M, BLOCK_N), tl.float32)
    for step in range(split * STEPS // splits, (split + 1) * STEPS // splits):
        first = step * BLOCK_K
        first_item = step * (BLOCK_K // PER_ITEM)
        wanted = (m < count)[:, None]
        items = words + (row * (COLUMNS // PER_ITEM) + first_item + item)
        if not WHOLE:
            wanted &= first + k < COLUMNS
        if not IN_BLOCKS:  # Blocks are in planes, which `dequantize_blocks` reads.
            if WHOLE:
                weights = tl.load(items)
            else:
                inside = first_item + item < COLUMNS // PER_ITEM
                weights = tl.load(items, mask=inside, other=0)
        tokens = tl.load(inputs + (first + k), mask=wanted, other=0)
        scale = None
        if scales is not None:
            if RUN == GROUP:  # Spelled out, so that a row's scales are read as one vector.
                group = step * (BLOCK_K // RUN) + tl.arange(0, BLOCK_K // RUN)
            else:
                group = (first + tl.arange(0, BLOCK_K // RUN) * RUN) // GROUP
            if not WHOLE:
                group = tl.minimum(group, GROUPS - 1)
            group = row * GROUPS + group[None, :]
            scale = tl.load(scales + group)
        if IN_BLOCKS:
            weights = dequantize_blocks(
                words,
                scale,
                sub_scales,
                row,
                step,
                COLUMNS,
                ENCODING,
                BITS,
                tokens.dtype,
                SUBNORMALS,
                PTX,
                AMDGCN,
                BLOCK_K,
            )
        elif FLOATS:
            weights = dequantize_floats(
                weights, scale, ENCODING, BITS, tokens.dtype, SUBNORMALS, PTX, AMDGCN
            )
        elif BITS < 16:
            if zeros is not None:
                zero = tl.load(zeros + group).to(tl.int16)
            else:
                zero = tl.full((BLOCK_N, 1), 1 << (BITS - 1), tl.int16)
            weights = dequantize(weights, scale, zero, BITS, tokens.dtype, PTX)
        if INTERPRETED:  # The interpreter cannot multiply bfloat16.
            weights, tokens = weights.to(tl.float32), tokens.to(tl.float32)
        # Hopper takes only its left operand from registers. On Radeon, that order spills.
        total = tl.dot(weights, tokens.T, total) if PTX else tl.dot(tokens, weights.T, total)
    if PTX:
        total = total.T
    if row_scales is not None:
        total *= tl.load(row_scales + above + row).T
    n = first_row + tl.arange(0, BLOCK_N)[None, :]
    place = out + (split * count + m[:, None]) * out_stride + n
    tl.store(place, total.to(out.dtype.element_ty), mask=(m < count)[:, None] & (n < rows))


@triton.jit  # type: ignore[untyped-decorator]
def sum_kernel(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds the splits in a fixed order. Atomics would change the rounding from run to run."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, mask=index < size)
    tl.store(out + index, total.to(out.dtype.element_ty), mask=index < size)


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def gather_kernel(
    x: tl.tensor,
    gather: tl.tensor,
    second_gather: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    block_slots: tl.tensor,
    expert_map: tl.tensor,
    places: tl.tensor,
    count: tl.tensor,
    x_stride: tl.tensor,
    columns: tl.tensor,
    PAIRS_PER_INPUT: tl.constexpr,
    PAIRS_PER_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each pair's input in its matrix's column order, so that the product reads whole lines.

    With `second_gather`, `out` has `count` more rows, in that order.
    """
    block = tl.program_id(0) // PAIRS_PER_BLOCK
    slot = follow(tl.load(block_slots + block), expert_map, places).to(tl.int64)
    pair = tl.program_id(0).to(tl.int64)
    if pairs is not None:
        pair = tl.load(pairs + pair).to(tl.int64)
    if slot >= 0 and pair < count:
        k = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        inputs = x + pair // PAIRS_PER_INPUT * x_stride
        source = tl.load(gather + slot * columns + k, mask=k < columns, other=0)
        tl.store(out + pair * columns + k, tl.load(inputs + source), mask=k < columns)
        if second_gather is not None:
            source = tl.load(second_gather + slot * columns + k, mask=k < columns, other=0)
            tl.store(out + (count + pair) * columns + k, tl.load(inputs + source), mask=k < columns)
