"""Our C++ kernel for CPUs."""

from torch import Tensor, nn
from vllm.logger import init_logger

from anycard.plan.gemm import Gemm
from anycard_engine.kernels import packed
from anycard_engine.lowering import cpu_step
from anycard_engine.lowering.linear_kernels.base import GemmWeights, LinearKernel, register
from anycard_engine.lowering.rewrite import Buffers

logger = init_logger("vllm.anycard")


def matrix_of(gemm: Gemm, in_panels: Buffers, gather: Tensor | None, inputs: int) -> packed.Matrix:
    return packed.Matrix(
        in_panels.words,
        in_panels.scales,
        in_panels.zeros,
        gather,
        bits=gemm.bits,
        group=gemm.group,
        rows=gemm.shard.rows,
        inputs=inputs,
        lead=gemm.lead,
        encoding=gemm.encoding,
        row_scales=in_panels.row_scales,
        sub_scales=in_panels.sub_scales,
    )


class CPUPacked(LinearKernel):
    handles_padding = True
    matrix: packed.Matrix

    def prepare(self, weights: GemmWeights) -> None:
        gemm = weights.gemm
        words = packed.in_panels(weights.words.data)
        scales, zeros, sub_scales = (
            None if tensor is None else packed.in_panels(tensor.data)
            for tensor in (weights.scales, weights.zeros, weights.sub_scales)
        )
        row_scales = None if weights.row_scales is None else weights.row_scales.data
        buffers = Buffers(words, scales, zeros, row_scales, sub_scales)
        register(weights, buffers)
        if weights.gather is not None:  # The kernel reads no input for a column marked -1.
            weights.gather[: gemm.lead] = -1
            weights.gather[gemm.lead + gemm.shard.columns :] = -1
        self.matrix = matrix_of(gemm, buffers, weights.gather, weights.in_features)
        self._linear = packed.Linear([self.matrix])

    def apply(self, weights: GemmWeights, x: Tensor, bias: Tensor | None) -> Tensor:
        out = self._linear(x)
        return out if bias is None else out.add_(bias[: self.matrix.rows])

    @classmethod
    def prepare_model(cls, model: nn.Module, is_compiled: bool) -> str:
        instruction_set = packed.chosen_path()
        logger.info_once("%s runs on %s.", cls.__name__, instruction_set)
        cpu_step.use_our_kernels(model, is_compiled)
        return instruction_set
