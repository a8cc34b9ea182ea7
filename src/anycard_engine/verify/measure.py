"""Builds a trial's layer as a model would, and measures its error against float32."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.weight_layout import WeightLayout, ceil_div
from anycard.plan import card_kernels
from anycard_engine.formats import compressed
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.lowering import kernel_choice, kernel_registry
from anycard_engine.lowering.experts import choice, loading
from anycard_engine.lowering.experts.general import OAI_ALPHA, OAI_LIMIT
from anycard_engine.lowering.experts.host import split
from anycard_engine.lowering.lowered_gemm import LoweredGemm
from anycard_engine.lowering.sym_int4 import SymInt4Config
from anycard_engine.selftest.trial import Trial
from anycard_engine.verify import blocks, floats

TOKENS = (1, 4, 72)  # Kernels switch code between decode, small batches and prefill.
EXPERTS, CHOSEN = 4, 2


class NotChosen(Exception):
    """vLLM would not run this kernel on the trial's layout."""


def linear(trial: Trial, device: torch.device) -> Callable[[], float]:
    """Builds the layer. The function returned runs the kernel, and gives its largest error."""
    assert trial.gemm
    join_alone(device)
    dtype = getattr(torch, trial.dtype)
    source, weight = _matrix(trial.stored, dtype)
    record, vllm_class = card_kernels.named(trial.kernel), None
    if record.vllm_class:
        if not kernel_registry.implementation(record)(trial.gemm, dtype).is_offered():
            raise NotChosen
    elif not record.ours:
        vllm_class = kernel_choice.kernel_named(trial.kernel, trial.gemm, dtype)
        if vllm_class is None:
            raise NotChosen
    with device, set_default_torch_dtype(dtype):
        lowered = LoweredGemm(trial.gemm, dtype, trial.stored.gathered_columns, vllm_class)
    lowered.write(source, torch.arange(len(weight)))

    def run() -> float:
        lowered.finish()
        inputs = [_inputs(trial.stored, count).to(dtype) for count in TOKENS]
        return max(_error(lowered(x.to(device)), x.float() @ weight.T) for x in inputs)

    return run


def loaded_experts(
    experts: Sequence[Mapping[str, StoredMatrix]],
    chosen: int,
    kernel: str | None,
    dtype: torch.dtype,
    device: torch.device,
    kept: int | None = None,
) -> Any:
    """vLLM's MoE runner, loaded but before `process_weights_after_loading`.

    Each token uses `chosen` experts. If `kernel` is None, the planner chooses it. With
    `kept`, only that many experts are loaded, and the others are absent.
    """
    first, config = experts[0], get_current_vllm_config()
    loaded = experts[:kept]

    class OnThisKernel(SymInt4Config):
        def get_quant_method(self, layer: Any, prefix: str) -> Any:
            if not isinstance(layer, RoutedExperts):
                return None
            roles = {role: (prefix, first[name].stored) for name, role in loading.ROLES.items()}
            dtypes = {suffix: tensor.dtype for suffix, tensor in first["w1"].tensors.items()}
            if kept:
                split.keep_first(layer, kept)
            local = dict.fromkeys(range(len(loaded)), roles)
            return choice.method_on(kernel, layer, local, dtypes, mapped=bool(kept))

    down = first["w2"].stored
    as_gpt_oss = {"has_bias": True, "activation": "swigluoai"} if down.biased_expert else {}
    with device, set_default_torch_dtype(dtype):
        runner = FusedMoEFactory(
            *(len(experts), chosen, down.rows, down.columns),
            params_dtype=dtype,
            quant_config=OnThisKernel(),
            prefix=f"trial{len(config.compilation_config.static_forward_context)}",
            **as_gpt_oss,
        )
    layer = runner.routed_experts
    if kernel not in (None, layer.quant_method.plan.kernel.name):
        raise NotChosen
    for expert, named in enumerate(loaded):
        for name, source in named.items():
            for suffix, tensor in source.tensors.items():
                placeholder = getattr(layer, f"{'w2' if name == 'w2' else 'w13'}_{suffix}")
                placeholder.weight_loader(placeholder, tensor, suffix, name, expert)
    return runner


def experts(trial: Trial, device: torch.device) -> Callable[[], float]:
    join_alone(device)
    dtype, config, size = getattr(torch, trial.dtype), get_current_vllm_config(), trial.stored.rows
    matrices = [
        {name: _matrix(trial.stored, dtype) for name in loading.ROLES} for _ in range(EXPERTS)
    ]
    sources = [{name: source for name, (source, _) in named.items()} for named in matrices]
    kept = EXPERTS // 2 if trial.mapped else None
    runner = loaded_experts(sources, CHOSEN, trial.kernel, dtype, device, kept)
    layer = runner.routed_experts

    def error(count: int) -> float:
        x = _inputs(trial.stored, count).to(dtype)
        # Whole numbers, so that no rounding can change the choice of experts.
        logits = torch.rand(count, EXPERTS).argsort(1).to(dtype)
        with set_forward_context(None, config, num_tokens=count):
            got = runner(x.to(device, copy=True), logits.to(device))
        best = logits.float().topk(CHOSEN)
        shares = torch.zeros(count, EXPERTS).scatter(1, best.indices, best.values.softmax(1))
        right = torch.zeros(count, size)
        for share, named in zip(shares.T[:kept], matrices[:kept], strict=True):
            right += share[:, None] * _expert_output(x.float(), named)
        return _error(got, right)

    def run() -> float:
        layer.quant_method.process_weights_after_loading(layer)
        return max(map(error, TOKENS))

    return run


def _expert_output(x: Tensor, named: Mapping[str, tuple[StoredMatrix, Tensor]]) -> Tensor:
    def times(name: str, inputs: Tensor) -> Tensor:
        source, weight = named[name]
        return inputs @ weight.T + source.tensors.get("bias", 0)

    gate, up = times("w1", x), times("w3", x)
    if not named["w2"][0].stored.biased_expert:
        return times("w2", torch.nn.functional.silu(gate) * up)
    gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
    return times("w2", gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1))


def _inputs(stored: WeightLayout, tokens: int) -> Tensor:
    make = floats.exact_inputs if stored.quantized_inputs else torch.randn
    return make(tokens, stored.columns)


@cache
def join_alone(device: torch.device) -> None:
    """vLLM's layers ask for their process groups, even on one card."""
    store = f"file://{tempfile.mkdtemp()}/store"  # Our parent removes TMPDIR.
    init_distributed_environment(1, 0, store, device.index or 0, current_platform.dist_backend)
    initialize_model_parallel()
    init_workspace_manager(device)


def _matrix(stored: WeightLayout, dtype: torch.dtype) -> tuple[StoredMatrix, Tensor]:
    """A random matrix in `stored`'s layout, and the same matrix dequantized."""
    if stored.encoding in BLOCK_ENCODINGS:
        return blocks.matrix(stored)
    if stored.is_float:
        return floats.matrix(stored)
    levels, shape = 1 << stored.bits, (stored.rows, ceil_div(stored.columns, stored.group))
    codes = torch.randint(levels, (stored.rows, stored.columns))
    zeros = torch.full(shape, levels // 2) if stored.symmetric else _zero_points(levels, shape)
    # AutoRound and sym_int4 store negative scales, and so does our own rewrite for RDNA3.
    signs = torch.randint(2, shape) * 2 - 1
    scales = (signs * (torch.rand(shape) + 0.5) / levels / 4).to(dtype)
    order = torch.randperm(stored.columns) if stored.act_order else torch.arange(stored.columns)
    groups = order // stored.group
    stream = (codes[..., None] >> torch.arange(stored.bits) & 1).flatten(1)
    stream = torch.nn.functional.pad(stream, (0, -stream.shape[1] % 32)).view(stored.rows, -1, 32)
    tensors = compressed.tensors_of(
        words=(stream << torch.arange(32)).sum(2).int(),
        scales=scales,
        zeros=None if stored.symmetric else zeros - levels // 2,
        groups=groups if stored.act_order else None,
    )
    source = StoredMatrix("a trial", replace(stored, tensors=frozenset(tensors)), tensors)
    return source, scales.float()[:, groups] * (codes - zeros[:, groups])


def _zero_points(levels: int, shape: tuple[int, int]) -> Tensor:
    """Near the middle, as real ones are, and a few at each end, where conventions differ."""
    spread, draw = max(levels // 8, 1), torch.rand(shape)
    usual = levels // 2 + torch.randint(-spread, spread + 1, shape)
    return usual.masked_fill(draw < 0.03, 0).masked_fill(draw > 0.97, levels - 1)


def _error(got: Tensor, right: Tensor) -> float:
    """The largest error of any token, relative to the norm of its output.

    A small norm counts as the batch's mean, since rounding errors stay where the outputs cancel.
    """
    norms = right.norm(dim=1)
    errors = (got.float().cpu() - right).norm(dim=1) / norms.clamp(min=norms.mean())
    return float(errors.nan_to_num(torch.inf).max())
