"""Our Triton kernels for any GPU: integer, FP8, FP4, GGUF or plain weights, linear or experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from anycard_engine.kernels import triton_launch
from anycard_engine.kernels.tiles import empty_output
from anycard_engine.kernels.triton_launch import Blocks, Weights
from anycard_engine.kernels.triton_routing import route_kernel

ROUTE_STEP = 1024  # The ids that a program of the routing kernel reads at once.


class Routing(NamedTuple):
    """The (token, chosen expert) pairs, sorted into blocks that each have one expert."""

    pairs: Tensor  # Their indices. A block is padded with the index one past the last pair.
    block_experts: Tensor  # One past the last expert, for a block that holds nothing.
    block: int  # Pairs in a block.


def routed_experts(experts: int, expert_map: Tensor | None) -> int:
    """How many the router spreads its ids over, if `experts` of them are this rank's."""
    return experts if expert_map is None else len(expert_map)


def is_worth_sorting(expert_ids: Tensor, experts: int) -> bool:
    """A few pairs seldom share an expert, so sorting them would cost more than it saves."""
    return expert_ids.numel() > max(expert_ids.shape[-1], experts // 4)


def route(expert_ids: Tensor, experts: int) -> Routing:
    """Sizes depend on shapes alone, so there is no host sync. An id of -1 is skipped."""
    if is_worth_sorting(expert_ids, experts):
        return sort_pairs(expert_ids, experts)
    ids = torch.where(expert_ids < 0, experts, expert_ids).flatten().long()
    return Routing(torch.arange(len(ids), device=ids.device), ids, 1)


def sort_pairs(expert_ids: Tensor, experts: int, expert_map: Tensor | None = None) -> Routing:
    """It takes one launch. `experts` counts this rank's, to which `expert_map` leads the ids."""
    count = expert_ids.numel()
    block = 16 if count <= 16 * routed_experts(experts, expert_map) else 64
    blocks = count // block + experts
    pairs = expert_ids.new_empty(blocks * block, dtype=torch.int32)
    block_experts = pairs.new_empty(blocks)
    route_kernel[(experts,)](
        *(expert_ids.contiguous(), expert_map, pairs, block_experts, count, blocks),
        PAIRS_PER_BLOCK=block,
        STEP=ROUTE_STEP,
    )
    return Routing(pairs, block_experts, block)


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
