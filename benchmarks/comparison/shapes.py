"""The Llama shapes that the comparison runs on."""

from dataclasses import dataclass

GROUP = 128
VOCABULARY = 49152
LONGEST = 4096
ROPE_BASE = 100000.0
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def linears(self) -> list[tuple[int, dict[str, int]]]:
        """Each input of a layer: its width, and the rows of the matrices that read it."""
        keys = self.kv_heads * self.head_size
        return [
            (self.hidden, {"q": self.hidden, "k": keys, "v": keys}),
            (self.hidden, {"o": self.hidden}),
            (self.hidden, {"gate": self.mlp, "up": self.mlp}),
            (self.mlp, {"down": self.hidden}),
        ]


SHAPES = {
    "1b": Shape(layers=16, hidden=2048, mlp=8192, heads=32, kv_heads=8),
    "tiny": Shape(layers=2, hidden=256, mlp=512, heads=4, kv_heads=2),
}
