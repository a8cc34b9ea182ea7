"""The last resort: exact, slow, and in plain torch. One tile is unpacked at a time."""

from typing import Any

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard_engine.kernels import blocks

TILE_WEIGHTS = 1 << 18  # A megabyte in float32, which stays in cache.
LOOK_UP_WEIGHTS = 1 << 22  # Few launches on a card, and still little memory.


@torch.library.custom_op("anycard::tile_linear", mutates_args=())
def linear(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group: int,
    encoding: str = "int",
    row_scales: Tensor | None = None,
    sub_scales: Tensor | None = None,
) -> Tensor:
    """`x @ weights.T`, for `x` of [tokens, columns]."""
    inputs, out = x.float(), x.new_empty(len(x), len(words))
    step = max(1, TILE_WEIGHTS // x.shape[1])
    for first in range(0, len(words), step):
        tile = slice(first, first + step)
        own_zeros, own_sub_scales = (None if t is None else t[tile] for t in (zeros, sub_scales))
        weights = dequantize(
            words[tile], scales[tile], own_zeros, own_sub_scales, bits, group, encoding
        )
        product = inputs @ weights.T
        out[:, tile] = product if row_scales is None else product * row_scales[tile].T
    return out


@torch.library.custom_op("anycard::look_up", mutates_args=())
def look_up(
    ids: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group: int,
    encoding: str,
    row_scales: Tensor | None,
    sub_scales: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The rows `ids` of an embedding. Its tensors may be in the CPU kernel's panels."""

    def rows(tensor: Tensor, chosen: Tensor) -> Tensor:
        if tensor.dim() == 2:
            return tensor[chosen]
        return tensor[chosen // tensor.shape[2], :, chosen % tensor.shape[2]].contiguous()

    out = _empty_rows(
        ids, words, scales, zeros, bits, group, encoding, row_scales, sub_scales, dtype
    )
    step = max(1, LOOK_UP_WEIGHTS // out.shape[1])
    for first in range(0, len(ids), step):
        chosen = ids[first : first + step]
        own_zeros, own_sub_scales = (
            None if t is None else rows(t, chosen) for t in (zeros, sub_scales)
        )
        found = dequantize(
            rows(words, chosen),
            rows(scales, chosen),
            own_zeros,
            own_sub_scales,
            bits,
            group,
            encoding,
        )
        out[first : first + step] = found if row_scales is None else found * row_scales[chosen]
    return out


def _empty_rows(ids: Tensor, words: Tensor, *others: Any) -> Tensor:
    bits, dtype = others[2], others[-1]
    return words.new_empty(ids.shape[0], words.shape[1] * 32 // bits, dtype=dtype)


look_up.register_fake(_empty_rows)


def dequantize(
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    sub_scales: Tensor | None,
    bits: int,
    group: int,
    encoding: str,
) -> Tensor:
    """Some rows of a planned matrix in float32, without their row scales."""
    if encoding in BLOCK_ENCODINGS:
        return blocks.dequantize(words, scales, sub_scales, BLOCK_ENCODINGS[encoding], group)
    codes = words.view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
    columns = codes.shape[1]
    spare = scales.shape[1] * group - columns  # The last group may be short.
    codes = torch.nn.functional.pad(codes, (0, spare)).view(len(codes), -1, group)
    if encoding == "int":
        weights = codes.float()
        weights -= 1 << (bits - 1) if zeros is None else zeros[..., None].float()
    else:
        weights = _from_e2m1(codes) if bits == 4 else _from_e4m3(codes)
    weights *= _scale_values(scales[..., None], encoding)
    return weights.flatten(1)[:, :columns]


# These place a code's bits in a float16 and then correct the exponent's bias. That keeps
# subnormals exact, and needs neither an FP8 type on the device nor a table copied to it.
def _from_e2m1(codes: Tensor) -> Tensor:
    halves = (codes << 4).view(torch.int8).short() << 5 & ~0x7000
    return halves.view(torch.float16).float().mul_(2**14)


def _from_e4m3(codes: Tensor) -> Tensor:
    halves = codes.view(torch.int8).short() << 7 & ~0x4000
    return halves.view(torch.float16).float().mul_(2**8)


def _scale_values(scales: Tensor, encoding: str) -> Tensor:
    if encoding == "nvfp4":
        return _from_e4m3(scales)
    if encoding in ("mxfp8", "mxfp4"):  # An E8M0 scale is a float32's exponent.
        return (scales.int() << 23).view(torch.float32)
    return scales.float()


def empty_output(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bits: int,
    group: int,
    encoding: str = "int",
    row_scales: Tensor | None = None,
    sub_scales: Tensor | None = None,
) -> Tensor:
    """What torch.compile traces in place of either linear kernel."""
    return x.new_empty(x.shape[0], words.shape[0])


linear.register_fake(empty_output)
