"""The quantization config of a GGUF file. vLLM has none of its own for ours to extend."""

from typing import Any

from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from anycard.checkpoint.formats import ggml
from anycard_engine import compat
from anycard_engine.lowering.bare_config import BareConfig
from anycard_engine.lowering.embedding import LoweredEmbeddingMethod, TiedHeadMethod
from anycard_engine.lowering.quant_configs import LoweringConfig


class Unquantized(BareConfig):
    """What a layer gets if the file does not hold it packed."""

    method = ggml.NAME

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Gguf(LoweringConfig, Unquantized):
    stock = Unquantized

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if not isinstance(layer, VocabParallelEmbedding):
            return super().get_quant_method(layer, prefix)
        layers = self.checkpoint_layers
        is_head = isinstance(layer, ParallelLMHead)
        if is_head and not layers.lacks_head:
            return super().get_quant_method(layer, prefix)
        matrix = layers.embedding(layer, "" if is_head else prefix)
        if matrix is None or not matrix[1].quantized:
            return None
        if is_head:
            return TiedHeadMethod()
        layers.has_lowered_layers = True
        return LoweredEmbeddingMethod(matrix, layers.dtypes([matrix]))

    def get_vocabulary_method(self, layer: Any, prefix: str) -> Any:
        """Our patch calls this for an embedding or a head that a model builds with no config."""
        return None if compat.is_building_a_draft() else self.get_quant_method(layer, prefix)
