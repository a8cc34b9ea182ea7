"""Experts on vLLM's RDNA3 kernel, which vLLM itself offers only to symmetric weights.

The kernel reads a zero point for every group (csrc/rocm/moe_q_gemm_rdna3.cu), and vLLM fills
them all with 8. So we ask for a symmetric layer, and put the checkpoint's in their place.
"""

from typing import Any

import torch

from anycard.plan.experts import ExpertsPlan
from anycard_engine.lowering.experts.fused import ZERO_POINTS, FusedExperts
from anycard_engine.lowering.rewrite import Buffers

HIGHEST_CODE = 15


class RDNA3Experts(FusedExperts):
    def __init__(self, plan: ExpertsPlan, moe: Any) -> None:
        super().__init__(plan, moe, as_symmetric=True)
        if plan.down.symmetric:
            return
        if self.plan.kernel.name != plan.kernel.name:
            raise NotImplementedError(f"{self.plan.kernel.name} would drop the zero points")
        self.symmetric = False  # vLLM has chosen by now, so this only makes it allocate them.

    def encode(self, matrix: Buffers) -> None:
        """The kernel adds one to each stored zero point, so it has no way to read a 0.

        Such a group is mirrored, which is exact: `s * (q - 0) = -s * ((15 - q) - 15)`.
        """
        words, scales, zeros, *_ = matrix
        if zeros is None:
            return
        assert scales is not None
        mirrored = zeros == 0
        by_group = words.view(*zeros.shape, -1)
        by_group.copy_(torch.where(mirrored[..., None].to(words.device), ~by_group, by_group))
        scales.copy_(torch.where(mirrored, -scales, scales))
        zeros.masked_fill_(mirrored, HIGHEST_CODE).sub_(1)

    def repack(self, layer: Any) -> None:
        if self.symmetric:
            super().repack(layer)
            return
        ours = {name: getattr(layer, name).data.mT.clone() for name in ZERO_POINTS}
        super().repack(layer)
        for name, zeros in ours.items():
            getattr(layer, name).data.copy_(zeros)  # In place, as the kernel holds these by now.
