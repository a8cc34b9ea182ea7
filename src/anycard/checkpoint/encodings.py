"""What a matrix's codes and scales mean, whichever producer wrote them.

| Encoding | Weight | Scale |
|---|---|---|
| `int` | `scale * (code - zero)` | In the activations' type, for groups of any size |
| `fp8` | `scale * e4m3(code)` | float32, for groups of any size |
| `mxfp8` | `2 ** (scale - 127) * e4m3(code)` | A byte for each 32 inputs |
| `nvfp4` | `row_scale * e4m3(scale) * e2m1(code)` | A byte for each 16, and a float32 for the row |
| `mxfp4` | `2 ** (scale - 127) * e2m1(code)` | A byte for each 32 |

In the four float encodings, a code of 0 is a weight of 0. The rest are GGUF's: see `Blocks`.
"""

from typing import Literal, NamedTuple

# fmt: off
EncodingName = Literal[
    "int", "fp8", "mxfp8", "nvfp4", "mxfp4",
    "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k",
    "iq4_nl", "iq4_xs", "iq1", "iq2", "iq3_xxs", "iq3_s",
]
# fmt: on
BLOCK = 32  # In a block encoding, groups and ranks' shares are whole blocks of this many inputs.


class Blocks(NamedTuple):
    """A block encoding: `row_scale * (scale * sub_scale * value(code) - min * sub_min)`.

    A group has a float16 scale, and perhaps a min. K-quants also have a small integer of each
    kind for every sub-block. A factor that an encoding lacks is 1, and a min that it lacks is 0.
    `anycard_engine.kernels.blocks` describes the tensors.
    """

    bits: int
    zero: int = 0  # A code's value is `code - zero`, unless there is a table.
    table: tuple[int, ...] = ()
    has_mins: bool = False
    sub_block: int = 0  # The inputs that share a sub-scale: 16, 32, or 0 if there are none.
    row_scale: float = 1  # Folded into a float16 scale, this could underflow.

    @property
    def sub_scale_bytes(self) -> int:
        """For each block of 32."""
        if not self.sub_block:
            return 0
        return 2 if self.sub_block == 16 or self.has_mins else 1


class Encoding(NamedTuple):
    title: str  # Its name in a sentence.
    scale_bits: int
    group: int = 0  # The only group size that it has, or 0 if it may have any.
    # NVFP4 has a global scale. We keep one for each row, since fused matrices each have their own.
    row_scale_bits: int = 0
    blocks: Blocks | None = None


def _of_blocks(title: str, blocks: Blocks) -> Encoding:
    scale_bits, row_scale_bits = 32 if blocks.has_mins else 16, 0 if blocks.row_scale == 1 else 32
    return Encoding(title, scale_bits, row_scale_bits=row_scale_bits, blocks=blocks)


def _codebook(title: str, row_scale: float, *magnitudes: int) -> Encoding:
    """IQ1 to IQ3 pick vectors from a codebook. Each element of those is one of a few values, so
    they are widened to a code for each weight."""
    values = sorted([*magnitudes, *(-magnitude for magnitude in magnitudes)])
    table = (*values, *[values[-1]] * (16 - len(values)))
    return _of_blocks(title, Blocks(4, table=table, sub_block=16, row_scale=row_scale))


IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
ENCODINGS: dict[EncodingName, Encoding] = {
    "int": Encoding("integer", scale_bits=16),
    "fp8": Encoding("FP8", scale_bits=32),
    "mxfp8": Encoding("MXFP8", scale_bits=8, group=32),
    "nvfp4": Encoding("NVFP4", scale_bits=8, group=16, row_scale_bits=32),
    "mxfp4": Encoding("MXFP4", scale_bits=8, group=32),
    "q4_1": _of_blocks("Q4_1", Blocks(4, has_mins=True)),
    "q5_0": _of_blocks("Q5_0", Blocks(5, zero=16)),
    "q5_1": _of_blocks("Q5_1", Blocks(5, has_mins=True)),
    "q2_k": _of_blocks("Q2_K", Blocks(2, has_mins=True, sub_block=16)),
    "q3_k": _of_blocks("Q3_K", Blocks(3, zero=4, sub_block=16)),
    "q4_k": _of_blocks("Q4_K", Blocks(4, has_mins=True, sub_block=32)),
    "q5_k": _of_blocks("Q5_K", Blocks(5, has_mins=True, sub_block=32)),
    "q6_k": _of_blocks("Q6_K", Blocks(6, zero=32, sub_block=16)),
    "iq4_nl": _of_blocks("IQ4_NL", Blocks(4, table=IQ4_TABLE)),
    "iq4_xs": _of_blocks("IQ4_XS", Blocks(4, table=IQ4_TABLE, sub_block=32)),
    "iq1": _codebook("IQ1", 1 / 8, 1, 7, 9),
    "iq2": _codebook("IQ2", 1 / 8, 8, 25, 43),
    "iq3_xxs": _codebook("IQ3_XXS", 1 / 4, 4, 12, 20, 28, 36, 44, 52, 62),
    "iq3_s": _codebook("IQ3_S", 1, 1, 3, 5, 7, 9, 11, 13, 15),
}
BLOCK_ENCODINGS: dict[str, Blocks] = {
    name: one.blocks for name, one in ENCODINGS.items() if one.blocks
}
# The values of an FP4 code's low three bits. The fourth is its sign.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
