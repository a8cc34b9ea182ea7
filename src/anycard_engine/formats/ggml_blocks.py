"""Takes ggml's blocks apart into codes, scales and sub-scales, as `encodings.Blocks` means them.

Every function here is given uint8 [blocks, bytes in a block].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.formats.ggml import CODES
from anycard.checkpoint.gguf.types import GgmlType
from anycard_engine.kernels.blocks import constant

# A byte for each code, and the int8 sub-scales as `kernels.blocks` lays them out.
Parts = tuple[Tensor, Tensor | None]
# Where the float16 scale starts, if not at the first byte. Any min follows it.
SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}


def scales(data: Tensor, kind: GgmlType) -> Tensor:
    """[blocks, 1], or [blocks, 2] with the mins. MXFP4's are bytes, and the others float16."""
    if kind.name == "MXFP4":
        return data[:, :1].contiguous()
    if kind.name == "IQ1_M":  # Its scale is spread over the top nibbles of four 16-bit words.
        nibbles = data[:, 49::2] >> 4
        return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.float16)
    blocks = BLOCK_ENCODINGS.get(CODES[kind.name][0])
    start, size = SCALE_AT.get(kind.name, 0), 4 if blocks and blocks.has_mins else 2
    found = _copied(data[:, start : start + size]).view(torch.float16)
    if kind.name in ("Q4_1", "Q5_1"):  # These two add their min, where K-quants subtract it.
        found[:, 1].neg_()
    return found


def parts(data: Tensor, kind: GgmlType) -> Parts:
    if kind.name in CODEBOOK_SUB_SCALES:
        return _codebook(data, kind)
    codes, sub_scales = PARTS[kind.name](data)
    return codes, None if sub_scales is None else sub_scales.view(torch.int8)


def _copied(data: Tensor) -> Tensor:
    """A copy starts on a word, which a slice of one block may not."""
    return data.clone(memory_format=torch.contiguous_format)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """ggml's usual order: each `run` bytes give all their lowest fields, then the next, and so on."""
    mask, runs = (1 << bits) - 1, _copied(data).view(len(data), -1, run)
    if run % 4 == 0:  # As words, there are a quarter as many elements to work on.
        runs, mask = runs.view(torch.int32), mask * 0x01010101
    fields = torch.stack([runs >> shift for shift in range(0, 8, bits)], 2) & mask
    return fields.view(torch.uint8).flatten(1)


def _joined(low: Tensor, high: Tensor, low_bits: int) -> Tensor:
    return torch.add(low, high, alpha=1 << low_bits)


def _five_bits(data: Tensor) -> Parts:
    return _joined(_fields(data[:, 4:], 4, 16), _fields(data[:, :4], 1, 1), 4), None


def _six_bit_pairs(data: Tensor) -> Tensor:
    """The eight sub-scales and sub-mins that Q4_K and Q5_K keep in twelve bytes."""
    first, second, rest = data[:, 0:4], data[:, 4:8], data[:, 8:12]
    sub_scales = torch.cat([first & 63, _joined(rest & 15, first >> 6, 4)], 1)
    sub_mins = torch.cat([second & 63, _joined(rest >> 4, second >> 6, 4)], 1)
    return torch.stack([sub_scales, sub_mins], 2).flatten(1)


def _q3_k(data: Tensor) -> Parts:
    codes = _joined(_fields(data[:, 32:96], 2, 32), _fields(data[:, :32], 1, 32), 2)
    return codes, _joined(_fields(data[:, 96:104], 4, 8), _fields(data[:, 104:108], 2, 4), 4) - 32


def _q5_k(data: Tensor) -> Parts:
    codes = _joined(_fields(data[:, 48:], 4, 32), _fields(data[:, 16:48], 1, 32), 4)
    return codes, _six_bit_pairs(data[:, 4:16])


def _q6_k(data: Tensor) -> Parts:
    codes = _joined(_fields(data[:, :128], 4, 64), _fields(data[:, 128:192], 2, 32), 4)
    return codes, data[:, 192:208]


def _iq4_xs(data: Tensor) -> Parts:
    sub_scales = _joined(_fields(data[:, 4:8], 4, 1), _fields(data[:, 2:4], 2, 1), 4) - 32
    return _fields(data[:, 8:], 4, 16), sub_scales


PARTS: dict[str, Callable[[Tensor], Parts]] = {
    "Q4_0": lambda data: (_fields(data[:, 2:], 4, 16), None),
    "Q4_1": lambda data: (_fields(data[:, 4:], 4, 16), None),
    "Q5_0": lambda data: _five_bits(data[:, 2:]),
    "Q5_1": lambda data: _five_bits(data[:, 4:]),
    "Q8_0": lambda data: (data[:, 2:] ^ 0x80, None),
    "Q2_K": lambda data: (_fields(data[:, 16:80], 2, 32), data[:, :16]),
    "Q3_K": _q3_k,
    "Q4_K": lambda data: (_fields(data[:, 16:], 4, 32), _six_bit_pairs(data[:, 4:16])),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda data: (_fields(data[:, 2:], 4, 16), None),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda data: (_fields(data[:, 1:], 4, 16), None),
}


def _iq1_m_sub_scales(data: Tensor) -> Tensor:
    words = _copied(data[:, 48:]).view(torch.int16)
    return torch.stack([words >> shift & 7 for shift in (0, 3, 6, 9)], 2).flatten(1)


# Each gives a number `n` for every 16 or 32 weights, whose sub-scale is `2 * n + 1`.
CODEBOOK_SUB_SCALES: dict[str, Callable[[Tensor], Tensor]] = {
    "IQ1_S": lambda data: data[:, 35::2] >> 4 & 7,
    "IQ1_M": _iq1_m_sub_scales,
    "IQ2_XXS": lambda data: data[:, 9::8] >> 4,
    "IQ2_XS": lambda data: _fields(data[:, 66:], 4, 1),
    "IQ2_S": lambda data: _fields(data[:, 74:], 4, 1),
    "IQ3_XXS": lambda data: data[:, 69::4] >> 4,
    "IQ3_S": lambda data: _fields(data[:, 106:], 4, 1),
}


def _codebook(data: Tensor, kind: GgmlType) -> Parts:
    """transformers has the codebooks. Its weights, divided by their scales, are our table's values."""
    from transformers.integrations.gguf.dequant import dequantize

    blocks = BLOCK_ENCODINGS[CODES[kind.name][0]]
    numbers = CODEBOOK_SUB_SCALES[kind.name](data).to(torch.int8)
    sub_scales = (2 * numbers + 1).repeat_interleave(16 // numbers.shape[1], 1)
    factors = scales(data, kind).float() * sub_scales * blocks.row_scale
    weights = dequantize(_copied(data).flatten(), kind.number).view(*factors.shape, -1)
    # Under a scale of 0 every weight is 0, and any code will do.
    inverses = torch.where(factors == 0, 0, factors.reciprocal())
    values = (weights * inverses[..., None]).round_().to(torch.int32).flatten()
    codes_by_value = constant(_codes_by_value(blocks.table), torch.uint8, data.device)
    return codes_by_value.index_select(0, values.add_(128)).view(len(data), -1), sub_scales


def _codes_by_value(table: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(table.index(value) if value in table else 0 for value in range(-128, 128))
