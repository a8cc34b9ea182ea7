"""The models that the comparison runs on: a Llama, a MoE and a hybrid."""

from dataclasses import dataclass

GROUP = 128
VOCABULARY = 49152
LONGEST = 8192
ROPE_BASE = 100000.0
NORM_EPSILON = 1e-5
LINEAR_HEAD_SIZE = 128
CONVOLUTION = 4
FULL_ATTENTION_INTERVAL = 4


@dataclass(frozen=True)
class Shape:
    """With experts it is Qwen3's MoE, and with linear attention it is Qwen3.5."""

    layers: int
    hidden: int
    mlp: int  # With experts, the width of each.
    heads: int
    kv_heads: int
    head_size: int
    experts: int = 0
    chosen: int = 0
    linear_heads: int = 0

    @property
    def linear_width(self) -> int:
        return self.linear_heads * LINEAR_HEAD_SIZE

    @property
    def rotary_size(self) -> int:
        return self.head_size // 4 if self.linear_heads else self.head_size

    @property
    def mrope_sections(self) -> list[int]:
        third = (self.rotary_size // 2 + 1) // 3
        return [third, third, self.rotary_size // 2 - 2 * third]

    @property
    def unread_weights(self) -> int:
        """Those of the experts that one token does not choose."""
        return self.layers * (self.experts - self.chosen) * 3 * self.hidden * self.mlp

    def is_linear(self, layer: int) -> bool:
        return bool(self.linear_heads and (layer + 1) % FULL_ATTENTION_INTERVAL)

    def attention(self, layer: int) -> list[tuple[int, dict[str, int]]]:
        """Each input of a layer's attention: its width, and the rows of the matrices that read it."""
        if self.is_linear(layer):
            width = self.linear_width
            readers = {"linear_attn.in_proj_qkv": 3 * width, "linear_attn.in_proj_z": width}
            return [(self.hidden, readers), (width, {"linear_attn.out_proj": self.hidden})]
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        # Qwen3.5 computes a gate for the output beside each query.
        rows = {"q": 2 * queries if self.linear_heads else queries, "k": keys, "v": keys}
        return [
            (self.hidden, {f"self_attn.{name}_proj": count for name, count in rows.items()}),
            (queries, {"self_attn.o_proj": self.hidden}),
        ]

    def feed_forward(self, stem: str = "mlp") -> list[tuple[int, dict[str, int]]]:
        """The same for its MLP, or for one expert."""
        return [
            (self.hidden, {f"{stem}.gate_proj": self.mlp, f"{stem}.up_proj": self.mlp}),
            (self.mlp, {f"{stem}.down_proj": self.hidden}),
        ]


SIZES = ("1b", "tiny")
FAMILIES = ("", "-moe", "-hybrid")  # These end the names of both shapes and contenders.
SHAPES = {
    "1b": Shape(layers=16, hidden=2048, mlp=8192, heads=32, kv_heads=8, head_size=64),
    "1b-moe": Shape(6, 2048, 768, heads=32, kv_heads=4, head_size=128, experts=64, chosen=8),
    "1b-hybrid": Shape(16, 2048, 6144, heads=8, kv_heads=2, head_size=256, linear_heads=16),
    "tiny": Shape(layers=2, hidden=256, mlp=512, heads=4, kv_heads=2, head_size=64),
    "tiny-moe": Shape(2, 256, 128, heads=4, kv_heads=2, head_size=64, experts=8, chosen=2),
    "tiny-hybrid": Shape(4, 256, 512, heads=2, kv_heads=1, head_size=256, linear_heads=2),
}
