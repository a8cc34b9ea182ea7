"""Plans a layer of routed experts, whose matrices may each have a layout of their own."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from anycard.checkpoint.encodings import ENCODINGS
from anycard.checkpoint.formats import ggml
from anycard.checkpoint.weight_layout import WeightLayout, round_up
from anycard.plan import gemm
from anycard.plan.card_kernels import CardKernels, Kernel
from anycard.plan.gemm import Gemm, Shard
from anycard.plan.linear import SLACK

Role = Literal["gate", "up", "down"]
Matrix = tuple[Role, WeightLayout]  # One kind of matrix, which any number of experts may have.


@dataclass(frozen=True)
class ExpertsPlan:
    """How one rank runs a layer of experts.

    The rank's gate and up give exactly the features that its down reads, in down's order. So down
    needs no gather, even with act-order.
    """

    kernel: Kernel
    gemms: Mapping[Matrix, Gemm]

    @property
    def down(self) -> Gemm:
        return next(planned for (role, _), planned in self.gemms.items() if role == "down")


def plan(
    matrices: Counter[Matrix],
    card: CardKernels,
    rank: int = 0,
    ranks: int = 1,
    *,
    widen: bool = True,
    accepts: Callable[[ExpertsPlan], bool] = lambda _: True,
    accepts_linear: Callable[[Gemm], bool] = lambda _: True,
) -> ExpertsPlan:
    """The plan for `rank`, of `ranks` that divide each expert's intermediate size.

    `matrices` counts the experts that have each kind of matrix. If some are in 4 bits and some in
    8, `widen` allows all to become 8. The engine turns down what cannot run on its card: a plan on
    a fused kernel through `accepts`, and a matrix on a linear kernel through `accepts_linear`.
    """
    shards = shards_of(matrices, rank, ranks)
    *fused_kernels, ours = (kernel for kernel in card.experts if not kernel.in_reserve)
    # A kernel that takes the widest codes as they are comes before one that needs them widened.
    widest = max((stored for _, stored in matrices), key=lambda stored: stored.bits)
    bit_widths = sorted({widest.bits, gemm.kernel_bits(widest)})
    for bits, kernel in itertools.product(bit_widths, fused_kernels):
        for candidate in _fused(kernel, bits, matrices, shards, ranks, widen):
            if accepts(candidate):
                return candidate

    kernels = card.linear if ours.uses_linear_kernels else (ours,)
    gemms = {}
    for role, stored in matrices:
        candidates = gemm.candidates(stored, shards[role], kernels, SLACK)
        gemms[role, stored] = next(
            one for one in candidates if one.kernel == ours.name or accepts_linear(one)
        )
    return ExpertsPlan(ours, gemms)


def shards_of(matrices: Counter[Matrix], rank: int, ranks: int) -> dict[Role, Shard]:
    down = next(stored for role, stored in matrices if role == "down")
    hidden, intermediate = down.rows, down.columns // ranks
    return {
        "gate": Shard(intermediate, 0, hidden),
        "up": Shard(intermediate, 0, hidden),
        "down": Shard(hidden, rank * intermediate, (rank + 1) * intermediate),
    }


def _fused(
    kernel: Kernel,
    bits: int,
    matrices: Counter[Matrix],
    shards: Mapping[Role, Shard],
    ranks: int,
    widen: bool,
) -> Iterator[ExpertsPlan]:
    """The plans on one of vLLM's fused kernels, smallest first.

    These kernels need one bit width, symmetry and group size for the whole layer.
    """
    for role, stored in matrices:
        if not (stored.quantized and kernel.suits(stored)) or (stored.act_order and role != "down"):
            return
    encoding, *other_encodings = {stored.encoding for _, stored in matrices}
    if other_encodings:
        return
    bit_widths = {gemm.kernel_bits(stored) for _, stored in matrices}
    # Widening 4-bit experts to match 8-bit ones is worth its memory only on a tuned kernel.
    # A GGUF file is chosen for its size, so its experts never are.
    is_gguf = any(ggml.is_gguf(stored) for _, stored in matrices)
    if len(bit_widths) > 1 and (is_gguf or not (widen and kernel.tuned)):
        return
    # Widened codes are symmetric, whatever they were.
    symmetric = all(stored.symmetric or stored.bits < bits for _, stored in matrices)
    down = shards["down"]
    intermediate_tile, hidden_tile = kernel.tiles[0]
    is_gated = len({role for role, _ in matrices}) == 3
    if kernel.gated_only and not is_gated:
        return
    intermediate_tile = max(intermediate_tile, kernel.gate_up_tile // (2 if is_gated else 1))
    hidden = round_up(down.rows, hidden_tile)
    if encoding == "int" and not kernel.takes(bits, symmetric):
        return
    if hidden != down.rows and not kernel.pads:
        return

    limit = (1 + SLACK) * sum(
        count * gemm.fair_bytes(stored, shards[role], max(bit_widths))
        for (role, stored), count in matrices.items()
    )
    down_is_grouped = any(role == "down" and _is_grouped(stored) for role, stored in matrices)
    plans = {}
    for group in _group_sizes(kernel, [stored for _, stored in matrices], hidden):
        # A rank whose share starts inside a group is padded back to the start of that group.
        leads = [rank * down.columns % group if down_is_grouped else 0 for rank in range(ranks)]
        # Every rank gets the same width, so that all of them choose the same kernel.
        width = round_up(max(leads) + down.columns, math.lcm(intermediate_tile, group or 1))
        lead = leads[down.start // down.columns]
        down_gemm = Gemm(
            *(kernel.name, down, bits, symmetric, group or width),
            rows=hidden,
            lead=lead,
            width=width,
            encoding=encoding,
            row_block=group if kernel.square_blocks else 1,
        )
        up_gemm = replace(
            down_gemm, shard=shards["up"], group=group or hidden, rows=width, lead=0, width=hidden
        )
        gemms = {
            (role, stored): down_gemm if role == "down" else up_gemm for role, stored in matrices
        }
        size = sum(count * gemms[matrix].bytes for matrix, count in matrices.items())
        if size <= limit or kernel.pads:
            plans[size, -group] = ExpertsPlan(kernel, gemms)
    for size_and_group in sorted(plans):
        yield plans[size_and_group]


def _is_grouped(stored: WeightLayout) -> bool:
    has_fixed_groups = ENCODINGS[stored.encoding].group > 0
    return stored.group < stored.columns or stored.row_block > 1 or has_fixed_groups


def _group_sizes(kernel: Kernel, layouts: Sequence[WeightLayout], hidden: int) -> list[int]:
    """Those that the kernel takes and that keep every weight exact. 0 is channel-wise."""
    if fixed := ENCODINGS[layouts[0].encoding].group:
        return [fixed]
    # A channel-wise matrix suits any group size, so only the others restrict it.
    common = math.gcd(
        hidden, *(stored.group for stored in layouts if stored.group < stored.columns)
    )
    if kernel.square_blocks:
        common = math.gcd(common, *(stored.row_block for stored in layouts))
    sizes = [group for group in gemm.divisors(common) if kernel.takes_group(group)]
    if kernel.channel_wise and not any(map(_is_grouped, layouts)):
        sizes.append(0)
    return sizes
