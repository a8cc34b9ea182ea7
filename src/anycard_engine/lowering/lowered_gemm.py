"""One planned matrix multiplication: its weights, and the kernel that runs it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from anycard.plan import card_kernels
from anycard.plan.gemm import Gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import packed
from anycard_engine.lowering import kernel_choice, kernel_registry, rewrite
from anycard_engine.lowering.linear_kernels import base
from anycard_engine.lowering.linear_kernels.cpu_packed import CPUPacked
from anycard_engine.lowering.rewrite import Buffers


class LoweredGemm(base.GemmWeights):
    """Call `write` for each part of the matrix, then `finish`, and then the module itself."""

    def __init__(
        self, gemm: Gemm, dtype: torch.dtype, gathers: int = 0, kernel: Any = None
    ) -> None:
        """With act-order, `gathers` is the number of in features that the columns are drawn from.

        If vLLM chooses the kernel for this plan, `kernel` is its class, by default the best here.
        """
        super().__init__()
        self.gemm, self.kernel = _choose_kernel(gemm, dtype, kernel)
        self.in_features = gathers or gemm.shard.columns
        self.register_parameter("bias", None)
        base.register(self, Buffers.allocate(gemm, dtype))
        gather = torch.zeros(gemm.columns, dtype=torch.int32) if gathers else None
        self.register_buffer("gather", gather, persistent=False)
        # `forward` runs for every layer of every step, so its conditions are settled here.
        self._gathers = gather is not None
        self._padding = gemm.padding if any(gemm.padding) else None

    def write(self, source: StoredMatrix, rows: Tensor, first: int = 0) -> None:
        """Rewrites the source's `rows` into this matrix, from its row `first` on."""
        buffers = Buffers(self.words, self.scales, self.zeros, self.row_scales, self.sub_scales)
        rewrite.write(buffers.at(slice(first, None)), source, self.gemm, rows)
        if self.gather is not None:
            self.gather.copy_(rewrite.input_columns(source, self.gemm))
        if self.gemm.encoding == "nvfp4" and (scale := source.input_scale) is not None:
            # The parts of a fused layer share their input, so it must fit the largest range.
            earlier = self.input_scale
            self.input_scale = scale.clone() if earlier is None else torch.maximum(earlier, scale)

    def finish(self, bias: Tensor | None = None) -> None:
        """`bias` is copied, since vLLM's kernels may reorder it."""
        if bias is not None:
            padded = bias.new_zeros(self.gemm.rows)
            padded[: len(bias)] = bias
            self.bias = nn.Parameter(padded, requires_grad=False)
        self.kernel.prepare(self)

    def forward(self, x: Tensor, add_bias: bool = False) -> Tensor:
        """`x` is [tokens, in features]."""
        gemm, kernel = self.gemm, self.kernel
        bias = self.bias if add_bias else None
        if kernel.handles_padding:
            return kernel.apply(self, x, bias)
        if self._gathers:
            x = x.index_select(1, self.gather)  # type: ignore[arg-type]
        else:
            if self._padding:
                x = nn.functional.pad(x, self._padding)
            if gemm.nibble_split:
                x = torch.cat([x, x], 1)
        out = kernel.apply(self, x, bias)
        return out if gemm.rows == gemm.shard.rows else out[:, : gemm.shard.rows].contiguous()


def _choose_kernel(
    gemm: Gemm, dtype: torch.dtype, vllm_class: Any
) -> tuple[Gemm, base.LinearKernel]:
    """Also gives the plan under that kernel's name, as vLLM may know a better one than ours."""
    planned = card_kernels.named(gemm.kernel)
    if planned.ours:
        return gemm, kernel_registry.implementation(planned)()
    if planned.vllm_class:
        named = kernel_registry.implementation(planned)(gemm, dtype)
        named.build()
        return gemm, named
    vllm_class = vllm_class or kernel_choice.best_kernel(gemm, dtype)
    vllm_kernel = vllm_class(kernel_choice.kernel_config(gemm, dtype), *base.PARAMETER_NAMES)
    chosen = card_kernels.named(kernel_choice.name_of(vllm_class))
    return replace(gemm, kernel=chosen.name), kernel_registry.implementation(chosen)(vllm_kernel)


def packed_matrices(products: Iterable[LoweredGemm]) -> list[packed.Matrix] | None:
    """Our CPU kernel can run several matrices in one call. None unless all of these are on it."""
    matrices = []
    for lowered in products:
        if not isinstance(lowered.kernel, CPUPacked):
            return None
        matrices.append(lowered.kernel.matrix)
    return matrices
