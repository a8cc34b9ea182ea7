"""What a format's reader must do: send one rank's share of a matrix to its device.

The host only slices. The share goes to the card as it is stored, and is unpacked there.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard_engine.formats.slicing import Index


class Share(NamedTuple):
    """Some rows and columns of a matrix, on the device where they will be rewritten."""

    words: Tensor  # [rows, words], packed along the columns.
    columns: Index  # Where the wanted columns are among the codes of a row, in sorted order.
    scales: Tensor  # [rows, groups], for the groups that those columns touch.
    zeros: Tensor | None  # Shaped like the scales, or None if every zero point is the middle code.
    row_scale: Tensor | None = None  # NVFP4's global scale, which multiplies every weight.


class Selection(NamedTuple):
    """The part of a matrix that one rank wants."""

    rows: Index
    columns: Index  # With act-order, their places in the file, in sorted order.
    groups: slice  # Those that the columns touch.
    device: torch.device


@dataclass(frozen=True)
class Reader:
    """Reads one matrix, whose tensors have the shapes that its format on the host gave."""

    name: str
    layout: WeightLayout
    tensors: Mapping[str, Tensor]  # By suffix.
    # It unpacks every code that it is asked for, so it must be asked for few rows at a time.
    reads_in_chunks: ClassVar[bool] = False

    @property
    def rows(self) -> int:
        return self.tensors["weight"].shape[0]

    @property
    def input_scale(self) -> Tensor | None:
        return None

    def share(self, wanted: Selection) -> Share:
        raise NotImplementedError


class IntegerReader(Reader):
    """For files that hold `scale * (code - zero)`."""

    def codes(self, wanted: Selection) -> tuple[Tensor, Index]:
        """The `words` and `columns` of a `Share`."""
        raise NotImplementedError

    def scales(self, wanted: Selection) -> Tensor:
        raise NotImplementedError

    def zeros(self, rows: Index, groups: slice, device: torch.device) -> Tensor:
        """Zero points as [rows, groups]."""
        raise NotImplementedError

    def all_zeros(self) -> Tensor | None:
        """Every value of zero point that the file holds, or None if it holds none."""
        return None

    def share(self, wanted: Selection) -> Share:
        words, columns = self.codes(wanted)
        scales = self.scales(wanted)
        if self.layout.symmetric:
            self._require_symmetric()
            return Share(words, columns, scales, None)
        return Share(words, columns, scales, self.zeros(wanted.rows, wanted.groups, wanted.device))

    def _require_symmetric(self) -> None:
        if (zeros := self.all_zeros()) is None:
            return
        lowest, highest, middle = int(zeros.min()), int(zeros.max()), 1 << (self.layout.bits - 1)
        # Symmetric files come with and without v1's offset, whatever their label says, and some
        # leave the zero points blank.
        if lowest != highest or lowest not in (middle - 1, middle, middle + 1, 0, 1):
            raise AnycardError(
                f"the config says that {self.name} is symmetric, and its zero points vary",
                "Mark it asymmetric in config.json (sym: false).",
            )
