"""Finds the matrix for each (token, chosen expert) pair, and sorts many pairs into blocks."""

import triton
import triton.language as tl


@triton.jit  # type: ignore[untyped-decorator]
def follow(ids: tl.tensor, expert_map: tl.tensor, places: tl.tensor) -> tl.tensor:
    """Looks `ids` up in each table that is given. A negative id stays negative."""
    found = ids.to(tl.int32)
    if expert_map is not None:
        found = tl.load(expert_map + found, mask=found >= 0, other=-1).to(tl.int32)
    if places is not None:
        found = tl.load(places + found, mask=found >= 0, other=-1).to(tl.int32)
    return found


@triton.jit(do_not_specialize=["count", "blocks"])  # type: ignore[untyped-decorator]
def route_kernel(
    ids: tl.tensor,
    expert_map: tl.tensor,
    pairs: tl.tensor,
    block_experts: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    PAIRS_PER_BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One program lists one expert's pairs, in their order.

    If the earlier experts have n pairs, expert e starts at block `n // PAIRS_PER_BLOCK + e`. That
    leaves each of them room for a partial block, so no program waits for another. A block that is
    left over gets the number of experts as its own, and its pairs are not written.
    """
    expert, experts = tl.program_id(0), tl.num_programs(0)
    lane = tl.arange(0, STEP)
    is_earlier = tl.zeros((STEP,), tl.int32)
    for first in range(0, count, STEP):
        chosen = tl.load(ids + first + lane, mask=first + lane < count, other=-1)
        chosen = follow(chosen, expert_map, None)
        is_earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    earlier = tl.sum(is_earlier, 0)
    start = earlier // PAIRS_PER_BLOCK + expert
    pairs += start * PAIRS_PER_BLOCK
    own = tl.zeros_like(earlier)
    for first in range(0, count, STEP):
        chosen = tl.load(ids + first + lane, mask=first + lane < count, other=-1)
        is_own = (follow(chosen, expert_map, None) == expert).to(tl.int32)
        tl.store(pairs + own + tl.cumsum(is_own, 0) - 1, first + lane, mask=is_own != 0)
        own += tl.sum(is_own, 0)
    used = (own + PAIRS_PER_BLOCK - 1) // PAIRS_PER_BLOCK
    spare = own + tl.arange(0, PAIRS_PER_BLOCK)
    tl.store(pairs + spare, count, mask=spare < used * PAIRS_PER_BLOCK)
    stop = tl.where(expert == experts - 1, blocks, (earlier + own) // PAIRS_PER_BLOCK + expert + 1)
    for first in range(start, stop, STEP):
        owner = tl.where(first + lane < start + used, expert, experts)
        tl.store(block_experts + first + lane, owner, mask=first + lane < stop)
