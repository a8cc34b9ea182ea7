"""Random matrices in ggml's types, for trials."""

import torch
from torch import Tensor

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.formats import registry
from anycard.checkpoint.formats.ggml import CODES, Ggml
from anycard.checkpoint.gguf.types import GgmlType
from anycard.checkpoint.weight_layout import WeightLayout
from anycard_engine.formats import ggml
from anycard_engine.formats.ggml_blocks import SCALE_AT
from anycard_engine.formats.stored_matrix import StoredMatrix


def matrix(stored: WeightLayout) -> tuple[StoredMatrix, Tensor]:
    """A random matrix in `stored`'s layout, and the same matrix dequantized."""
    format = registry.LOWERED[stored.packing]
    assert isinstance(format, Ggml)
    data = random_bytes(format.kind, stored.rows, stored.columns)
    return StoredMatrix("a trial", stored, {format.codes: data}), ggml.dequantize(data, format.kind)


def random_bytes(kind: GgmlType, rows: int, columns: int) -> Tensor:
    """Any bytes are a valid block, but for its scales. Those keep outputs about as large as inputs."""
    count = rows * columns // kind.block
    data = torch.randint(256, (count, kind.block_bytes), dtype=torch.uint8)
    set_scales(data, kind, torch.ones(count))
    size = 1 / float(ggml.dequantize(data[:64], kind).square().mean() * columns) ** 0.5
    set_scales(data, kind, size * 2 ** (2 * torch.rand(count) - 1))
    return data.view(rows, -1)


def set_scales(data: Tensor, kind: GgmlType, scales: Tensor) -> None:
    if kind.name == "MXFP4":
        data[:, 0] = scales.log2().round() + 127
        return
    blocks = BLOCK_ENCODINGS.get(CODES[kind.name][0])
    halves = scales[:, None]
    if blocks and blocks.has_mins:  # The min centres the weights, as a quantizer's does.
        middle = ((1 << blocks.bits) - 1) / 2
        halves = torch.stack([scales, scales * (middle if blocks.sub_block else -middle)], 1)
    stored = halves.half().view(torch.uint8)
    if kind.name == "IQ1_M":
        nibbles = torch.stack([stored << 4, stored & 0xF0], 2).flatten(1)
        data[:, 49::2] = data[:, 49::2] & 15 | nibbles
    else:
        data.narrow(1, SCALE_AT.get(kind.name, 0), stored.shape[1]).copy_(stored)
