"""Our Triton kernels for any GPU: integer, FP8, FP4, GGUF or plain weights, linear or experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from anycard_engine.kernels import triton_launch
from anycard_engine.kernels.tiles import empty_output
from anycard_engine.kernels.triton_launch import Blocks, Weights


class Routing(NamedTuple):
    """The (token, chosen expert) pairs, sorted into blocks that each have one expert."""

    pairs: Tensor  # Their indices. A block is padded with the index one past the last pair.
    block_experts: Tensor  # One past the last expert, for a block that holds nothing.
    block: int  # Pairs in a block.


def route(expert_ids: Tensor, experts: int) -> Routing:
    """Sizes depend on shapes alone, so there is no host sync. An id of -1 is skipped."""
    count, device = expert_ids.numel(), expert_ids.device
    ids = torch.where(expert_ids < 0, experts, expert_ids).flatten().long()
    if count <= max(expert_ids.shape[-1], experts // 4):
        # So few pairs seldom share an expert, and sorting them would cost more than it saves.
        return Routing(torch.arange(count, device=device), ids, 1)
    block = 16 if count <= 16 * experts else 64
    ids, order = ids.sort(stable=True)
    starts = torch.searchsorted(ids, torch.arange(experts + 2, device=device))
    blocks = (starts.diff() + block - 1) // block
    ends = blocks.cumsum(0)
    most_blocks = min(count, count // block + experts + 1)
    places = (ends - blocks)[ids] * block + torch.arange(count, device=device) - starts[ids]
    pairs = torch.full((most_blocks * block,), count, device=device).scatter(0, places, order)
    owners = torch.searchsorted(ends, torch.arange(most_blocks, device=device), right=True)
    return Routing(pairs, owners.clamp(max=experts), block)


@torch.library.custom_op("anycard::portable_linear", mutates_args=())
def linear(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group: int,
    encoding: str = "int",
    row_scales: Tensor | None = None,
    sub_scales: Tensor | None = None,
) -> Tensor:
    """`x @ weights.T`, for `x` of [tokens, columns]."""
    out = x.new_empty(len(x), len(words))
    if len(out):
        weights = Weights(words, scales, zeros, bits, group, encoding, row_scales, sub_scales)
        triton_launch.product(out, x.contiguous(), weights)
    return out


linear.register_fake(empty_output)


@torch.library.custom_op("anycard::portable_experts", mutates_args=("out",))
def experts(
    out: Tensor,
    x: Tensor,
    words: Tensor,
    scales: Tensor | None,
    zeros: Tensor | None,
    gather: Tensor | None,
    pairs: Tensor,
    block_slots: Tensor,
    bits: int,
    group: int,
    block: int,
    encoding: str = "int",
    row_scales: Tensor | None = None,
    sub_scales: Tensor | None = None,
) -> None:
    """Computes the row of `out` for each pair whose expert is in this stack of matrices.

    `block_slots` is each block's place in the stack, or -1.
    `x` has a row for each token or for each pair. `gather` is each matrix's column order.
    """
    if not len(out):
        return
    x, blocks = x.contiguous(), Blocks(pairs, block_slots, block)
    if gather is not None:
        x = triton_launch.gathered(x, gather, blocks, len(out))
    weights = Weights(words, scales, zeros, bits, group, encoding, row_scales, sub_scales)
    triton_launch.product(out, x, weights, blocks)
