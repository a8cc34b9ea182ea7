"""The experts' activations in plain torch. On a GPU, vLLM's operators for them run on no CPU."""

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
)

STEP_LIMIT = 7.0  # vLLM's default for SWIGLUSTEP.


def apply(kind: MoEActivation, config: ApplyMoEActivationConfig, projected: Tensor) -> Tensor:
    """As `apply_moe_activation`, in float32. `projected` is gate's outputs and then any of up's."""
    if not kind.is_gated:
        return _function(kind.value.removesuffix("_no_mul"), projected.float())
    gate, up = projected.float().chunk(2, 1)
    limit = config.clamp_limit
    if kind == MoEActivation.SITU:
        beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta
        if linear_beta is not None:
            up = linear_beta * torch.tanh(up / linear_beta)
        activated: Tensor = beta * torch.tanh(gate / beta) * torch.sigmoid(gate)
        return activated * up
    if kind == MoEActivation.SWIGLUSTEP:
        limit = STEP_LIMIT if limit is None else limit
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if limit is not None and kind in (MoEActivation.SILU, MoEActivation.SWIGLUOAI_UNINTERLEAVE):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if kind == MoEActivation.SWIGLUOAI_UNINTERLEAVE:
        return gate * torch.sigmoid(config.alpha * gate) * (up + float(config.beta))
    return _function(kind.value, gate) * up


def _function(name: str, x: Tensor) -> Tensor:
    match name:
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "relu2":
            return x.relu().square()
    raise NotImplementedError(f"the CPU has no activation called {name}")
