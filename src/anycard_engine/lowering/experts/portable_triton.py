"""Experts on our Triton kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
)

from anycard.plan.experts import Role
from anycard_engine.kernels import experts as fused
from anycard_engine.kernels import portable
from anycard_engine.kernels.triton_launch import Weights
from anycard_engine.lowering.experts.general import OAI_ALPHA, OAI_LIMIT
from anycard_engine.lowering.experts.stacks import ExpertsInStacks, Stack

PLAIN_ACTIVATIONS: dict[MoEActivation, fused.Function] = {
    MoEActivation.GELU: "gelu",
    MoEActivation.GELU_TANH: "gelu_tanh",
    MoEActivation.SILU_NO_MUL: "silu",
    MoEActivation.GELU_NO_MUL: "gelu",
    MoEActivation.GELU_TANH_NO_MUL: "gelu_tanh",
    MoEActivation.RELU2_NO_MUL: "relu2",
}


def fused_activation(
    kind: MoEActivation, config: ApplyMoEActivationConfig
) -> fused.Activation | None:
    """The same activation in our kernels' terms, or None if they do not have it."""
    if kind == MoEActivation.SILU:
        return fused.Activation("silu", config.clamp_limit)
    if kind == MoEActivation.SWIGLUOAI:
        return fused.Activation("silu", OAI_LIMIT, OAI_ALPHA, beta=1.0)
    return fused.Activation(PLAIN_ACTIVATIONS[kind]) if kind in PLAIN_ACTIVATIONS else None


def _for_kernels(stack: Stack) -> fused.Stack:
    """Made for each call, since offloading replaces the parameters."""
    gemm = stack.gemm
    weights = Weights(
        *(stack.words, stack.scales, stack.zeros, gemm.bits, gemm.group, gemm.encoding),
        row_scales=stack.row_scales,
        sub_scales=stack.sub_scales,
    )
    return fused.Stack(weights, stack.slots, stack.gather, gemm.padding)


def _multiply(stack: Stack, out: Tensor, x: Tensor, routing: portable.Routing) -> None:
    gemm = stack.gemm
    if any(gemm.padding) and stack.gather is None:
        x = nn.functional.pad(x, gemm.padding)
    torch.ops.anycard.portable_experts(
        out,
        x,
        stack.words,
        stack.scales,
        stack.zeros,
        stack.gather,
        routing.pairs,
        stack.slots[routing.block_experts],
        gemm.bits,
        gemm.group,
        routing.block,
        gemm.encoding,
        stack.row_scales,
        stack.sub_scales,
    )


class PortableExperts(ExpertsInStacks):
    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        activation = fused_activation(layer.activation, self._activation)
        if activation is None or layer.apply_router_weight_on_input:
            return super().apply(layer, x, topk_weights, topk_ids)
        stacks: dict[Role, list[fused.Stack]] = {"gate": [], "up": [], "down": []}
        for stack in layer.stacks:
            stacks[stack.role].append(_for_kernels(stack))
        whole = fused.Layer(
            *(stacks["gate"], stacks["up"], stacks["down"]),
            activation=activation,
            expert_map=layer.expert_map,
            gate_up_biases=layer.gate_up_biases if self.moe.has_bias else None,
            down_biases=layer.down_biases if self.moe.has_bias else None,
        )
        return fused.forward(whole, x, topk_weights, topk_ids)

    def run_pairs(self, layer: Any, x: Tensor, ids: Tensor) -> Tensor:
        """The general path, in which torch does the work between the products."""
        routing = portable.route(ids, len(self.local))
        inner = self.plan.down.shard.columns
        projected = x.new_zeros(ids.numel(), inner * (len(self._roles) - 1))
        for stack in layer.stacks:
            if stack.role != "down":
                start = inner if stack.role == "up" else 0
                _multiply(stack, projected.narrow(1, start, inner), x, routing)
        hidden = self.activate(layer, projected, ids)
        out = x.new_zeros(ids.numel(), x.shape[1])
        for stack in layer.stacks:
            if stack.role == "down":
                _multiply(stack, out, hidden, routing)
        return out
