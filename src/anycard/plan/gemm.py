"""Plans one matrix multiplication: the exact rewrites that take stored weights to a kernel.

As in `nn.Linear`, a matrix's rows are its out features and its columns are its in features.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS, ENCODINGS, EncodingName
from anycard.checkpoint.weight_layout import WeightLayout, ceil_div, round_up
from anycard.plan import card_kernels
from anycard.plan.card_kernels import Kernel
from anycard.plan.rewrites import Rewrite

PLAIN_KERNEL = "matmul"


@dataclass(frozen=True)
class Shard:
    """A rank's part of a matrix. With act-order, in features are counted in sorted order."""

    rows: int  # How many out features it has.
    start: int  # The range of its in features.
    stop: int
    row_block: int = 1  # Each run of this many rows, counted from its first, shares its scales.

    @property
    def columns(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Gemm:
    """The matrix that a kernel gets. Padding is weights of exactly zero."""

    kernel: str  # Its name. `card_kernels.named` gives its record.
    shard: Shard
    bits: int
    symmetric: bool
    group: int  # How many in features share a scale.
    rows: int  # Out features, with their padding.
    lead: int  # Padding before the shard's first in feature, so that its groups stay aligned.
    width: int  # In features, with the padding before and after them.
    nibble_split: bool = False  # 8-bit codes are held as high then low nibbles, each `width` wide.
    timed: bool = False  # Autotune found this kernel fastest, which outranks vLLM's own choice.
    encoding: EncodingName = "int"
    row_block: int = 1  # How many out features share a scale in the kernel's own layout.

    @property
    def columns(self) -> int:
        return 2 * self.width if self.nibble_split else self.width

    @property
    def padding(self) -> tuple[int, int]:
        """The zeros that go before and after the shard's in features."""
        return self.lead, self.width - self.lead - self.shard.columns

    @property
    def groups(self) -> int:
        return ceil_div(self.columns, self.group)

    @property
    def bytes(self) -> int:
        if self.bits == 16:
            return self.rows * self.columns * 2
        encoding, kernel = ENCODINGS[self.encoding], card_kernels.named(self.kernel)
        zero_point_bits = 0 if self.symmetric else self.bits
        group_bits = (kernel.scale_bits or encoding.scale_bits) + zero_point_bits
        scale_bits = ceil_div(self.rows, self.row_block) * self.groups * group_bits
        row_bits = self.columns * self.bits
        if encoding.blocks:
            row_bits += self.columns // BLOCK * encoding.blocks.sub_scale_bytes * 8
        if kernel.ours or not kernel.for_experts:  # vLLM's fused kernels keep one for a matrix.
            row_bits += encoding.row_scale_bits
        return (self.rows * row_bits + scale_bits) // 8

    def extra_bytes(self, gathers: bool) -> int:
        """What the kernel keeps besides `bytes`. `gathers` is whether it reorders its input."""
        order = 4 * self.columns if gathers else 0  # An int32 index for each in feature.
        bits = card_kernels.named(self.kernel).extra_bits_per_group(self.bits, self.symmetric)
        return order + self.rows * self.groups * bits // 8

    def steps_from(self, stored: WeightLayout) -> list[Rewrite]:
        """The rewrites that take the checkpoint's matrix to this one."""
        steps = {
            Rewrite("quantize"): stored.quantized_at_load,
            Rewrite("widen", to=self.bits): self.bits > stored.bits,
            Rewrite("split nibbles"): self.nibble_split,
            Rewrite("sort columns"): stored.act_order,
            Rewrite("refine", to=self.group): self.group < min(stored.group, self.shard.columns),
            Rewrite("pad"): (self.rows, self.width) != (self.shard.rows, self.shard.columns),
        }
        return [step for step, taken in steps.items() if taken]

    def rewrites(self, stored: WeightLayout) -> list[str]:
        """`steps_from`, in words."""
        return [str(step) for step in self.steps_from(stored)]


def plain(shard: Shard) -> Gemm:
    """The plan for a 16-bit matrix, which is used as it is."""
    return Gemm(
        PLAIN_KERNEL,
        shard,
        bits=16,
        symmetric=True,
        group=shard.columns,
        rows=shard.rows,
        lead=0,
        width=shard.columns,
    )


def kernel_bits(stored: WeightLayout) -> int:
    """The width that its codes are widened to. Most kernels take only 4 or 8 bits."""
    if blocks := BLOCK_ENCODINGS.get(stored.encoding):
        return blocks.bits
    return 4 if stored.bits <= 4 else 8


def fair_bytes(stored: WeightLayout, shard: Shard, bits: int) -> float:
    """The shard's size in the checkpoint if its codes were `bits` wide."""
    # Even with channel-wise weights, each rank needs a 16-bit scale for every out feature.
    scale_bits_per_weight = max(stored.bits_per_weight - stored.bits, 16 / shard.columns)
    return shard.rows * shard.columns * (bits + scale_bits_per_weight) / 8


def candidates(
    stored: WeightLayout, shard: Shard, kernels: Sequence[Kernel], slack: float
) -> Iterator[Gemm]:
    """Every plan for the shard on `kernels`, best first.

    First come the tuned kernels on which it grows by no more than the fraction `slack`. Next are
    those that exceed that only by the padding that stock vLLM adds too, and last the fallbacks.
    """
    if not stored.quantized:
        yield plain(shard)
        return
    bits = kernel_bits(stored)
    limit = fair_bytes(stored, shard, bits) * (1 + slack)
    if stored.encoding == "q5_0":  # It is plain integers too, to a kernel that takes 5 bits.
        integers = replace(stored, encoding="int")
        for kernel in kernels:
            if kernel.tuned and kernel.suits(integers):
                yield from (p for p in _as_stored(kernel, integers, shard) if p.bytes <= limit)
    kernels = [kernel for kernel in kernels if kernel.suits(stored)]
    tuned_kernels = [kernel for kernel in kernels if kernel.tuned]
    tuned = [plan for kernel in tuned_kernels for plan in _as_stored(kernel, stored, shard)]
    tuned += [plan for kernel in tuned_kernels for plan in _rewritten(kernel, stored, shard)]
    yield from (plan for plan in tuned if plan.bytes <= limit)

    padding_kernels = {kernel.name for kernel in kernels if kernel.pads}
    # Stock vLLM pads the in features only if the shard splits no group.
    splits_no_group = stored.group >= stored.columns or shard.columns % stored.group == 0
    for plan in _smallest_first(tuned):
        padded = Shard(plan.rows, 0, plan.width if splits_no_group else shard.columns)
        padded_limit = fair_bytes(stored, padded, bits) * (1 + slack)
        if plan.kernel in padding_kernels and limit < plan.bytes <= padded_limit:
            yield plan

    if stored.is_float:  # A fallback of ours would hold the same scales, so it would save nothing.
        ours = {kernel.name for kernel in kernels if kernel.ours}
        yield from (plan for plan in tuned if plan.kernel in ours and plan.bytes > limit)
    for kernel in kernels:
        if not kernel.tuned:
            yield from _rewritten(kernel, stored, shard)


def _as_stored(kernel: Kernel, stored: WeightLayout, shard: Shard) -> list[Gemm]:
    """The plans that keep codes of 2, 3, 5, 6 or 7 bits as narrow as they are."""
    if stored.is_float:
        return []
    if stored.bits == kernel_bits(stored) or not kernel.takes(stored.bits, stored.symmetric):
        return []
    return _smallest_first(_shapes(kernel, stored, shard, stored.bits, stored.symmetric))


def _rewritten(kernel: Kernel, stored: WeightLayout, shard: Shard) -> list[Gemm]:
    """The plans with codes of 4 or 8 bits, widened or split into nibbles if need be."""
    bits = kernel_bits(stored)
    if stored.is_float:
        return _smallest_first(_shapes(kernel, stored, shard, bits, symmetric=True))
    # A widened code is stored as its distance from the zero point, which is symmetric.
    symmetric = stored.symmetric or bits > stored.bits
    if kernel.takes(bits, symmetric):
        return _smallest_first(_shapes(kernel, stored, shard, bits, symmetric))
    if bits == 8 and kernel.takes(4, symmetric=False):
        return _smallest_first(_shapes(kernel, stored, shard, 4, symmetric=False, split=True))
    return []


def _smallest_first(plans: Iterable[Gemm]) -> list[Gemm]:
    return sorted(plans, key=lambda plan: (plan.bytes, -plan.group))


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _shapes(
    kernel: Kernel,
    stored: WeightLayout,
    shard: Shard,
    bits: int,
    symmetric: bool,
    split: bool = False,
) -> Iterator[Gemm]:
    """A plan for each of the kernel's tiles, with each group size that keeps the weights exact."""
    plan = partial(
        Gemm, kernel.name, shard, bits, symmetric, nibble_split=split, encoding=stored.encoding
    )
    fixed_group = ENCODINGS[stored.encoding].group
    # If the whole shard lies within one stored group, any group size is exact.
    first_group, last_group = shard.start // stored.group, (shard.stop - 1) // stored.group
    in_blocks = stored.encoding in BLOCK_ENCODINGS
    in_one_group = first_group == last_group and not (fixed_group or in_blocks)
    sizes = {*divisors(stored.group), *kernel.groups}
    groups = [fixed_group] if fixed_group else filter(kernel.takes_group, sizes)
    groups = [group for group in groups if in_one_group or stored.group % group == 0]
    if in_blocks:
        groups = [group for group in groups if group % BLOCK == 0]
    if kernel.square_blocks:
        groups = [group for group in groups if shard.row_block % group == 0]
    for out_tile, in_tile in kernel.tiles:
        out_features = round_up(shard.rows, out_tile)
        in_features = round_up(shard.columns, in_tile)
        takes_one_group = kernel.takes_group(in_features) or (kernel.channel_wise and not split)
        if in_one_group and takes_one_group and not kernel.square_blocks:
            yield plan(group=in_features, rows=out_features, lead=0, width=in_features)
        for group in groups:
            lead = 0 if in_one_group else shard.start % group
            # vLLM's kernels need whole groups, and ours accept a shorter last one.
            step = in_tile if kernel.ours else math.lcm(in_tile, group)
            width = round_up(lead + shard.columns, math.lcm(step, BLOCK) if in_blocks else step)
            row_block = group if kernel.square_blocks else 1
            yield plan(group=group, rows=out_features, lead=lead, width=width, row_block=row_block)
