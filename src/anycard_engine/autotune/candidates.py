"""Each kernel that takes a shape and passes the self-test, set up on random weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.utils.torch_utils import set_default_torch_dtype

from anycard.checkpoint.weight_layout import WeightLayout, ceil_div
from anycard.plan import card_kernels, gemm, linear
from anycard.plan.kernel_timings import Shape
from anycard_engine.autotune.stopwatch import Call
from anycard_engine.formats import compressed
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.lowering import kernel_choice
from anycard_engine.lowering.lowered_gemm import LoweredGemm
from anycard_engine.verify import measure

# A server reads each weight from memory, so a round must read more than any cache holds.
ROUND_BYTES = 256 << 20
MOST_COPIES = 64
PREFILL_CALLS = 2
Candidate = Callable[[int], Sequence[Call]]  # Gives the calls of one round, for a number of tokens.


def of_linear(
    shape: Shape, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Candidate]]:
    """The planner's own choice comes first."""
    source = random_matrix(shape.rows, shape.columns, shape, dtype)
    shard = gemm.Shard(shape.rows, 0, shape.columns)
    plans = list(gemm.candidates(source.stored, shard, kernel_choice.card().linear, linear.SLACK))
    seen: set[str] = set()
    # Each plan runs first on the kernel that vLLM picks for it, and then on the one that it names.
    for plan in (*plans, *(replace(plan, timed=True) for plan in plans)):
        if seen and card_kernels.named(plan.kernel).last_resort:
            continue  # It is slower than any other kernel.
        if plan.kernel in seen or not kernel_choice.accepts(plan, dtype):
            continue
        copies: list[LoweredGemm] = []
        for _ in range(min(ceil_div(ROUND_BYTES, plan.bytes), MOST_COPIES)):
            with device, set_default_torch_dtype(dtype):
                lowered = LoweredGemm(plan, dtype)
            if lowered.gemm.kernel in seen:
                break
            lowered.write(source, torch.arange(shape.rows))
            lowered.finish()
            copies.append(lowered)
        if copies:
            seen.add(copies[0].gemm.kernel)
            yield copies[0].gemm.kernel, partial(_linear_calls, copies, dtype, device)


def _linear_calls(
    copies: Sequence[LoweredGemm], dtype: torch.dtype, device: torch.device, tokens: int
) -> list[Call]:
    x = torch.randn(tokens, copies[0].gemm.shard.columns, dtype=dtype, device=device)
    used = copies[:PREFILL_CALLS] if tokens > 64 else copies
    return [partial(lowered, x) for lowered in used]


def of_experts(
    shape: Shape, chosen: int, dtype: torch.dtype, device: torch.device
) -> Iterator[tuple[str, Candidate]]:
    """The planner's own choice comes first. A token uses `chosen` experts."""
    up = random_matrix(shape.columns, shape.rows, shape, dtype)
    expert = {"w1": up, "w3": up, "w2": random_matrix(shape.rows, shape.columns, shape, dtype)}
    seen: set[str] = set()
    for kernel in (None, *(kernel.name for kernel in kernel_choice.card().experts)):
        if kernel in seen:
            continue
        with suppress(measure.NotChosen):
            runner = measure.loaded_experts([expert] * shape.experts, chosen, kernel, dtype, device)
            layer = runner.routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            seen.add(name := layer.quant_method.plan.kernel.name)
            yield name, partial(_experts_calls, runner, shape, chosen, dtype, device)


def _experts_calls(
    runner: Any, shape: Shape, chosen: int, dtype: torch.dtype, device: torch.device, tokens: int
) -> list[Call]:
    x = torch.randn(tokens, shape.rows, dtype=dtype, device=device)

    def call(logits: Tensor) -> None:
        with set_forward_context(None, get_current_vllm_config(), num_tokens=tokens):
            runner(x.clone(), logits)

    # The same routes for every kernel, and enough of them to reach most experts.
    routes = torch.Generator().manual_seed(0)
    count = max(ceil_div(shape.experts, tokens * chosen), PREFILL_CALLS)
    logits = torch.randn(count, tokens, shape.experts, generator=routes).to(device, dtype)
    return [partial(call, one) for one in logits]


def random_matrix(rows: int, columns: int, like: Shape, dtype: torch.dtype) -> StoredMatrix:
    group = min(like.group, columns)
    groups, words = ceil_div(columns, group), ceil_div(columns * like.bits, 32)
    tensors = compressed.tensors_of(
        words=torch.randint(-(1 << 31), 1 << 31, (rows, words), dtype=torch.int32),
        scales=torch.full((rows, groups), columns**-0.5 / (1 << like.bits), dtype=dtype),
        zeros=None if like.symmetric else torch.randint(-1, 2, (rows, groups)),
    )
    stored = WeightLayout("compressed", rows, columns, like.bits, group, like.symmetric)
    return StoredMatrix("autotune", replace(stored, tensors=frozenset(tensors)), tensors)
