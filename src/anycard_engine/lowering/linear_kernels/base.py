"""What a linear kernel implements, and the weights that it is given."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from anycard.plan.gemm import Gemm
from anycard_engine.lowering.rewrite import Buffers

PARAMETER_NAMES = ("words", "scales", "zeros")


def register(module: nn.Module, buffers: Buffers) -> None:
    """Makes `buffers` the module's parameters."""
    for name, data in buffers._asdict().items():
        parameter = None if data is None else nn.Parameter(data, requires_grad=False)
        module.register_parameter(name, parameter)


class GemmWeights(nn.Module):
    """A planned matrix. Until its kernel has prepared it, the tensors are as in `Buffers`."""

    gemm: Gemm
    in_features: int  # The width of the layer's input, before it is gathered or padded.
    words: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    row_scales: Tensor | None
    sub_scales: Tensor | None
    gather: Tensor | None  # With act-order, the in feature that each column reads.
    bias: Tensor | None
    # For NVFP4 with 4-bit activations: the largest input that calibration saw, over 6 * 448.
    input_scale: Tensor | None = None


class LinearKernel(ABC):
    """Runs one matrix. A kernel's record in `configs/kernels.yaml` names its subclass."""

    # Most kernels are given an input that is gathered and padded to match the planned matrix, and
    # their output is cut back to the layer's width. If this is set, they do all of that themselves.
    handles_padding = False

    def prepare(self, weights: GemmWeights) -> None:  # noqa: B027
        """Repacks the weights once they are loaded, if the kernel reads another layout."""

    @abstractmethod
    def apply(self, weights: GemmWeights, x: Tensor, bias: Tensor | None) -> Tensor:
        """`x @ weights.T + bias`, with a row of `x` for each token. torch.compile traces this."""

    @classmethod
    def prepare_model(cls, model: nn.Module, is_compiled: bool) -> str | None:
        """Runs once on a loaded model that uses this kernel.

        It returns any setting of the kernel's that a compiled graph depends on.
        """
        return None
