"""Experts run one at a time, with each matrix on one of the card's linear kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from anycard.plan.experts import Role
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import packed
from anycard_engine.lowering import lowered_gemm
from anycard_engine.lowering.experts.general import GeneralExperts
from anycard_engine.lowering.lowered_gemm import LoweredGemm


class LoopedExperts(GeneralExperts):
    """If our CPU kernel takes every matrix, it runs all of the experts in one call."""

    _packed: tuple[packed.Experts, packed.Experts] | None = None

    def allocate(self, layer: Any, dtype: torch.dtype) -> None:
        layer.products = nn.ModuleDict()
        for expert, matrices in self.local.items():
            for role, (_, stored) in matrices.items():
                # Down needs no gather, since gate and up write their outputs in its order.
                gathers = 0 if role == "down" else stored.gathered_columns
                gemm = self.plan.gemms[role, stored]
                layer.products[f"{role}{expert}"] = LoweredGemm(gemm, dtype, gathers)

    def write(
        self, layer: Any, expert: int, role: Role, source: StoredMatrix, rows: Tensor
    ) -> None:
        layer.products[f"{role}{expert}"].write(source, rows)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.close_inlets(layer):
            return
        for lowered in layer.products.values():
            lowered.finish()
        matrices = [
            lowered_gemm.packed_matrices(layer.products[f"{role}{expert}"] for role in self._roles)
            for expert in range(len(self.local))
        ]
        if all(matrices):
            self._packed = packed.gate_up_and_down(list(filter(None, matrices)))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **others: Any
    ) -> Tensor:
        if not (self._packed and self.is_plain_swiglu(layer)):
            return super().apply(layer, x, topk_weights, topk_ids, **others)
        if layer.expert_map is not None:
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return packed.mixture(*self._packed, x, topk_weights, topk_ids)

    def run_pairs(self, layer: Any, x: Tensor, ids: Tensor) -> Tensor:
        if self._packed:
            project, down = self._packed
            return down(self.activate(layer, project(x, ids), ids), ids)
        out = x.new_zeros(ids.numel(), x.shape[1])
        for expert in set(ids.flatten().tolist()) - {-1}:
            pairs = (ids.flatten() == expert).nonzero()[:, 0]
            tokens = x[pairs // ids.shape[1]]
            projected = [layer.products[f"{role}{expert}"](tokens) for role in self._roles[:-1]]
            hidden = self.activate(layer, torch.cat(projected, 1), ids.flatten()[pairs])
            out[pairs] = layer.products[f"down{expert}"](hidden)
        return out
