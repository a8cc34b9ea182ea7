"""Experts held as one stack of matrices for each role and layout."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anycard.plan.experts import Matrix, Role
from anycard.plan.gemm import Gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.lowering import rewrite
from anycard_engine.lowering.experts.general import GeneralExperts
from anycard_engine.lowering.linear_kernels.base import register
from anycard_engine.lowering.rewrite import Buffers


class Stack(nn.Module):
    """The matrices of one role and layout, from whichever experts have it."""

    words: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    sub_scales: Tensor | None
    gather: Tensor | None
    slots: Tensor  # `places`, on the stack's device.

    def __init__(
        self, matrix: Matrix, gemm: Gemm, members: Sequence[int], experts: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.role, stored = matrix
        self.gemm = gemm
        register(self, Buffers.allocate(gemm, dtype, len(members)))
        gathers = stored.act_order and self.role != "down"
        gather = torch.zeros(len(members), gemm.columns, dtype=torch.int32) if gathers else None
        self.register_buffer("gather", gather, persistent=False)
        # Each expert's place in this stack, or -1. The last is for empty blocks.
        self.places = [-1] * (experts + 1)
        for place, expert in enumerate(members):
            self.places[expert] = place
        self.register_buffer(
            "slots", torch.tensor(self.places, dtype=torch.int32), persistent=False
        )

    def matrix_of(self, expert: int) -> Buffers:
        whole = Buffers(self.words, self.scales, self.zeros, self.row_scales, self.sub_scales)
        return whole.at(self.places[expert])


class ExpertsInStacks(GeneralExperts):
    def allocate(self, layer: Any, dtype: torch.dtype) -> None:
        members: dict[Matrix, list[int]] = defaultdict(list)
        for expert, matrices in sorted(self.local.items()):
            for role, (_, stored) in matrices.items():
                members[role, stored].append(expert)
        self._stack_numbers = {matrix: index for index, matrix in enumerate(members)}
        layer.stacks = nn.ModuleList(
            Stack(matrix, self.plan.gemms[matrix], experts, len(self.local), dtype)
            for matrix, experts in members.items()
        )

    def stack_of(self, layer: Any, expert: int, role: Role) -> Stack:
        _, stored = self.local[expert][role]
        stack: Stack = layer.stacks[self._stack_numbers[role, stored]]
        return stack

    def write(
        self, layer: Any, expert: int, role: Role, source: StoredMatrix, rows: Tensor
    ) -> None:
        stack = self.stack_of(layer, expert, role)
        self.write_matrix(stack.matrix_of(expert), source, stack.gemm, rows)
        if stack.gather is not None:
            stack.gather[stack.places[expert]].copy_(rewrite.input_columns(source, stack.gemm))

    def write_matrix(self, target: Buffers, source: StoredMatrix, gemm: Gemm, rows: Tensor) -> None:
        rewrite.write(target, source, gemm, rows)

    def process_weights_after_loading(self, layer: Any) -> None:
        self.close_inlets(layer)
