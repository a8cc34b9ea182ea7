"""Our Triton kernel, for the layouts that none of a GPU's tuned kernels takes."""

from torch import Tensor

from anycard_engine.kernels import portable
from anycard_engine.lowering.linear_kernels.base import GemmWeights, LinearKernel


class PortableTriton(LinearKernel):
    def apply(self, weights: GemmWeights, x: Tensor, bias: Tensor | None) -> Tensor:
        gemm = weights.gemm
        out: Tensor = portable.linear(
            *(x, weights.words, weights.scales, weights.zeros, gemm.bits, gemm.group),
            encoding=gemm.encoding,
            row_scales=weights.row_scales,
            sub_scales=weights.sub_scales,
        )
        return out if bias is None else out.add_(bias)
