"""A quantized embedding, which stays packed, and the head that may be tied to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard.plan import layer_plans
from anycard.plan.card_kernels import CardKernels
from anycard.plan.model_plan import Device, LayerPlan
from anycard_engine.kernels import tiles
from anycard_engine.lowering import weight_loaders
from anycard_engine.lowering.linear import WRONG_CONFIG, LoweredLinearMethod


class LoweredEmbeddingMethod(LoweredLinearMethod):
    """It is loaded as a head is, on a kernel of ours, whose layout we can read rows from."""

    def __init__(self, matrix: tuple[str, WeightLayout], dtypes: Mapping[str, torch.dtype]) -> None:
        super().__init__([matrix], dtypes)
        self.is_head = False

    def kernels(self, dtype: torch.dtype) -> CardKernels:
        return super().kernels(dtype).only_ours()

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        matrix = layer.products[0]
        gemm = matrix.gemm
        rows: Tensor = tiles.look_up(
            *(ids.flatten(), matrix.words, matrix.scales, matrix.zeros, gemm.bits, gemm.group),
            *(gemm.encoding, matrix.row_scales, matrix.sub_scales, layer.params_dtype),
        )
        return rows.view(*ids.shape, gemm.columns)

    def layer_plans(self, name: str, device: Device) -> list[LayerPlan]:
        planned = super().layer_plans(name, device)
        return planned if self.is_head else [replace(planned[0], kernel=layer_plans.LOOKUP)]


class TiedHeadMethod(QuantizeMethodBase):  # type: ignore[misc]
    """A head with no weights of its own. It multiplies by the packed embedding."""

    _embedding: Any = None

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        pass

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self._embedding = embed_tokens
        embed_tokens.quant_method.is_head = True
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        if self._embedding is None:
            raise AnycardError("the checkpoint has no lm_head, and it is not tied", WRONG_CONFIG)
        weight_loaders.show_type_to_lora(layer, self._embedding.products[0].words.device)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        out: Tensor = self._embedding.quant_method.apply(self._embedding, x, bias)
        return out
