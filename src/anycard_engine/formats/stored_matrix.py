"""One matrix of a checkpoint, read as codes, scales and zero points whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from anycard.checkpoint.formats import registry
from anycard.checkpoint.formats.ggml import FORMATS as GGML_FORMATS
from anycard.checkpoint.weight_layout import WeightLayout, ceil_div
from anycard.errors import AnycardError
from anycard_engine.formats import (
    awq,
    compressed,
    floating,
    ggml,
    gptq,
    int8,
    quark,
    slicing,
    sym_int4,
)
from anycard_engine.formats.base import Reader, Selection, Share

# By the name of the format on the host.
READERS: dict[str, type[Reader]] = {
    "awq": awq.AwqReader,
    "compressed": compressed.CompressedReader,
    "fp8": floating.Fp8Reader,
    "gptq": gptq.GptqReader,
    "int8": int8.Int8Reader,
    "mxfp4": floating.FloatReader,
    "mxfp8": floating.FloatReader,
    "nvfp4": floating.NvFp4Reader,
    "plain": Reader,  # It has no codes, and `StoredMatrix.plain` reads it.
    "quark-int4": quark.QuarkReader,
    "quark-uint4": quark.QuarkReader,
    "sym_int4": sym_int4.SymInt4Reader,
    **{format.name: ggml.GgmlReader for format in GGML_FORMATS.values()},
}


@dataclass(frozen=True)
class StoredMatrix:
    name: str
    stored: WeightLayout
    tensors: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        """The plan came from headers found by name, and a model may reshape tensors on the way."""
        planned = registry.LOWERED[self.stored.packing].shapes(self.stored, self.rows)
        for suffix in planned.keys() & self.tensors.keys():
            if self.tensors[suffix].shape != planned[suffix]:
                raise AnycardError(
                    f"{self.name}.{suffix} arrived as {list(self.tensors[suffix].shape)}, and its "
                    f"layer needs {list(planned[suffix])}",
                    "Check that config.json belongs to these weights.",
                )

    @cached_property
    def _reader(self) -> Reader:
        return READERS[self.stored.packing](self.name, self.stored, self.tensors)

    @property
    def rows(self) -> int:
        return self._reader.rows

    @property
    def reads_in_chunks(self) -> bool:
        return self._reader.reads_in_chunks

    @property
    def input_scale(self) -> Tensor | None:
        """For NVFP4 with 4-bit activations: the largest input that calibration saw, over 6 * 448."""
        return self._reader.input_scale

    @cached_property
    def order(self) -> Tensor:
        """The columns, sorted by group."""
        columns, group = self.stored.columns, self.stored.group
        in_order = torch.arange(columns, device="cpu")
        suffix = registry.LOWERED[self.stored.packing].group_index
        g_idx = self.tensors.get(suffix) if suffix else None
        if g_idx is None or g_idx.is_meta or group >= columns:
            return in_order
        g_idx, groups_in_order = g_idx.cpu().long(), in_order // group
        if torch.equal(g_idx, groups_in_order):
            return in_order
        groups, order = g_idx.sort(stable=True)
        if not torch.equal(groups, groups_in_order):
            raise AnycardError(
                f"the g_idx of {self.name} does not put {group} columns in each group",
                "The checkpoint is damaged: download or quantize it again.",
            )
        if not self.stored.act_order:
            raise AnycardError(
                f"{self.name} has an act-order g_idx, and the config says desc_act is false",
                "Set desc_act to true in config.json.",
            )
        return order

    def plain(self, rows: Tensor, start: int, stop: int) -> Tensor:
        return slicing.select(self.tensors["weight"][:, start:stop], 0, slicing.as_index(rows))

    def share(self, rows: Tensor, start: int, stop: int, device: torch.device) -> Share:
        """Send `rows`, and the sorted columns from `start` to `stop`, to `device`."""
        stored = self.stored
        order = self.order  # Read even if unused, to refuse a g_idx that the config denies.
        columns = slicing.as_index(order[start:stop]) if stored.act_order else slice(start, stop)
        groups = slice(start // stored.group, ceil_div(stop, stored.group))
        return self._reader.share(Selection(slicing.as_index(rows), columns, groups, device))

    def unpacked(self, rows: Tensor, blocks: slice, device: torch.device) -> ggml.Unpacked:
        """For a block encoding: `rows`, and those blocks of 32 columns, on `device`."""
        assert isinstance(self._reader, ggml.GgmlReader)
        return self._reader.unpacked(slicing.as_index(rows), blocks, device)
