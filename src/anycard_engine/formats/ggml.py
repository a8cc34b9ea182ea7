"""Reads a matrix of a GGUF file. Its bytes go to the card as they are, and are taken apart there."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS, E2M1, Blocks
from anycard.checkpoint.formats import ggml, registry
from anycard.checkpoint.gguf.types import GgmlType
from anycard.checkpoint.headers import DOWNLOAD_AGAIN
from anycard.checkpoint.weight_layout import ceil_div
from anycard.errors import AnycardError
from anycard_engine.formats import ggml_blocks, slicing
from anycard_engine.formats.base import Reader, Selection, Share
from anycard_engine.formats.packing import pack
from anycard_engine.kernels import blocks

TWICE_E2M1 = tuple(int(2 * sign * value) for sign in (1, -1) for value in E2M1)
# The types that our kernels hold in another encoding, described as if they were block encodings.
AS_BLOCKS = {
    "Q4_0": Blocks(4, zero=8),
    "Q8_0": Blocks(8, zero=128),
    "MXFP4": Blocks(4, table=TWICE_E2M1, row_scale=0.5),
}


class Unpacked(NamedTuple):
    """Each is [rows, blocks of 32, what a block has]."""

    codes: Tensor
    scales: Tensor  # A super-block's are repeated for each of its blocks.
    sub_scales: Tensor | None

    def at(self, index: slicing.Index) -> "Unpacked":
        codes, scales = (slicing.select(part, 1, index) for part in self[:2])
        sub_scales = None if self.sub_scales is None else slicing.select(self.sub_scales, 1, index)
        return Unpacked(codes, scales, sub_scales)


class GgmlReader(Reader):
    reads_in_chunks = True

    @cached_property
    def _kind(self) -> GgmlType:
        format = registry.LOWERED[self.layout.packing]
        assert isinstance(format, ggml.Ggml)
        return format.kind

    @property
    def rows(self) -> int:
        return len(self.tensors[self._kind.suffix])

    def share(self, wanted: Selection) -> Share:
        """For the types that are integers or MXFP4 like any other format's."""
        assert isinstance(wanted.columns, slice)
        found = self.unpacked(wanted.rows, wanted.groups, wanted.device)
        first = wanted.groups.start * BLOCK
        columns = slice(wanted.columns.start - first, wanted.columns.stop - first)
        return Share(
            pack(found.codes.flatten(1), self.layout.bits), columns, found.scales[..., 0], None
        )

    def unpacked(self, rows: slicing.Index, wanted: slice, device: torch.device) -> Unpacked:
        """`wanted` counts blocks of 32 columns."""
        kind, data = self._kind, self.tensors[self._kind.suffix]
        index: slicing.Index
        if (runs := self.tensors.get(ggml.COLUMN_RUNS)) is not None and not runs.is_meta:
            run = self.layout.columns // BLOCK // len(runs)
            places = runs.cpu()[:, None] * run + torch.arange(run, device="cpu")
            index = places.flatten()[wanted]
        else:
            each = kind.block // BLOCK
            first, last = wanted.start // each, ceil_div(wanted.stop, each)
            data = data[:, first * kind.block_bytes : last * kind.block_bytes]
            index = slice(wanted.start - first * each, wanted.stop - first * each)
        return _unpacked(slicing.select(data, 0, rows), kind, device, self.name).at(index)


def dequantize(data: Tensor, kind: GgmlType, name: str = "a matrix") -> Tensor:
    """uint8 [rows, bytes in a row] as float32 [rows, columns]."""
    encoding = AS_BLOCKS.get(kind.name) or BLOCK_ENCODINGS[ggml.CODES[kind.name][0]]
    codes, scales, sub_scales = _unpacked(data, kind, data.device, name)
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return (
        blocks.weights(codes.flatten(1), scales, sub_scales, encoding, BLOCK) * encoding.row_scale
    )


def _unpacked(data: Tensor, kind: GgmlType, device: torch.device, name: str) -> Unpacked:
    rows, data = len(data), data.reshape(-1, kind.block_bytes)
    scales = ggml_blocks.scales(data, kind)  # On the host, where checking them waits for no card.
    is_finite = scales != 0xFF if scales.dtype == torch.uint8 else scales.isfinite()
    if not (data.is_meta or is_finite.all()):
        raise AnycardError(f"the scales of {name} hold NaN or infinity", DOWNLOAD_AGAIN)
    codes, sub_scales = ggml_blocks.parts(data.to(device), kind)
    codes = codes.view(rows, -1, BLOCK)
    scales = (
        scales.to(device).view(rows, -1, scales.shape[1]).repeat_interleave(kind.block // BLOCK, 1)
    )
    return Unpacked(
        codes, scales, None if sub_scales is None else sub_scales.reshape(*codes.shape[:2], -1)
    )
