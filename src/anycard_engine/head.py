"""A 16-bit head on our CPU kernel. It is a quarter of the bytes that a small model's step reads."""

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from anycard_engine.kernels import packed


def use_our_kernel(model: nn.Module) -> None:
    """It reads the weights where they lie, so a tied head needs no copy of its own."""
    for layer in model.modules():
        # Some models use the embedding itself as their head.
        is_plain = isinstance(layer, VocabParallelEmbedding) and isinstance(
            layer.quant_method, UnquantizedEmbeddingMethod
        )
        if is_plain and (matrix := packed.Matrix.plain(layer.get_parameter("weight").data)):
            vars(layer)["cpu_linear"] = _Head([matrix]).run


class _Head(packed.Linear):
    def run(self, x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
        return self(x) if bias is None else self(x).add_(bias)
