"""Chooses a kernel, a tile and a split from shapes alone, so a launch is safe in a CUDA graph."""

import math
import os
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS
from anycard_engine.kernels import triton_cards
from anycard_engine.kernels.triton_cards import Tile, Tiles, TritonTarget
from anycard_engine.kernels.triton_matrix import gather_kernel, matrix_kernel, sum_kernel
from anycard_engine.kernels.triton_vector import vector_kernel

WARP = 32
LOAD_BITS = 128  # The most that a thread reads at once.
VECTOR_WARPS_PER_UNIT = 30
MOST_VECTOR_WARPS = 4
COPY_BLOCK = 512
MOST_SPLITS = 16
FEWEST_STEPS = 4  # In each split. Fewer would not fill the pipeline of loads.


class Weights(NamedTuple):
    """A matrix, or a stack of them."""

    words: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    bits: int
    group: int
    encoding: str = "int"
    row_scales: Tensor | None = None
    sub_scales: Tensor | None = None

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """A scale and its min are read as one item, and so are a sub-scale and its sub-min."""
        scales, sub_scales = self.scales, self.sub_scales
        kind = BLOCK_ENCODINGS.get(self.encoding)
        if kind and kind.has_mins and scales is not None:
            scales = scales.view(torch.int32)
            if sub_scales is not None and kind.sub_block == BLOCK:
                sub_scales = sub_scales.view(torch.int16)
        return self.words, scales, self.zeros, self.row_scales, sub_scales

    @property
    def rows(self) -> int:
        return self.words.shape[-2]

    @property
    def columns(self) -> int:
        return self.words.shape[-1] if self.bits == 16 else self.words.shape[-1] * 32 // self.bits

    def run(self, most: int) -> int:
        """The longest aligned run of columns, up to `most`, that always lies within one group."""
        return most if self.bits == 16 or self.group >= self.columns else math.gcd(self.group, most)


class Blocks(NamedTuple):
    """Blocks of (token, chosen expert) pairs, each of which has one matrix of a stack."""

    pairs: Tensor | None  # None if each pair is a block of its own, in order.
    slots: Tensor  # Each block's matrix in the stack, or -1, once it has been looked up in these:
    size: int
    expert_map: Tensor | None = None  # From the router's ids to this rank's experts.
    places: Tensor | None = None  # From this rank's experts to the stack's matrices.

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.pairs, self.slots, self.expert_map, self.places


NO_BLOCKS = (None,) * 4  # In place of `Blocks.tensors`.


def _is_batch_invariant() -> bool:
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", 0)))


def suits_vector_kernel(weights: Weights) -> bool:
    """Whether one token's product with these weights runs on the vector kernel."""
    has_whole_words = weights.bits < 16 and weights.run(32) * weights.bits >= 32
    return has_whole_words and not _is_batch_invariant()


def product(out: Tensor, x: Tensor, weights: Weights, blocks: Blocks | None = None) -> None:
    card = triton_cards.card(x.device)
    tokens = len(x) if blocks is None else blocks.size
    if x.dtype == torch.float32:  # It doubles what a tile holds.
        card = card._replace(tiles=triton_cards.TILES["default"])
    if _is_batch_invariant():
        # One tile and no split, so that a token's sum has the same order in any batch.
        tile = next(tile for tile in card.tiles.matrix if tile.tokens >= 64)
        card = card._replace(tiles=card.tiles._replace(matrix=[tile]), units=0)
        _by_matrix(out, x, weights, blocks, card)
    elif tokens == 1 and suits_vector_kernel(weights):
        _by_vector(out, x, weights, blocks, card)
    else:
        _by_matrix(out, x, weights, blocks, card)


def gathered(
    x: Tensor, gather: Tensor, blocks: Blocks, count: int, second_gather: Tensor | None = None
) -> Tensor:
    """Each pair's input in its expert's column order. Other stacks' rows are left unwritten.

    With `second_gather`, the same inputs follow in that order.
    """
    columns = gather.shape[-1]
    out = x.new_empty(count if second_gather is None else 2 * count, columns)
    gather_kernel[len(blocks.slots) * blocks.size, triton.cdiv(columns, COPY_BLOCK)](
        *(x, gather, second_gather, out, *blocks.tensors, count, x.stride(0), columns),
        PAIRS_PER_INPUT=count // len(x),
        PAIRS_PER_BLOCK=blocks.size,
        BLOCK=COPY_BLOCK,
    )
    return out


def _power_of_two(most: int) -> int:
    return 1 << (max(1, most).bit_length() - 1)


def _vector_tile(card: TritonTarget, outputs: int, chunks: int) -> tuple[int, int]:
    """Rows and warps. A small matrix fills the card with fewer rows, and columns split further."""
    wanted = card.units * VECTOR_WARPS_PER_UNIT
    rows = card.tiles.vector_rows
    if outputs // rows < wanted // 4:
        rows //= 2
    warps = min(wanted * rows // outputs, triton.cdiv(chunks, WARP), MOST_VECTOR_WARPS)
    return rows, _power_of_two(warps)


def _chunk_words(weights: Weights) -> int:
    """The words that a thread takes from a row in each step of the vector kernel."""
    if weights.encoding in BLOCK_ENCODINGS:
        return weights.bits  # One block, from both planes.
    most = LOAD_BITS // weights.bits
    # NVFP4's scales are read in pairs, so that its short groups do not shorten the loads.
    run = most if weights.encoding == "nvfp4" else weights.run(most)
    return math.gcd(run * weights.bits // 32, weights.words.shape[-1])


def vector_options(card: TritonTarget, weights: Weights, outputs: int) -> dict[str, Any]:
    """The constants of a kernel that calls `row_sums` for that many outputs in all."""
    words = _chunk_words(weights)
    rows, warps = _vector_tile(card, outputs, weights.words.shape[-1] // words)
    return {
        "COLUMNS": weights.columns,
        "ENCODING": weights.encoding,
        "BITS": weights.bits,
        "GROUP": weights.group,
        "SUBNORMALS": card.tiles.subnormals,
        "PTX": card.ptx,
        "AMDGCN": card.amdgcn,
        "ROWS": rows,
        "LANES": WARP * warps,
        "WORDS": words,
        "num_warps": warps,
    }


def _by_vector(
    out: Tensor, x: Tensor, weights: Weights, blocks: Blocks | None, card: TritonTarget
) -> None:
    options = vector_options(card, weights, out.numel())
    routing = NO_BLOCKS if blocks is None else blocks.tensors
    vector_kernel[triton.cdiv(weights.rows, options["ROWS"]), len(out)](
        *(x, *weights.tensors, out, *routing, weights.rows, out.stride(0)),
        PAIRS_PER_INPUT=len(out) // len(x),
        **options,
    )


def _tile(tiles: Tiles, tokens: int, weights: Weights) -> Tile:
    """The listed tiles suit 4 bits and long groups. With more data they would spill registers."""
    tile = next((tile for tile in tiles.matrix if tile.tokens >= tokens), tiles.matrix[-1])
    run = weights.run(tile.columns)
    if run < 16:
        return Tile(min(tile.tokens, 64), 64, 32, 4, 1)
    if weights.encoding in BLOCK_ENCODINGS:
        tile = tile._replace(warps=max(tile.warps, 4))  # Two would spill their float32 weights.
        # These weights pass through shared memory, where the largest tile leaves too little room.
        return tile if tile.tokens <= 128 else tile._replace(columns=64)
    if weights.bits == 4 and (run > 16 or weights.encoding == "nvfp4"):  # Its scales are bytes.
        return tile
    return tile._replace(columns=min(tile.columns, 64))


def _splits(card: TritonTarget, programs: int, steps: int) -> int:
    wanted = card.units * card.tiles.programs_per_unit // programs
    return _power_of_two(min(wanted, steps // FEWEST_STEPS, MOST_SPLITS))


def _by_matrix(
    out: Tensor, x: Tensor, weights: Weights, blocks: Blocks | None, card: TritonTarget
) -> None:
    if weights.encoding == "fp8" and weights.group >= weights.columns:
        # A row's only scale is applied to its sum, which is faster and rounds no weight.
        weights = weights._replace(scales=None, row_scales=weights.scales)
    tile = _tile(card.tiles, len(x) if blocks is None else blocks.size, weights)
    row_blocks = triton.cdiv(weights.rows, tile.rows)
    if blocks is None:
        size = tile.tokens
        token_blocks = triton.cdiv(len(x), size)
        splits = _splits(card, token_blocks * row_blocks, weights.columns // tile.columns)
    else:  # The experts run in parallel and fill the card, so no split is needed.
        size, token_blocks, splits = blocks.size, len(blocks.slots), 1
    routing = NO_BLOCKS if blocks is None else blocks.tensors
    parts = out if splits == 1 else out.new_empty(splits, *out.shape, dtype=torch.float32)
    matrix_kernel[token_blocks, row_blocks, splits](
        *(x, *weights.tensors, parts, *routing, len(out), weights.rows, parts.stride(-2)),
        COLUMNS=weights.columns,
        ENCODING=weights.encoding,
        BITS=weights.bits,
        GROUP=weights.group,
        RUN=weights.run(tile.columns),
        PAIRS_PER_INPUT=len(out) // len(x),
        PAIRS_PER_BLOCK=size,
        SUBNORMALS=card.tiles.subnormals,
        AMDGCN=card.amdgcn,
        PTX=card.ptx,
        INTERPRETED=triton.knobs.runtime.interpret,
        BLOCK_M=tile.tokens,
        BLOCK_N=tile.rows,
        BLOCK_K=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
        # Told no limit, NVIDIA's compiler spills a few registers to fit in more programs.
        **({"maxnreg": 255} if card.ptx else {}),
    )
    if splits > 1:
        grid = (triton.cdiv(out.numel(), COPY_BLOCK),)
        sum_kernel[grid](parts, out, out.numel(), SPLITS=splits, BLOCK=COPY_BLOCK)
