"""A gated delta net's prefill on a CPU without AVX-512, where vLLM's takes longer than the layers."""

import torch
from torch import Tensor

from anycard_engine.kernels import packed


def is_quicker(states: Tensor) -> bool:
    return states.dtype == torch.float32 and not packed.chosen_path().startswith("avx512")


def prefill(
    *inputs: Tensor, states: Tensor, starts: Tensor, slots: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Takes the queries, keys, values, gates and betas as vLLM's chunked kernel does."""
    query, key, value, gates, betas = (one.squeeze(0) for one in inputs)
    packed.library()
    requests = starts.tolist(), slots.tolist()
    run = torch.ops.anycard_cpu.delta_rule.default
    return run(query, key, value, gates, betas.float(), states, *requests, epsilon)[None], states
