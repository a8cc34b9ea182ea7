"""The last resort on any card: plain torch, which dequantizes a tile of weights at a time."""

from torch import Tensor

from anycard_engine.kernels import tiles
from anycard_engine.lowering.linear_kernels.base import GemmWeights, LinearKernel


class TileDequant(LinearKernel):
    def apply(self, weights: GemmWeights, x: Tensor, bias: Tensor | None) -> Tensor:
        gemm = weights.gemm
        out: Tensor = tiles.linear(
            x,
            weights.words,
            weights.scales,
            weights.zeros,
            gemm.bits,
            gemm.group,
            gemm.encoding,
            weights.row_scales,
            weights.sub_scales,
        )
        return out if bias is None else out.add_(bias)
