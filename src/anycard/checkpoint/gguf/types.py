"""The types in which GGUF stores a tensor, by their numbers in ggml."""

from typing import NamedTuple


class GgmlType(NamedTuple):
    name: str
    number: int
    block: int  # The weights that are stored together.
    block_bytes: int

    @property
    def is_quantized(self) -> bool:
        return self.block > 1

    @property
    def suffix(self) -> str:
        """What replaces `weight` in the name of a matrix that stays packed."""
        return f"ggml_{self.name.lower()}"

    def row_bytes(self, columns: int) -> int:
        return columns // self.block * self.block_bytes


TYPES = {
    kind.name: kind
    for kind in (
        GgmlType("F32", 0, 1, 4),
        GgmlType("F16", 1, 1, 2),
        GgmlType("BF16", 30, 1, 2),
        GgmlType("Q4_0", 2, 32, 18),
        GgmlType("Q4_1", 3, 32, 20),
        GgmlType("Q5_0", 6, 32, 22),
        GgmlType("Q5_1", 7, 32, 24),
        GgmlType("Q8_0", 8, 32, 34),
        GgmlType("Q2_K", 10, 256, 84),
        GgmlType("Q3_K", 11, 256, 110),
        GgmlType("Q4_K", 12, 256, 144),
        GgmlType("Q5_K", 13, 256, 176),
        GgmlType("Q6_K", 14, 256, 210),
        GgmlType("IQ4_NL", 20, 32, 18),
        GgmlType("IQ4_XS", 23, 256, 136),
        GgmlType("MXFP4", 39, 32, 17),
        GgmlType("IQ1_S", 19, 256, 50),
        GgmlType("IQ1_M", 29, 256, 56),
        GgmlType("IQ2_XXS", 16, 256, 66),
        GgmlType("IQ2_XS", 17, 256, 74),
        GgmlType("IQ2_S", 22, 256, 82),
        GgmlType("IQ3_XXS", 18, 256, 98),
        GgmlType("IQ3_S", 21, 256, 110),
    )
}
BY_NUMBER = {kind.number: kind for kind in TYPES.values()}
# ggml has these too. We know them only to name them in a refusal.
UNSUPPORTED = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}
UNSUPPORTED |= {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0"}
UNSUPPORTED |= {40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}
