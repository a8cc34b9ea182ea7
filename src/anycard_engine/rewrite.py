"""Carries out a plan: writes a checkpoint's matrix in the layout that its kernel takes."""

import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from anycard.plan.gemm import Gemm
from anycard_engine.packing import pack
from anycard_engine.source import Source

CHUNK_WEIGHTS = 1 << 20  # Unpacked at once, which bounds the memory that loading adds.
PADDING = -1  # In a list of rows.


class Buffers(NamedTuple):
    """A planned matrix, or a stack of them."""

    words: Tensor  # [rows, packed columns]; the weights themselves at 16 bits.
    scales: Tensor | None  # [rows, groups]
    zeros: Tensor | None  # [rows, groups], a byte each.

    @classmethod
    def allocate(cls, gemm: Gemm, dtype: torch.dtype, *stack: int) -> "Buffers":
        rows = (*stack, gemm.rows)
        if gemm.bits == 16:
            return cls(torch.zeros(*rows, gemm.columns, dtype=dtype), None, None)
        return cls(
            torch.zeros(*rows, gemm.columns * gemm.bits // 32, dtype=torch.int32),
            torch.zeros(*rows, gemm.groups, dtype=dtype),
            None if gemm.symmetric else torch.zeros(*rows, gemm.groups, dtype=torch.uint8),
        )

    def at(self, *index: int | slice) -> "Buffers":
        scales, zeros = (None if part is None else part.data[index] for part in self[1:])
        return Buffers(self.words.data[index], scales, zeros)


def works_on_host() -> bool:
    return os.environ.get("VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT", "").lower() in ("1", "true")


def write(target: Buffers, source: Source, gemm: Gemm, rows: Tensor) -> None:
    """Fill the first rows of `target` with the source's `rows`."""
    device = torch.device("cpu") if works_on_host() else target.words.device
    if any(tensor.is_meta for tensor in source.tensors.values()):
        device = torch.device("meta")
    step = len(rows) if device.type == "meta" else max(1, CHUNK_WEIGHTS // gemm.columns)
    for first in range(0, len(rows), step):
        chunk = rows[first : first + step]
        lowered = _lower(source, gemm, chunk.clamp(min=0), device)
        # A row of padding is a real row, scaled by zero.
        weights = lowered.words if lowered.scales is None else lowered.scales
        weights.masked_fill_((chunk == PADDING).to(weights.device)[:, None], 0)
        for into, part in zip(target.at(slice(first, first + len(chunk))), lowered, strict=True):
            if into is not None and part is not None:
                into.copy_(part)


def _lower(source: Source, gemm: Gemm, rows: Tensor, device: torch.device) -> Buffers:
    start, stop = gemm.shard.start, gemm.shard.stop
    if gemm.bits == 16:
        return Buffers(source.plain(rows, start, stop), None, None)
    group = source.stored.group
    keeps_codes = (gemm.bits, gemm.columns) == (source.stored.bits, gemm.shard.columns)
    words = source.words(rows, start, stop) if keeps_codes else None
    if words is None:
        codes, scales, zeros = source.read(rows, start, stop, device)
    else:
        scales, zeros = source.groups(rows, start, stop, device)
    if zeros is None:
        zeros = torch.full_like(scales, 1 << (source.stored.bits - 1), dtype=torch.int32)

    def source_group(columns: Tensor) -> Tensor:
        return (columns.clamp(start, stop - 1) // group - start // group).to(device)

    columns = torch.arange(gemm.width, device="cpu") + start - gemm.lead
    of_column, of_group = source_group(columns), source_group(columns[:: gemm.group])
    if keeps_codes:
        words = pack(codes, gemm.bits) if words is None else words
        return Buffers(words, scales.index_select(1, of_group), zeros.index_select(1, of_group))
    # As distances from the zero point, codes can be padded with 0 and given any width.
    real = slice(gemm.lead, gemm.lead + stop - start)
    steps = pad(
        codes - zeros.index_select(1, of_column[real]), (real.start, gemm.width - real.stop)
    )
    bits = 8 if gemm.nibble_split else gemm.bits
    if bits > source.stored.bits:
        zeros = torch.full_like(zeros, 1 << (bits - 1))
    codes = steps + zeros.index_select(1, of_column)
    scales, zeros = scales.index_select(1, of_group), zeros.index_select(1, of_group)
    if gemm.nibble_split:
        codes, zeros = (torch.cat([whole >> 4, whole & 15], 1) for whole in (codes, zeros))
        scales = torch.cat([scales * 16, scales], 1)
    return Buffers(pack(codes, gemm.bits), scales, zeros)


def input_columns(source: Source, gemm: Gemm) -> Tensor:
    """For act-order: the input that each planned column reads. Padding reads any."""
    order = source.order[gemm.shard.start : gemm.shard.stop]
    return pad(order, (gemm.lead, gemm.width - gemm.lead - len(order))).repeat(
        1 + gemm.nibble_split
    )
