"""`--quantization sym_int4`: a 16-bit checkpoint, rounded to 4 bits as each tensor arrives."""

from typing import Any

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from anycard.checkpoint.formats.sym_int4 import SymInt4
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan.names import LEFT_ALONE
from anycard_engine.lowering.bare_config import BareConfig
from anycard_engine.lowering.checkpoint_layers import expert_roles, local_experts
from anycard_engine.lowering.experts.choice import method_for
from anycard_engine.lowering.linear import LoweredLinearMethod


class SymInt4Config(BareConfig):
    method = SymInt4.name

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            if LEFT_ALONE.search(prefix) or vars(layer).get("padding_size"):
                return UnquantizedLinearMethod()
            stored = WeightLayout.sym_int4(layer.output_size, layer.input_size)
            return LoweredLinearMethod([(prefix, stored)], {"weight": layer.params_dtype})
        if not isinstance(layer, RoutedExperts) or layer.moe_config.has_bias:
            return None
        hidden, inner = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size
        down, gate = WeightLayout.sym_int4(hidden, inner), WeightLayout.sym_int4(inner, hidden)
        local = {
            mine: {
                role: (f"{prefix}.{number}.{name}", down if role == "down" else gate)
                for role, name in expert_roles(layer).items()
            }
            for mine, number in local_experts(layer).items()
        }
        return method_for(layer, local, {"weight": layer.params_dtype})
