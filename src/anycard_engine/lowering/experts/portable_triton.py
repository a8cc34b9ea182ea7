"""Experts on our Triton kernel, with one launch for each role and layout."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anycard.plan.experts import Matrix, Role
from anycard.plan.gemm import Gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import portable
from anycard_engine.lowering import rewrite
from anycard_engine.lowering.experts.general import GeneralExperts
from anycard_engine.lowering.linear_kernels.base import register
from anycard_engine.lowering.rewrite import Buffers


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
        for expert, matrices in self.local.items():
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

    def run_pairs(self, layer: Any, x: Tensor, ids: Tensor) -> Tensor:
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
