"""Top-k and top-p for a CPU's sampler, without a sort of the whole vocabulary."""

import torch
from torch import Tensor
from vllm.v1.sample.ops import topk_topp_sampler

from anycard_engine.kernels import packed


def apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    """As vLLM's function of this name. Of equal logits, top-p drops the last token first."""
    stock = topk_topp_sampler.apply_top_k_top_p
    if k is None or logits.dtype != torch.float32 or not logits.is_contiguous():
        masked: Tensor = stock(logits, k, p, has_topp_only_rows)
        return masked
    packed.library()
    torch.ops.anycard_cpu.keep_top_k.default(logits, k, p)
    if p is not None and has_topp_only_rows:
        rows = (k >= logits.shape[1]) & (p < 1)
        logits[rows] = stock(logits[rows], None, p[rows])
    return logits
