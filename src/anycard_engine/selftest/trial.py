"""A trial is one case of the self-test: one kernel, on one small matrix of some layout."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.formats import ggml
from anycard.checkpoint.weight_layout import WeightLayout, round_up
from anycard.plan import card_kernels
from anycard.plan.gemm import Gemm, Shard

SIZE = 256  # A multiple of every kernel's tile size.


@dataclass(frozen=True)
class Trial:
    kernel: str  # Its name, as in `card_kernels.named`.
    stored: WeightLayout
    dtype: str
    gemm: Gemm | None = None  # None for experts, which are planned in the trial.
    mapped: bool = False  # Some of the experts are absent, as in a layer that the host shares.

    @property
    def layout(self) -> str:
        stored = self.stored
        if not stored.is_float:
            return str(stored).removeprefix("compressed ")
        if stored.biased_expert:
            return "gpt-oss"
        if stored.encoding == "fp8" and (stored.row_block > 1 or stored.group < stored.columns):
            return f"fp8 {stored.row_block} x {stored.group}"
        return stored.encoding

    def __str__(self) -> str:
        absent = ", with absent experts" if self.mapped else ""
        return f"{self.kernel} on {self.layout}, {self.dtype}{absent}"


@dataclass(frozen=True)
class Outcome:
    # "unchecked" says nothing of the kernel: the machine could not run the trial just then.
    result: Literal["right", "wrong", "failed", "crashed", "unchecked"]
    detail: str = ""

    @property
    def bad(self) -> bool:
        return self.result not in ("right", "unchecked")

    @property
    def is_lasting(self) -> bool:
        """Whether it may be stored. An error, a crash or a hang may have had a temporary cause."""
        return self.result in ("right", "wrong")


NOT_OFFERED = Outcome("unchecked", "vLLM does not offer it for this layout")


def of_linear(kernel: str, planned: Gemm, dtype: object) -> Trial:
    """The planned layout, on a matrix so small that the layers of a model share a trial."""
    group = planned.group
    is_one_group = planned.groups == 1 and planned.encoding not in BLOCK_ENCODINGS
    in_features = group if is_one_group else round_up(2 * SIZE, math.lcm(group, SIZE // 2))
    gemm = replace(
        planned,
        shard=Shard(SIZE, 0, in_features, planned.row_block),
        rows=SIZE,
        lead=0,
        width=in_features,
        nibble_split=False,
        timed=False,
    )
    return Trial(kernel, _stored(kernel, planned, in_features, group), _name(dtype), gemm)


def of_experts(
    kernel: str, planned: Gemm, act_order: bool, dtype: object, mapped: bool = False
) -> Trial:
    group = SIZE if SIZE % planned.group else planned.group
    if card_kernels.named(kernel).channel_wise and planned.groups == 1:
        group = SIZE
    stored = replace(_stored(kernel, planned, SIZE, group), act_order=act_order)
    return Trial(kernel, stored, _name(dtype), mapped=mapped)


def _stored(kernel: str, planned: Gemm, columns: int, group: int) -> WeightLayout:
    record = card_kernels.named(kernel)
    if planned.encoding in BLOCK_ENCODINGS:
        format = ggml.of_encoding(planned.encoding)
        return format.layout_of(SIZE, columns, frozenset({format.codes}), run=group)
    return WeightLayout(
        packing="compressed" if planned.encoding == "int" else planned.encoding,
        rows=SIZE,
        columns=columns,
        bits=planned.bits,
        group=group,
        symmetric=planned.symmetric,
        encoding=planned.encoding,
        row_block=planned.row_block,
        quantized_inputs=record.quantizes_inputs,
        biased_expert=record.biased_experts,
    )


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
