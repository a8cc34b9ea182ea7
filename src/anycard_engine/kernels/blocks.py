"""How our kernels hold a matrix in one of GGUF's block encodings, and what its weights are.

`words` is int32 [rows, columns * bits / 32]. A row holds the low bits of all its codes, in a plane
4 bits wide (2 for codes of 2 or 3 bits), and then any high bits, in a plane 1 or 2 bits wide.
A plane of width `b` has `b` words for each block of 32 columns. Column `c` of the block is in word
`c // 4 * b // 8` of those, from bit `8 * (c % 4) + c // 4 * b % 8`. So one shift and one mask give
four neighbouring codes as bytes.

`scales` is float16 [rows, groups], or [rows, 2 * groups] with each scale followed by its min.
A group is a multiple of 32 columns, and the last may be short.

`sub_scales` is int8 [rows, blocks * sub_scale_bytes], or None. Each sub-block has a byte. With
mins, a sub-block of 32 has a second byte for its sub-min, and one of 16 has it in the high nibble.
"""

from functools import cache

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK, Blocks


def plane_widths(bits: int) -> tuple[int, int]:
    """Of the low plane and the high one, which may be 0."""
    low = 4 if bits >= 4 else 2
    return low, bits - low


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [rows, columns] as `words`."""
    quads = codes.contiguous().view(torch.int32)  # Four codes are moved at once.
    planes, shift = [], 0
    for width in filter(None, plane_widths(bits)):
        fields = (quads >> shift & _in_each_byte(width)).view(len(codes), -1, 8 // width)
        planes.append((fields << _shifts(width, codes.device)).sum(2, dtype=torch.int32))
        shift += width
    return torch.cat(planes, 1)


def unpack(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`."""
    low, high = plane_widths(bits)
    split = words.shape[1] // bits * low

    def quads(plane: Tensor, width: int) -> Tensor:
        return (plane[..., None] >> _shifts(width, words.device) & _in_each_byte(width)).flatten(1)

    codes = quads(words[:, :split], low)
    if high:
        codes |= quads(words[:, split:], high) << low
    return codes.contiguous().view(torch.uint8)


def dequantize(
    words: Tensor, scales: Tensor, sub_scales: Tensor | None, kind: Blocks, group: int
) -> Tensor:
    """The weights in float32, without their row's scale."""
    return weights(unpack(words, kind.bits), scales, sub_scales, kind, group)


def weights(
    codes: Tensor, scales: Tensor, sub_scales: Tensor | None, kind: Blocks, group: int
) -> Tensor:
    """`dequantize`, for codes that are a byte each."""
    rows, count = len(codes), codes.shape[1] // BLOCK
    table = constant(kind.table, torch.float32, codes.device)
    values = table[codes.int()] if kind.table else codes.float() - kind.zero
    # These are [rows, blocks, sub-blocks, 1 for the scale or 2 with the min].
    factors = scales.float().reshape(rows, -1, 1, 2 if kind.has_mins else 1)
    factors = factors.repeat_interleave(group // BLOCK, 1)[:, :count]
    if sub_scales is not None:
        if kind.has_mins and kind.sub_block == 16:
            sub_scales = torch.stack([sub_scales & 15, sub_scales >> 4 & 15], -1)
        factors = factors * sub_scales.reshape(rows, count, -1, factors.shape[3])
    scaled = values.view(*factors.shape[:3], -1) * factors[..., :1]
    return (scaled - factors[..., 1:] if kind.has_mins else scaled).flatten(1)


def _in_each_byte(width: int) -> int:
    return ((1 << width) - 1) * 0x01010101


def _shifts(width: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int32, device=device)


@cache
def constant(values: tuple[object, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Made once, since a copy to the card cannot be recorded in a graph."""
    return torch.tensor(values, dtype=dtype, device=device)
