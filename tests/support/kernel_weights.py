"""Random weights as our Triton kernels take them, each with the plain weights that it stands for."""

import math
from dataclasses import dataclass

import torch

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS
from anycard_engine.formats.packing import pack
from anycard_engine.kernels import blocks, portable

# Each encoding's bits and a group size.
FORMATS = {"fp8": (8, 32), "mxfp8": (8, 32), "nvfp4": (4, 16), "mxfp4": (4, 32)}


def random_weights(shape, bits, group, symmetric, dtype):
    """(words, scales, zeros) and the plain weights, for a matrix or a stack of them."""
    if bits == 16:
        plain = torch.randn(shape).to(dtype)
        return (plain, None, None), plain.float()
    groups = torch.arange(shape[-1]) // group
    per_group = (*shape[:-1], -(-shape[-1] // group))
    codes = torch.randint(1 << bits, shape)
    scales = (torch.randn(per_group) / (1 << bits)).to(dtype)
    zeros = None if symmetric else torch.randint(1 << bits, per_group).byte()
    steps = codes - (1 << (bits - 1) if symmetric else zeros[..., groups])
    return (pack(codes, bits), scales, zeros), steps * scales[..., groups].float()


def minifloats(exponent_bits, mantissa_bits):
    """The value of each code."""
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    sizes = [
        math.ldexp(mantissa / steps + (exponent > 0), max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64, device="cpu")


VALUES = {4: minifloats(2, 1), 8: minifloats(4, 3)}
CODES = {4: list(range(16)), 8: [code for code in range(256) if code & 127 != 127]}  # Less NaN.


class FloatMatrix:
    """A matrix or a stack of them, and its weights. All of it is on the host."""

    def __init__(self, encoding, group, codes, scales, row_scales=None):
        self.bits = FORMATS[encoding][0]
        self.encoding, self.group, self.row_scales = encoding, group, row_scales
        data = codes if self.bits == 8 else codes[..., ::2] + 16 * codes[..., 1::2]
        self.words = data.byte().contiguous().view(torch.int32)
        self.scales = scales.float() if encoding == "fp8" else scales.byte()
        if encoding == "fp8":
            factors = self.scales.double()
        elif encoding == "nvfp4":
            factors = VALUES[8][scales] * row_scales.double()
        else:
            factors = 2.0 ** (scales.double() - 127)
        groups = torch.arange(codes.shape[-1]) // group
        self.weights = VALUES[self.bits][codes] * factors[..., groups]

    @classmethod
    def random(cls, encoding, shape, group=None):
        bits, usual = FORMATS[encoding]
        group = group or usual
        codes = torch.tensor(CODES[bits])[torch.randint(len(CODES[bits]), shape)]
        groups = (*shape[:-1], -(-shape[-1] // group))
        if encoding == "fp8":
            return cls(encoding, group, codes, (torch.rand(groups) + 0.5) * 1e-4)
        if encoding == "nvfp4":
            row_scales = (torch.rand(*shape[:-1], 1) + 0.5) * 1e-5
            return cls(encoding, group, codes, torch.randint(96, 127, groups), row_scales)
        return cls(encoding, group, codes, torch.randint(115, 119, groups))

    def arguments(self, device):
        """The tensors that come first in a call, and the keywords."""
        row_scales = None if self.row_scales is None else self.row_scales.to(device)
        keywords = {"bits": self.bits, "group": self.group, "encoding": self.encoding}
        tensors = self.words.to(device), self.scales.to(device), None
        return tensors, keywords | {"row_scales": row_scales}

    def linear(self, x, device):
        tensors, keywords = self.arguments(device)
        return portable.linear(x.to(device), *tensors, **keywords).cpu()

    def read_back(self, path, dtype, device):
        """The kernel's weights, from inputs that each pick one column."""
        picks = torch.eye(self.weights.shape[1], dtype=dtype)
        batches = picks.split(1 if path == "vector" else len(picks))
        return torch.cat([self.linear(x, device) for x in batches]).T


@dataclass
class BlockMatrix:
    """A matrix or a stack of them, and its weights. All of it is on the host."""

    encoding: str
    group: int
    words: torch.Tensor
    scales: torch.Tensor
    sub_scales: torch.Tensor | None
    row_scales: torch.Tensor | None

    @classmethod
    def random(cls, encoding, shape, group=256):
        """Any bits are valid codes and sub-scales."""
        kind, (*rows, columns) = BLOCK_ENCODINGS[encoding], shape
        count = columns // BLOCK
        words = torch.randint(-(1 << 31), 1 << 31, (*rows, count * kind.bits), dtype=torch.int32)
        scales = torch.randn(*rows, -(-columns // group), 2 if kind.has_mins else 1) / 1024
        scales[..., 1:] *= 1 << kind.bits - 1
        subs = torch.randint(-128, 128, (*rows, count * kind.sub_scale_bytes), dtype=torch.int8)
        row_scales = None if kind.row_scale == 1 else (torch.rand(*rows, 1) + 1) * kind.row_scale
        subs = subs if kind.sub_block else None
        return cls(encoding, group, words, scales.half().flatten(-2), subs, row_scales)

    @property
    def weights(self):
        parts = self.words, self.scales, self.sub_scales
        rows = (None if part is None else part.flatten(0, -2) for part in parts)
        plain = blocks.dequantize(*rows, BLOCK_ENCODINGS[self.encoding], self.group)
        plain = plain.view(*self.words.shape[:-1], -1).double()
        return plain if self.row_scales is None else plain * self.row_scales

    def keywords(self, device):
        moved = {
            name: value.to(device) if torch.is_tensor(value) else value
            for name, value in vars(self).items()
        }
        return moved | {"zeros": None, "bits": BLOCK_ENCODINGS[self.encoding].bits}

    def linear(self, x, device):
        return portable.linear(x.to(device), **self.keywords(device)).cpu()
