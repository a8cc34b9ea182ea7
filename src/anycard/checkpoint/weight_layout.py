"""How a checkpoint stores a matrix: a code for each weight, and a scale for each group of them."""

from dataclasses import dataclass, replace
from typing import Literal, Protocol

from anycard.checkpoint.encodings import EncodingName

# GPTQ v1 files hold zero points less one. Most writers subtract it from each field;
# GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
ZeroOffset = Literal["none", "field", "word"]

SYM_INT4_GROUP = 128


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


class LayoutFormat(Protocol):
    """What a layout asks of its format. `formats.base.LoweredFormat` has the rest."""

    @property
    def quantizes_at_load(self) -> bool: ...

    def bits_per_weight(self, layout: "WeightLayout") -> float: ...

    def describe(self, layout: "WeightLayout") -> str: ...


FORMATS: dict[str, LayoutFormat] = {}  # By name. `formats.registry` fills it in.


@dataclass(frozen=True)
class WeightLayout:
    packing: str  # The name of its format.
    rows: int  # Outputs.
    columns: int  # Inputs.
    bits: int
    group: int  # Columns that share a scale; all of them, if channel-wise.
    symmetric: bool = True
    act_order: bool = False
    zero_offset: ZeroOffset = "none"
    tensors: frozenset[str] = frozenset({"weight"})  # The suffixes of its tensors.
    encoding: EncodingName = "int"
    row_block: int = 1  # Rows that share their scales; 0 if the whole matrix has one scale.
    # It was made to run with activations in its own encoding, as W8A8 and W4A4 are. Only then may
    # a vendor's kernel round them.
    quantized_inputs: bool = False
    # It is part of gpt-oss's experts, whose biases and activation need kernels of their own.
    biased_expert: bool = False

    @classmethod
    def plain(cls, rows: int, columns: int) -> "WeightLayout":
        return cls("plain", rows, columns, 16, columns)

    @classmethod
    def sym_int4(cls, rows: int, columns: int) -> "WeightLayout":
        return cls("sym_int4", rows, columns, 4, min(SYM_INT4_GROUP, columns))

    @property
    def gathered_columns(self) -> int:
        """The inputs that must be put in sorted order before the product."""
        return self.columns if self.act_order else 0

    @property
    def quantized(self) -> bool:
        return self.packing != "plain"

    @property
    def is_float(self) -> bool:
        """Whether its codes are anything but integers with an integer zero point."""
        return self.encoding != "int"

    @property
    def bits_per_weight(self) -> float:
        return FORMATS[self.packing].bits_per_weight(self)

    @property
    def quantized_at_load(self) -> bool:
        return FORMATS[self.packing].quantizes_at_load

    def same_layout(self, other: "WeightLayout") -> bool:
        return replace(self, rows=other.rows, tensors=other.tensors) == other

    def __str__(self) -> str:
        return FORMATS[self.packing].describe(self)
