"""Plans a layer of experts on this card, and makes the quantization method that runs it."""

import copy
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from vllm.config import get_current_vllm_config

from anycard.errors import AnycardError
from anycard.plan import card_kernels, experts, host_experts
from anycard.plan.card_kernels import CardKernels
from anycard.plan.experts import ExpertsPlan
from anycard.plan.kernel_timings import Shape
from anycard_engine import compat
from anycard_engine.lowering import kernel_choice, kernel_registry
from anycard_engine.lowering.autotuned import winner
from anycard_engine.lowering.experts.host import split, streaming
from anycard_engine.lowering.experts.loading import Experts, count
from anycard_engine.selftest import results, trial


def method_for(layer: Any, local: Experts, dtypes: Mapping[str, torch.dtype]) -> Any:
    """The method for the kernel that autotune found fastest, or else for the best that fits."""
    if shared := _shared_with_host(layer, local, dtypes):
        return shared
    shape = Shape.of_experts(count(local), layer.moe_config.tp_size)
    return method_on(winner(shape, layer.params_dtype), layer, local, dtypes)


def _shared_with_host(
    layer: Any, local: Experts, dtypes: Mapping[str, torch.dtype]
) -> split.SplitExperts | None:
    """None if the layer stays on the card. A drafter's does, as it runs several times a step."""
    moe, asked = layer.moe_config, get_current_vllm_config().offload_config.host_experts
    moved = host_experts.count(asked, len(local), moe.num_experts)
    if not moved or compat.is_building_a_draft():
        return None
    kept = len(local) - moved
    on_host = {expert: local[kept + expert] for expert in range(moved)}
    plan = host_experts.plan(count(on_host), moe.tp_rank, moe.tp_size)
    if plan is None:
        return None
    host = kernel_registry.implementation(plan.kernel)(moe)
    host.prepare(plan, on_host, {})
    card = None
    if kept:
        split.keep_first(layer, kept)
        on_card = {expert: local[expert] for expert in range(kept)}
        card = method_on(None, layer, on_card, dtypes, mapped=True)
    can_stream = _passes_selftest(streaming.plan_of(plan), layer.params_dtype, mapped=False)
    method = split.SplitExperts(moe, card, host, can_stream)
    method.prepare(plan, local, dtypes)
    return method


def method_on(
    only: str | None,
    layer: Any,
    local: Experts,
    dtypes: Mapping[str, torch.dtype],
    *,
    mapped: bool = False,
) -> Any:
    """If `only` names a kernel, the method for that one, or for ours if it cannot run the layer.

    With `mapped`, the kernel must skip the experts that the layer's map marks as absent.
    """
    moe, dtype = layer.moe_config, layer.params_dtype
    card = kernel_choice.card().for_dtype(dtype)
    has_lora = get_current_vllm_config().lora_config is not None
    card = card.for_options(has_lora=has_lora, moe_backend=moe.moe_backend)
    if mapped:
        card = host_experts.card_kernels_beside(card)
    if only:
        card = _restricted(card, only)

    def plan_on(kernels: CardKernels) -> ExpertsPlan:
        return experts.plan(
            count(local),
            kernels,
            moe.tp_rank,
            moe.tp_size,
            widen=os.environ.get("ANYCARD_WIDEN_EXPERTS") != "0",
            accepts=lambda plan: _working_backend(plan, moe, dtype, only, mapped) is not None,
            accepts_linear=lambda gemm: kernel_choice.accepts(gemm, dtype),
        )

    plan = plan_on(card)
    # The planner ends on our own kernel without asking whether that one works.
    is_untried = plan.kernel.ours and not plan.kernel.last_resort
    if is_untried and not _passes_selftest(plan, dtype, mapped):
        reserves = [kernel for kernel in card.experts if kernel.in_reserve]
        rest = replace(card, experts=(*reserves, card_kernels.last_resort(for_experts=True)))
        plan = plan_on(rest.with_reserves())
        if plan.kernel.last_resort:
            _require_eager()
    if plan.kernel.ours:
        method = kernel_registry.implementation(plan.kernel)(moe)
    else:
        moe.moe_backend = _working_backend(plan, moe, dtype, only, mapped)
        method = _fused_method(plan, moe)
        plan = method.plan
    method.prepare(plan, local, dtypes)
    return method


def _restricted(card: CardKernels, only: str) -> CardKernels:
    *fused, ours = card.experts
    # If the card does not list that kernel, vLLM prefers it to one that the card does list.
    # The plans for those then lead to it, so they all stay.
    if any(kernel.name == only for kernel in kernel_choice.card().experts):
        named = [replace(kernel, in_reserve=False) for kernel in fused if kernel.name == only]
        fused = named or [kernel for kernel in fused if kernel.in_reserve]
    return replace(card, experts=(*fused, ours))


def _fused_method(plan: ExpertsPlan, moe: Any) -> Any:
    """vLLM chooses its kernel as the method is made, and its choice may need another class."""
    method = kernel_registry.implementation(plan.kernel)(plan, moe)
    needed = kernel_registry.implementation(method.plan.kernel)
    return method if type(method) is needed else needed(method.plan, moe)


def _working_backend(
    plan: ExpertsPlan, moe: Any, dtype: torch.dtype, only: str | None, mapped: bool
) -> str | None:
    """The --moe-backend under which vLLM runs `plan` on a kernel that passes the self-test, if any.

    Under "auto", vLLM always picks the kernel that it ranks highest. If that one fails the
    self-test, or the planner has passed over it, we ask for the planned kernel by name.
    """
    planned = plan.kernel
    if planned.vllm_class:
        if kernel_choice.is_disabled(planned):
            return None
        backends = [planned.moe_backend or "auto"]
    elif moe.moe_backend != "auto" or not planned.moe_backend:
        backends = [moe.moe_backend]
    elif planned.name == only:
        backends = [planned.moe_backend, "auto"]
    else:
        backends = ["auto", planned.moe_backend]
    passed_over = {kernel.name for kernel in kernel_choice.card().experts} - {planned.name}
    for backend in backends:
        actual = _as_vllm_runs(plan, moe, backend)
        if actual is None or (backend == "auto" and actual.kernel.name in passed_over):
            continue
        if mapped and not actual.kernel.maps_experts:
            continue
        if _passes_selftest(actual, dtype, mapped):
            return str(backend)
    return None


def _as_vllm_runs(plan: ExpertsPlan, moe: Any, backend: str) -> ExpertsPlan | None:
    """The plan on the kernel that vLLM picks for it; None if vLLM has none."""
    moe = copy.copy(moe)
    moe.moe_backend = backend
    try:
        method = _fused_method(plan, moe)
    except (NotImplementedError, ValueError):
        return None
    if plan.kernel.vllm_class:  # Its class has checked that vLLM chose no other.
        return plan
    is_emulated = method.wna16_backend.name == "EMULATION"  # It keeps the weights in 16 bits.
    return None if is_emulated else method.plan


def _passes_selftest(plan: ExpertsPlan, dtype: torch.dtype, mapped: bool) -> bool:
    for (role, stored), gemm in plan.gemms.items():
        if not stored.quantized:
            continue
        gathers = stored.act_order and role != "down"
        if not results.passes(trial.of_experts(plan.kernel.name, gemm, gathers, dtype, mapped)):
            return False
    return True


def _require_eager() -> None:
    """A loop over the chosen experts cannot be recorded as a graph."""
    if not get_current_vllm_config().model_config.enforce_eager:
        raise AnycardError(
            "no kernel for these experts works on this card",
            "Set enforce-eager to run them one at a time, and send us `anycard verify`'s report.",
        )
