"""What our kernels for experts share. Unlike vLLM's, they let each matrix keep its own layout."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation,
)
from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG

from anycard.errors import AnycardError
from anycard.plan.experts import Role
from anycard_engine.lowering.experts.loading import ExpertLoader

# The constants of gpt-oss's activation.
OAI_LIMIT, OAI_ALPHA = 7.0, 1.702


class GeneralExperts(ExpertLoader, FusedMoEMethodBase):  # type: ignore[misc]
    """A subclass implements `allocate`, `write` and `run_pairs`."""

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **_: Any) -> None:
        if get_current_vllm_config().lora_config is not None:
            raise AnycardError(
                f"LoRA cannot run on {layer.layer_name}, whose experts use {self.plan.kernel.name}",
                "Drop --enable-lora, or merge the adapter into the model before quantizing.",
            )
        self._roles = list(next(iter(self.local.values())))  # The last is "down".
        self._activation = ApplyMoEActivationConfig.from_configs(
            self.moe, FUSED_MOE_UNQUANTIZED_CONFIG
        )
        self.allocate(layer, params_dtype)
        if self.moe.has_bias:
            down = self.plan.down.shard
            for name, width in (("gate_up_biases", 2 * down.columns), ("down_biases", down.rows)):
                # The last row stays zero, for the id -1.
                zeros = torch.zeros(len(self.local) + 1, width, dtype=params_dtype)
                layer.register_parameter(name, nn.Parameter(zeros, requires_grad=False))
        self.open_inlets(layer)

    def allocate(self, layer: Any, dtype: torch.dtype) -> None:
        """Gives `layer` the parameters that `write` fills."""
        raise NotImplementedError

    def write_bias(self, layer: Any, expert: int, role: Role, values: Tensor) -> None:
        biases = layer.down_biases if role == "down" else layer.gate_up_biases
        biases.data[expert].narrow(0, len(values) if role == "up" else 0, len(values)).copy_(values)

    def run_pairs(self, layer: Any, x: Tensor, ids: Tensor) -> Tensor:
        """The output of each (token, chosen expert) pair, before down's bias.

        An id of -1 gives a row of zeros.
        """
        raise NotImplementedError

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def is_plain_swiglu(self, layer: Any) -> bool:
        """Whether the layer is what `packed.mixture` computes."""
        is_swiglu = layer.activation == MoEActivation.SILU and self._activation.clamp_limit is None
        return is_swiglu and not (self.moe.has_bias or layer.apply_router_weight_on_input)

    def activate(self, layer: Any, projected: Tensor, ids: Tensor | None = None) -> Tensor:
        """`projected` is gate's outputs and then up's. With biases, `ids` gives each row's expert."""
        if self.moe.has_bias:
            assert ids is not None
            projected = projected + layer.gate_up_biases[ids.flatten()]
        if layer.activation == MoEActivation.SWIGLUOAI:
            # vLLM's operator wants gate and up to alternate, and its CPU build has none.
            gate, up = projected.float().chunk(2, 1)
            gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
            return (gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1)).to(projected.dtype)
        return self.apply_activation(layer, projected)

    def apply_activation(self, layer: Any, projected: Tensor) -> Tensor:
        out = projected.new_empty(len(projected), self.plan.down.shard.columns)
        apply_moe_activation(layer.activation, out, projected, activation_config=self._activation)
        return out

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        ids = topk_ids.long()
        if layer.expert_map is not None:
            ids = torch.where(ids < 0, -1, layer.expert_map[ids])
        weights = topk_weights[..., None]
        if layer.apply_router_weight_on_input:
            inputs = (x[:, None] * weights.to(x.dtype)).flatten(0, 1)
            outputs = self.run_pairs(layer, inputs, ids.view(-1, 1))
            return outputs.view(*ids.shape, x.shape[1]).sum(1)
        outputs = self.run_pairs(layer, x, ids).view(*ids.shape, x.shape[1])
        if self.moe.has_bias:
            outputs += layer.down_biases[ids]
        # The router's weights are float32, so only a multiplication in place keeps x's type.
        return outputs.mul_(weights).sum(1)
