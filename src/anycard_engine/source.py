"""One matrix of a checkpoint, read as codes, scales and zero points whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from anycard.errors import AnycardError
from anycard.plan.stored import Stored, ceil_div
from anycard_engine.packing import unpack

# Where AWQ puts each of a word's consecutive outputs.
AWQ_SLOTS = {4: (0, 4, 1, 5, 2, 6, 3, 7), 8: (0, 2, 1, 3)}


def quantize_sym_int4(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Codes and scales: each group's largest weight, sign kept, becomes the code 0."""
    rows, columns = weight.shape
    groups = torch.nn.functional.pad(weight.float(), (0, -columns % group)).view(rows, -1, group)
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    codes = (groups / torch.where(scales == 0, 1, scales)).add_(8.5).clamp_(max=15).int()
    return codes.view(rows, -1)[:, :columns], scales.squeeze(-1)


@dataclass(frozen=True)
class Source:
    name: str
    stored: Stored
    tensors: Mapping[str, Tensor]

    def __post_init__(self) -> None:
        """The plan came from headers found by name, and a model may reshape tensors on the way."""
        stored, rows = self.stored, self.rows
        groups = ceil_div(stored.columns, stored.group)
        words = ceil_div(stored.columns * stored.bits, 32)
        awq = (stored.columns, ceil_div(rows * stored.bits, 32))
        planned = {
            "qweight": awq if stored.packing == "awq" else (words, rows),
            "scales": (groups, rows),
            "weight_packed": (rows, words),
            "weight_scale": (rows, groups),
            "weight": (rows, stored.columns),
        }
        for suffix in planned.keys() & self.tensors.keys():
            if self.tensors[suffix].shape != planned[suffix]:
                raise AnycardError(
                    f"{self.name}.{suffix} arrived as {list(self.tensors[suffix].shape)}, and its "
                    f"layer needs {list(planned[suffix])}",
                    "Check that config.json belongs to these weights.",
                )

    @property
    def rows(self) -> int:
        if "scales" in self.tensors:
            return self.tensors["scales"].shape[1]
        return self.tensors.get("weight_scale", self.tensors.get("weight", torch.empty(0))).shape[0]

    @cached_property
    def order(self) -> Tensor:
        """The columns, sorted by group."""
        columns, group = self.stored.columns, self.stored.group
        in_order = torch.arange(columns, device="cpu")
        g_idx = self.tensors.get("g_idx", self.tensors.get("weight_g_idx"))
        if g_idx is None or g_idx.is_meta or group >= columns:
            return in_order
        groups, order = g_idx.cpu().long().sort(stable=True)
        if not torch.equal(groups, in_order // group):
            raise AnycardError(
                f"the g_idx of {self.name} does not put {group} columns in each group",
                "The checkpoint is damaged: download or quantize it again.",
            )
        if not (self.stored.act_order or torch.equal(order, in_order)):
            raise AnycardError(
                f"{self.name} has an act-order g_idx, and the config says desc_act is false",
                "Set desc_act to true in config.json.",
            )
        return order

    @cached_property
    def zeros(self) -> Tensor | None:
        """[rows, groups], or None if every zero point is the middle code."""
        zeros, middle = self._stored_zeros(), 1 << (self.stored.bits - 1)
        if not self.stored.symmetric:
            return zeros
        if zeros is not None and not zeros.is_meta:
            # Symmetric files come with and without v1's offset, whatever their label says,
            # and some leave the zero points blank.
            stored = set(torch.unique(zeros).tolist())
            if stored not in ({middle - 1}, {middle}, {middle + 1}, {0}, {1}):
                raise AnycardError(
                    f"the config says that {self.name} is symmetric, and its zero points vary",
                    "Mark it asymmetric in config.json (sym: false).",
                )
        return None

    def _stored_zeros(self) -> Tensor | None:
        bits, rows = self.stored.bits, torch.arange(self.rows, device="cpu")
        if (packed := self.tensors.get("weight_zero_point")) is not None:
            if packed.dtype == torch.int8:  # Early compressed-tensors files did not pack them.
                return packed.int() + (1 << (bits - 1))
            return unpack(packed.T, bits, rows).T
        if (packed := self.tensors.get("qzeros")) is None:
            return None
        if self.stored.packing == "awq":
            return unpack(packed, bits, self._awq_positions(rows)).T
        if self.stored.zero_offset == "word" and 32 % bits == 0:
            packed = packed + sum(1 << shift for shift in range(0, 32, bits))
            return unpack(packed, bits, rows).T
        offset = int(self.stored.zero_offset != "none")
        return (unpack(packed, bits, rows).T + offset) & ((1 << bits) - 1)

    def _awq_positions(self, rows: Tensor) -> Tensor:
        slots = torch.tensor(AWQ_SLOTS[self.stored.bits], device="cpu")
        return rows // len(slots) * len(slots) + slots[rows % len(slots)]

    def plain(self, rows: Tensor, start: int, stop: int) -> Tensor:
        return _select(self.tensors["weight"][:, start:stop], 0, rows)

    def read(
        self, rows: Tensor, start: int, stop: int, device: torch.device
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sorted columns `start` to `stop` of `rows`, and the groups that they touch."""
        stored, tensors = self.stored, self.tensors
        groups = slice(start // stored.group, ceil_div(stop, stored.group))
        if stored.packing == "sym_int4":
            first = groups.start * stored.group
            weight = self.plain(rows, first, groups.stop * stored.group).to(device)
            codes, scales = quantize_sym_int4(weight, stored.group)
            return codes[:, start - first : stop - first], scales, None
        columns = self.order[start:stop]
        if stored.packing == "awq":
            by_column = _select(tensors["qweight"], 0, columns) if stored.act_order else None
            words = tensors["qweight"][start:stop] if by_column is None else by_column
            codes = unpack(words, stored.bits, self._awq_positions(rows)).T.to(device)
        else:
            codes = unpack(_select(self._words_by_row, 0, rows).to(device), stored.bits, columns)
        return codes, *self.groups(rows, start, stop, device)

    def groups(
        self, rows: Tensor, start: int, stop: int, device: torch.device
    ) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points that `read` gives."""
        group, tensors = self.stored.group, self.tensors
        groups = slice(start // group, ceil_div(stop, group))
        scales = tensors["scales"].T if "scales" in tensors else tensors["weight_scale"]
        zeros = None if self.zeros is None else _select(self.zeros[:, groups], 0, rows).to(device)
        return _select(scales[:, groups], 0, rows).to(device), zeros

    def words(self, rows: Tensor, start: int, stop: int) -> Tensor | None:
        """The codes that `read` gives, still packed; None unless the checkpoint has them so."""
        stored = self.stored
        (first, lead), (last, tail) = (divmod(at * stored.bits, 32) for at in (start, stop))
        if stored.packing in ("awq", "sym_int4") or stored.act_order or lead or tail:
            return None
        _ = self.order  # It refuses a g_idx that the config denies.
        return _select(self._words_by_row[:, first:last], 0, rows)

    @property
    def _words_by_row(self) -> Tensor:
        is_gptq = self.stored.packing == "gptq"
        return self.tensors["qweight"].T if is_gptq else self.tensors["weight_packed"]


def _select(tensor: Tensor, axis: int, index: Tensor) -> Tensor:
    return tensor.index_select(axis, index.to(tensor.device))
