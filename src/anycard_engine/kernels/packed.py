"""Our CPU kernels, whose C++ is in `cpu/`: the layout that they read, and how to call them."""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK_ENCODINGS, ENCODINGS, Blocks, EncodingName
from anycard.errors import AnycardError
from anycard.hardware import isa

PANEL = 16  # The kernel reads this many rows at a time.
BLOCK = 32  # Rows and columns are padded to a multiple of this.
SCREEN_GROUP = 256  # As in cpu/screen.cpp.
PATH_VARIABLE = "ANYCARD_CPU_PATH"


@cache
def library() -> str:
    """Loads the compiled kernels once, and returns their file."""
    isa.choose(isa.host_flags())  # A GPU's host may lack AVX2, and loading would then crash.
    found = find_spec("anycard_cpu")
    if not (found and found.origin):
        raise AnycardError("our CPU kernels are not built", "Start the engine with `anycard vllm`.")
    torch.ops.load_library(found.origin)  # type: ignore[no-untyped-call]
    torch.library.register_fake(
        "anycard_cpu::linear", lambda x, _table, outputs, _path: x.new_empty(*x.shape[:-1], outputs)
    )
    return found.origin


def paths() -> list[str]:
    """The instruction sets that this CPU runs, fastest first."""
    library()
    return list(torch.ops.anycard_cpu.paths())


def use_threads(count: int) -> int:
    """Has this thread's operators run on `count` threads, and returns how many they had.

    `torch.set_num_threads` would also rebuild a thread pool and empty oneDNN's cache.
    """
    before: int = torch.ops.anycard_cpu.use_threads.default(count)
    return before


def chosen_path() -> str:
    """The instruction set to use: the user's choice, or else the fastest."""
    usable = paths()
    wanted = os.environ.get(PATH_VARIABLE, "").strip().lower().replace("_", "-") or usable[0]
    if wanted not in usable:
        raise AnycardError(
            f"this CPU has no path called '{wanted}'",
            f"Unset {PATH_VARIABLE}, or set it to {' or '.join(usable)}.",
        )
    return wanted


def in_panels(by_row: Tensor) -> Tensor:
    """Words, scales or zero points, with each 16 rows interleaved."""
    return by_row.view(len(by_row) // PANEL, PANEL, -1).transpose(1, 2).contiguous()


def copy_from_panels(by_row: Tensor, panels: Tensor) -> None:
    """The inverse of `in_panels`, for stacks of matrices. `by_row` may leave out the last rows."""
    count, rows, width = panels.shape
    source = panels.view(count, rows // PANEL, width, PANEL).transpose(2, 3)
    if by_row.shape == panels.shape:
        by_row.view(source.shape).copy_(source)
    else:
        by_row.copy_(source.flatten(1, 2)[:, : by_row.shape[1]])


@dataclass(frozen=True)
class Matrix:
    """Quantized tensors are in panels, and padded to whole blocks of both rows and columns."""

    words: Tensor  # At 16 bits, the weights themselves, in rows.
    scales: Tensor | None
    zeros: Tensor | None
    gather: Tensor | None  # The input that each column reads; -1 for padding.
    bits: int
    group: int
    rows: int  # Out features, without padding.
    inputs: int  # In features, without padding.
    lead: int = 0  # Columns of padding before the first in feature.
    encoding: EncodingName = "int"
    row_scales: Tensor | None = None
    sub_scales: Tensor | None = None

    @classmethod
    def plain(cls, weight: Tensor) -> "Matrix | None":
        """None if the kernel cannot read `weight` where it lies."""
        rows, columns = weight.shape
        if columns % BLOCK or not weight.is_contiguous():
            return None
        return cls(
            weight,
            scales=None,
            zeros=None,
            gather=None,
            bits=16,
            group=columns,
            rows=rows,
            inputs=columns,
        )

    @property
    def dtype(self) -> torch.dtype | None:
        """The type that its inputs must have. None if any will do, as with a float encoding."""
        if self.encoding != "int":
            return None
        return (self.words if self.scales is None else self.scales).dtype

    def fields(self, first_output: int) -> list[int]:
        """The fields of `Matrix` in cpu/kernel.h, in order."""
        tensors = self.words, self.scales, self.zeros, self.gather, self.row_scales, self.sub_scales
        columns = self.words.shape[1] if self.bits == 16 else self.words.shape[1] * 32 // self.bits
        blocks = BLOCK_ENCODINGS.get(self.encoding)
        kind = blocks or Blocks(self.bits)
        return [
            *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
            0,  # Only the screened head lists rows.
            len(ENCODINGS) - len(BLOCK_ENCODINGS)
            if blocks
            else list(ENCODINGS).index(self.encoding),
            *(kind.zero, kind.has_mins, kind.sub_block, bool(kind.table)),
            *struct.unpack("2q", struct.pack("16b", *(kind.table or [0] * 16))),
            *(self.bits, self.group, self.rows, columns, self.lead, self.inputs, first_output),
        ]


class _Table:
    """Addresses and sizes in one tensor, so that a call costs the same for any number of them."""

    def __init__(self, layers: Sequence[Sequence[Matrix]], path: str | None) -> None:
        self._owners = layers  # These keep the addresses valid.
        self._path = path or chosen_path()
        self._outputs = sum(matrix.rows for matrix in layers[0])
        dtypes = (matrix.dtype for layer in layers for matrix in layer)
        self._dtype = next(filter(None, dtypes), None)
        fields = [
            [matrix.fields(sum(m.rows for m in layer[:at])) for at, matrix in enumerate(layer)]
            for layer in layers
        ]
        self._table = torch.tensor(fields, device="cpu")
        library()

    def _checked(self, x: Tensor) -> Tensor:
        if x.dtype != self._dtype and self._dtype is not None:
            raise TypeError(f"the layer takes {self._dtype}, not {x.dtype}")
        return x


class Linear(_Table):
    """Matrices on one input, with their outputs side by side."""

    def __init__(self, matrices: Sequence[Matrix], path: str | None = None) -> None:
        super().__init__([matrices], path)
        self._op = torch.ops.anycard_cpu.linear.default

    def __call__(self, x: Tensor) -> Tensor:
        out: Tensor = self._op(self._checked(x), self._table, self._outputs, self._path)
        return out


class Experts(_Table):
    """For each expert, its matrices on one input."""

    def __init__(self, experts: Sequence[Sequence[Matrix]], path: str | None = None) -> None:
        super().__init__(experts, path)
        self._op = torch.ops.anycard_cpu.experts.default

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """A row for each id; zeros where it is -1. `x` has a row for each token or for each id."""
        out: Tensor = self._op(self._checked(x), ids.long(), self._table, self._outputs, self._path)
        return out


def gate_up_and_down(experts: Sequence[Sequence[Matrix]]) -> tuple[Experts, Experts]:
    """Each expert's last matrix is its down, and those before it share the layer's input."""
    return Experts([one[:-1] for one in experts]), Experts([one[-1:] for one in experts])


def mixture(gate_up: Experts, down: Experts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """A whole layer of SwiGLU experts: each token's weighted sum over those that `ids` names."""
    tables, inner = (gate_up._table, down._table), gate_up._outputs // 2
    op = torch.ops.anycard_cpu.mixture.default
    out: Tensor = op(gate_up._checked(x), weights, ids, *tables, inner, gate_up._path)
    return out


class ScreenedHead(_Table):
    """A 16-bit head, and an 8-bit copy that shows which of its rows can matter."""

    def __init__(self, head: Matrix, path: str | None = None) -> None:
        super().__init__([[head]], path)
        words, scales, self._factors = torch.ops.anycard_cpu.screen_copy(head.words)
        rows = len(words) * PANEL
        copy = Matrix(words, scales, None, None, 8, SCREEN_GROUP, rows=rows, inputs=head.inputs)
        self._copy = _Table([[copy]], path)
        self._op = torch.ops.anycard_cpu.screened.default

    def __call__(self, x: Tensor, vocabulary: int, keep: int) -> tuple[Tensor, Tensor]:
        """Each row's logit or an upper bound of it, and a mask of the rows that are logits.

        Those are meant to include each token's `keep` highest; `exact_rows_lead` tells if they do.
        """
        tables = self._table, self._copy._table, self._factors
        logits, exact = self._op(self._checked(x), *tables, vocabulary, keep, self._path)
        return logits, exact


def exact_rows_lead(scores: Tensor, exact: Tensor, needed: Sequence[int]) -> bool:
    """Whether each token's `needed` highest scores are all in rows that `exact` marks."""
    return bool(torch.ops.anycard_cpu.exact_rows_lead.default(scores, exact, needed))
