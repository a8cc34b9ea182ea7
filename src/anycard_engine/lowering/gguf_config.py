"""The quantization config of a GGUF file. vLLM has none of its own for ours to extend."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from anycard.checkpoint.formats import ggml
from anycard_engine import compat
from anycard_engine.lowering.embedding import LoweredEmbeddingMethod, TiedHeadMethod
from anycard_engine.lowering.quant_configs import LoweringConfig


class Unquantized(QuantizationConfig):  # type: ignore[misc]
    """What a layer gets if the file does not hold it packed."""

    @classmethod
    def get_name(cls) -> str:
        return ggml.NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Gguf(LoweringConfig, Unquantized):
    stock, method = Unquantized, ggml.NAME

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
