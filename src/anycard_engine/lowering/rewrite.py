"""Carries out a plan: writes a checkpoint's matrix in the layout that its kernel takes."""

import os
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS, ENCODINGS
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels
from anycard.plan.gemm import Gemm
from anycard_engine.formats.base import Share
from anycard_engine.formats.packing import pack, unpack_all
from anycard_engine.formats.slicing import chunk_rows
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import blocks

PADDING = -1  # In a list of source rows, this stands for a row of zeros.


class Buffers(NamedTuple):
    """A planned matrix, or a stack of them."""

    words: Tensor  # [rows, packed columns]; the weights themselves at 16 bits.
    scales: Tensor | None  # [rows, groups]; uint8 where the encoding has a byte for each.
    zeros: Tensor | None  # [rows, groups], a byte each.
    row_scales: Tensor | None = None  # [rows, 1] in float32, for NVFP4 and IQ1 to IQ3.
    sub_scales: Tensor | None = None  # For a block encoding: `kernels.blocks` has its layout.

    @classmethod
    def allocate(cls, gemm: Gemm, dtype: torch.dtype, *stack: int) -> "Buffers":
        rows = (*stack, gemm.rows)
        if gemm.bits == 16:
            return cls(torch.zeros(*rows, gemm.columns, dtype=dtype), None, None)
        encoding = ENCODINGS[gemm.encoding]
        words = torch.zeros(*rows, gemm.columns * gemm.bits // 32, dtype=torch.int32)
        row_scales = torch.zeros(*rows, 1, dtype=torch.float32) if encoding.row_scale_bits else None
        if kind := encoding.blocks:
            halves, count = (
                gemm.groups * encoding.scale_bits // 16,
                gemm.columns // BLOCK * kind.sub_scale_bytes,
            )
            sub_scales = torch.zeros(*rows, count, dtype=torch.int8) if count else None
            return cls(
                words, torch.zeros(*rows, halves, dtype=torch.float16), None, row_scales, sub_scales
            )
        # A kernel that keeps wider scales gets them unrounded.
        scale_bits = max(encoding.scale_bits, card_kernels.named(gemm.kernel).scale_bits)
        scale_dtype = {8: torch.uint8, 16: dtype, 32: torch.float32}[scale_bits]
        return cls(
            words,
            torch.zeros(*rows, gemm.groups, dtype=scale_dtype),
            None if gemm.symmetric else torch.zeros(*rows, gemm.groups, dtype=torch.uint8),
            row_scales,
        )

    def at(self, *index: int | slice) -> "Buffers":
        others = (None if one is None else one.data[index] for one in self[1:])
        return Buffers(self.words.data[index], *others)


def works_on_host() -> bool:
    """Whether the user has asked for the rewrites to run on the host, to spare the card's memory."""
    return os.environ.get("VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT", "").lower() in ("1", "true")


def write(target: Buffers, source: StoredMatrix, gemm: Gemm, rows: Tensor) -> None:
    """Fill the first rows of `target` with the source's `rows`."""
    device = torch.device("cpu") if works_on_host() else target.words.device
    if any(tensor.is_meta for tensor in source.tensors.values()):
        device = torch.device("meta")
    stretches = _between_padding(rows)
    if stretches != [slice(0, len(rows))]:
        for part in target.at(slice(0, len(rows))):
            if part is not None:
                part.zero_()  # A scale of zero makes a row of padding.
    start, stop = gemm.shard.start, gemm.shard.stop
    if source.reads_in_chunks:
        step = chunk_rows(source.stored.columns, device)
        stretches = [
            slice(first, min(first + step, stretch.stop))
            for stretch in stretches
            for first in range(stretch.start, stretch.stop, step)
        ]
    for stretch in stretches:
        into = target.at(stretch)
        if gemm.bits == 16:
            into.words.copy_(source.plain(rows[stretch], start, stop))
        elif gemm.encoding in BLOCK_ENCODINGS:
            _write_blocks(into, source, gemm, rows[stretch], device)
        else:
            share = source.share(rows[stretch], start, stop, device)
            _write_share(into, share, replace(source.stored, encoding=gemm.encoding), gemm)


def _between_padding(rows: Tensor) -> list[slice]:
    """The stretches of `rows` that hold no padding."""
    is_real = pad((rows != PADDING).int(), (1, 1))
    edges = is_real.diff().nonzero().flatten().tolist()
    return [slice(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


def _write_blocks(
    target: Buffers, source: StoredMatrix, gemm: Gemm, rows: Tensor, device: torch.device
) -> None:
    """A min leaves no code that means zero. So here the padding keeps the neighbouring rank's
    weights, and only its inputs are zero."""
    assert target.scales is not None
    first = (gemm.shard.start - gemm.lead) // BLOCK
    found = source.unpacked(rows, slice(first, first + gemm.width // BLOCK), device)
    target.words.copy_(blocks.pack(found.codes.flatten(1), gemm.bits))
    target.scales.copy_(found.scales[:, :: gemm.group // BLOCK].flatten(1))
    if target.sub_scales is not None and found.sub_scales is not None:
        target.sub_scales.copy_(found.sub_scales.flatten(1))
    if target.row_scales is not None:
        target.row_scales.fill_(BLOCK_ENCODINGS[gemm.encoding].row_scale)


def _write_share(target: Buffers, share: Share, stored: WeightLayout, gemm: Gemm) -> None:
    assert target.scales is not None
    device, scales, zeros = share.words.device, share.scales, share.zeros
    keeps_codes = (gemm.bits, gemm.columns) == (stored.bits, gemm.shard.columns)
    if zeros is None and not (keeps_codes and gemm.symmetric):
        code_of_zero = 0 if stored.is_float else 1 << (stored.bits - 1)
        zeros = torch.full_like(scales, code_of_zero, dtype=torch.uint8)
    bits = 8 if gemm.nibble_split else gemm.bits
    new_zeros = zeros
    if bits > stored.bits:  # A wider code is stored as its distance from the zero point.
        new_zeros = torch.full_like(scales, 1 << (bits - 1), dtype=torch.uint8)

    own = share.columns
    if keeps_codes and isinstance(own, slice) and own.start == 0:
        target.words.copy_(share.words[:, : target.words.shape[1]])
    else:
        column_groups = None if keeps_codes else _source_groups(stored, gemm, 1, device)
        step = chunk_rows(max(gemm.columns, share.words.shape[1] * 32 // stored.bits), device)
        for first in range(0, len(scales), step):
            chunk = slice(first, first + step)
            codes = unpack_all(share.words[chunk], stored.bits)
            codes = codes[:, own] if isinstance(own, slice) else codes.index_select(1, own)
            if column_groups is not None:
                assert zeros is not None and new_zeros is not None
                codes = _recoded(codes, zeros[chunk], new_zeros[chunk], column_groups, gemm)
            target.words[chunk].copy_(pack(codes, gemm.bits))

    if not keeps_codes or gemm.group != stored.group or scales.shape != target.scales.shape:
        source_groups = _source_groups(stored, gemm, gemm.group, device)
        scales = scales.index_select(1, source_groups)
        new_zeros = None if new_zeros is None else new_zeros.index_select(1, source_groups)
    target.scales.copy_(torch.cat([scales * 16, scales], 1) if gemm.nibble_split else scales)
    if target.zeros is not None:
        assert new_zeros is not None
        target.zeros.copy_(_nibbles(new_zeros) if gemm.nibble_split else new_zeros)
    if target.row_scales is not None:
        assert share.row_scale is not None
        target.row_scales.copy_(share.row_scale)


def _source_groups(stored: WeightLayout, gemm: Gemm, step: int, device: torch.device) -> Tensor:
    """The share's group for every `step`th planned column. Padding takes the nearest."""
    start, stop = gemm.shard.start, gemm.shard.stop
    first = start - gemm.lead
    columns = torch.arange(first, first + gemm.width, step, device=device)
    return columns.clamp(start, stop - 1) // stored.group - start // stored.group


def _recoded(
    codes: Tensor, zeros: Tensor, new_zeros: Tensor, column_groups: Tensor, gemm: Gemm
) -> Tensor:
    """As distances from the zero point, codes can be padded with 0 and given any width.

    A negative distance wraps around in a byte, and adding the new zero point brings it back.
    """
    zeros, new_zeros = zeros.to(torch.uint8), new_zeros.to(torch.uint8)
    real = slice(gemm.lead, gemm.lead + gemm.shard.columns)
    distances = codes - zeros.index_select(1, column_groups[real])
    codes = pad(distances, (real.start, gemm.width - real.stop))
    codes = codes + new_zeros.index_select(1, column_groups)
    return _nibbles(codes) if gemm.nibble_split else codes


def _nibbles(whole: Tensor) -> Tensor:
    return torch.cat([whole >> 4, whole & 15], 1)


def input_columns(source: StoredMatrix, gemm: Gemm) -> Tensor:
    """For act-order: the input that each planned column reads. Padding reads any."""
    order = source.order[gemm.shard.start : gemm.shard.stop]
    padded = pad(order, (gemm.lead, gemm.width - gemm.lead - len(order)))
    return padded.repeat(2) if gemm.nibble_split else padded
