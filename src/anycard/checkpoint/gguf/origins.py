"""Where in a GGUF file each of transformers' tensors is, as plain data."""

from typing import NamedTuple

from anycard.checkpoint.gguf.header import TensorInfo
from anycard.checkpoint.gguf.rules import Change, Swap
from anycard.checkpoint.headers import Tensor

WIDENED = "BF16"  # What a quantized tensor becomes if it does not stay packed.


class Slice(NamedTuple):
    """Rows of a stored tensor. A vector's rows are its values."""

    stored: TensorInfo
    rows: range
    header: Tensor  # What it becomes. It is U8 if it stays packed.
    expert: int | None = None  # Its place on the first axis of a stack.
    row_swap: Swap | None = None
    column_swap: Swap | None = None
    change: Change | None = None

    @property
    def is_packed(self) -> bool:
        return self.header.dtype == "U8"


class Constant(NamedTuple):
    """A tensor that the file does not store. A single value stands for all of its elements."""

    values: tuple[float, ...]
    header: Tensor


class Stack(NamedTuple):
    """gpt-oss's unquantized experts: [experts, inputs, outputs], or [experts, outputs] for a bias.

    If each expert has two parts, gate and up, their outputs alternate.
    """

    experts: tuple[tuple["Slice | Constant", ...], ...]
    header: Tensor


Origin = Slice | Constant | Stack
