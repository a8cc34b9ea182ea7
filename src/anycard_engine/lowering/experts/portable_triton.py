"""Experts on our Triton kernels, held as one stack of matrices for each role and layout."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
)

from anycard.plan.experts import Matrix, Role
from anycard.plan.gemm import Gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import experts as fused
from anycard_engine.kernels import portable
from anycard_engine.kernels.triton_launch import Weights
from anycard_engine.lowering import rewrite
from anycard_engine.lowering.experts.general import OAI_ALPHA, OAI_LIMIT, GeneralExperts
from anycard_engine.lowering.linear_kernels.base import register
from anycard_engine.lowering.rewrite import Buffers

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


class _Stack(nn.Module):
    """The matrices of one role and layout, from whichever experts have it."""

    words: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    sub_scales: Tensor | None
    gather: Tensor | None
    slots: Tensor  # Each expert's place in this stack, or -1. The last is for empty blocks.

    def __init__(
        self, matrix: Matrix, gemm: Gemm, members: Sequence[int], experts: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.role, stored = matrix
        self.gemm, self.members = gemm, members
        register(self, Buffers.allocate(gemm, dtype, len(members)))
        gathers = stored.act_order and self.role != "down"
        gather = torch.zeros(len(members), gemm.columns, dtype=torch.int32) if gathers else None
        self.register_buffer("gather", gather, persistent=False)
        self._padding = gemm.padding if any(gemm.padding) and not gathers else None
        slots = [members.index(e) if e in members else -1 for e in range(experts + 1)]
        self.register_buffer("slots", torch.tensor(slots, dtype=torch.int32), persistent=False)

    def as_stack(self) -> fused.Stack:
        """Made for each call, since offloading replaces the parameters."""
        gemm = self.gemm
        weights = Weights(
            *(self.words, self.scales, self.zeros, gemm.bits, gemm.group, gemm.encoding),
            row_scales=self.row_scales,
            sub_scales=self.sub_scales,
        )
        return fused.Stack(weights, self.slots, self.gather, gemm.padding)

    def forward(self, out: Tensor, x: Tensor, routing: portable.Routing) -> None:
        gemm = self.gemm
        if self._padding:
            x = nn.functional.pad(x, self._padding)
        torch.ops.anycard.portable_experts(
            out,
            x,
            self.words,
            self.scales,
            self.zeros,
            self.gather,
            routing.pairs,
            self.slots[routing.block_experts],
            gemm.bits,
            gemm.group,
            routing.block,
            gemm.encoding,
            self.row_scales,
            self.sub_scales,
        )


class PortableExperts(GeneralExperts):
    def allocate(self, layer: Any, dtype: torch.dtype) -> None:
        members: dict[Matrix, list[int]] = defaultdict(list)
        for expert, matrices in sorted(self.local.items()):
            for role, (_, stored) in matrices.items():
                members[role, stored].append(expert)
        self._stack_of = {matrix: index for index, matrix in enumerate(members)}
        layer.stacks = nn.ModuleList(
            _Stack(matrix, self.plan.gemms[matrix], experts, len(self.local), dtype)
            for matrix, experts in members.items()
        )

    def write(
        self, layer: Any, expert: int, role: Role, source: StoredMatrix, rows: Tensor
    ) -> None:
        stack = layer.stacks[self._stack_of[role, source.stored]]
        slot = stack.members.index(expert)
        whole = Buffers(stack.words, stack.scales, stack.zeros, stack.row_scales, stack.sub_scales)
        rewrite.write(whole.at(slot), source, stack.gemm, rows)
        if stack.gather is not None:
            stack.gather[slot].copy_(rewrite.input_columns(source, stack.gemm))

    def process_weights_after_loading(self, layer: Any) -> None:
        self.close_inlets(layer)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        activation = fused_activation(layer.activation, self._activation)
        if activation is None or layer.apply_router_weight_on_input:
            return super().apply(layer, x, topk_weights, topk_ids)
        stacks: dict[Role, list[fused.Stack]] = {"gate": [], "up": [], "down": []}
        for stack in layer.stacks:
            stacks[stack.role].append(stack.as_stack())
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
                stack(projected.narrow(1, start, inner), x, routing)
        hidden = self.activate(layer, projected, ids)
        out = x.new_zeros(ids.numel(), x.shape[1])
        for stack in layer.stacks:
            if stack.role == "down":
                stack(out, hidden, routing)
        return out
