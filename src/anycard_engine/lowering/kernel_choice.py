"""The kernels of this process's card, and which of them may run a planned `Gemm`."""

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.kernels import linear as stock
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from anycard.errors import AnycardError
from anycard.plan import card_kernels
from anycard.plan.card_kernels import Kernel
from anycard.plan.gemm import PLAIN_KERNEL, Gemm
from anycard_engine import compat
from anycard_engine.kernels import vllm_settings
from anycard_engine.lowering import kernel_registry
from anycard_engine.selftest import results, trial


def card(architecture: str | None = None) -> card_kernels.CardKernels:
    """The kernels of `architecture`, by default of the one that vLLM chooses kernels for.

    Each worker has checked that its own device can run those: see `devices.require_suitable`.
    A card that we do not list is planned as its nearest relative.
    """
    if current_platform.is_rocm():
        family = _radeon_family(architecture or compat.assumed_rocm_architecture())
    elif current_platform.is_cuda():
        family = _nvidia_family(architecture)
    elif current_platform.is_xpu():
        family = "bmg"
    else:
        return card_kernels.card("cpu")
    kernels = card_kernels.card(family)
    linear = (*_asked_for_first(kernels.linear), card_kernels.last_resort(for_experts=False))
    return replace(kernels, linear=linear, experts=_asked_for_first(kernels.experts))


def _radeon_family(architecture: str) -> str:
    if architecture == "gfx1100":
        return architecture
    return "gfx1101" if architecture.startswith("gfx11") else "gfx1201"


def _nvidia_family(architecture: str | None) -> str:
    if architecture:
        capability = int(architecture.removeprefix("sm_"))
    else:
        capability = current_platform.get_device_capability().to_int()
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            major, minor = torch.cuda.get_device_capability()
            # vLLM goes by the first visible card, and this rank's own may be older than that one.
            # Ada's kernels are the newest that run on every later card.
            if (own := 10 * major + minor) < capability:
                capability = min(own, 89)
    if capability < 90:
        return "sm_89" if capability == 89 else "sm_86"
    return {9: "sm_90", 10: "sm_100"}.get(capability // 10, "sm_120")


def _asked_for_first(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
    """vLLM follows --linear-backend and --moe-backend only where it chooses the kernel itself."""
    return tuple(sorted(kernels, key=lambda kernel: not vllm_settings.asks_for(kernel)))


def is_disabled(kernel: Kernel) -> bool:
    """VLLM_DISABLED_KERNELS may list it by our name, or by that of vLLM's class."""
    names = {kernel.name, kernel.vllm_class} - {""}
    return not names.isdisjoint(envs.VLLM_DISABLED_KERNELS)


def accepts(gemm: Gemm, dtype: torch.dtype) -> bool:
    """Whether `gemm` can run here, on a kernel that is enabled and passes the self-test."""
    if gemm.kernel == PLAIN_KERNEL:
        return True
    kernel = card_kernels.named(gemm.kernel)
    if not kernel.ours:
        # vLLM's kernels split their sums by the number of tokens, so none is batch-invariant.
        if vllm_settings.is_batch_invariant():
            return False
        if not kernel.vllm_class:
            return best_kernel(gemm, dtype) is not None
        if not kernel_registry.implementation(kernel)(gemm, dtype).is_offered():
            return False
    if not kernel.last_resort:
        return not is_disabled(kernel) and _passes_selftest(kernel.name, gemm, dtype)
    if not _passes_selftest(kernel.name, gemm, dtype):
        raise AnycardError(
            f"even plain torch operations fail on this card ({results.fault_of(kernel.name)})",
            "If that names no other cause, check the driver with `anycard doctor`. "
            "Send us the report of `anycard verify`.",
        )
    return True


def best_kernel(gemm: Gemm, dtype: torch.dtype) -> Any:
    """vLLM's first choice among its classes that pass the self-test; None if there is none."""
    if gemm.timed:
        return _autotuned_kernel(gemm, dtype)
    while True:
        try:
            kernel = stock.choose_mp_linear_kernel(kernel_config(gemm, dtype))
        except ValueError:
            return None
        if _passes_selftest(name_of(kernel), gemm, dtype):
            return kernel
        stock.FAULTY_MP_KERNELS.add(kernel)  # Our patch has vLLM pass over these.


def kernel_named(name: str, gemm: Gemm, dtype: torch.dtype) -> Any:
    """vLLM's class of that name; None if it does not take `gemm` on this card."""
    capability = current_platform.get_device_capability()
    for kernel in compat.linear_kernels():
        if name_of(kernel) == name and kernel.is_supported(capability and capability.to_int())[0]:
            return kernel if kernel.can_implement(kernel_config(gemm, dtype))[0] else None
    return None


def name_of(kernel: type) -> str:
    """Our name for one of vLLM's classes."""
    return kernel.__name__.removesuffix("LinearKernel")


def kernel_config(gemm: Gemm, dtype: torch.dtype) -> Any:
    """`gemm` as vLLM describes a layer to its kernels."""
    is_channel_wise = card_kernels.named(gemm.kernel).channel_wise and gemm.groups == 1
    bias = f"b{1 << (gemm.bits - 1)}" if gemm.symmetric else ""
    return stock.MPLinearLayerConfig(
        full_weight_shape=(gemm.columns, gemm.rows),
        partition_weight_shape=(gemm.columns, gemm.rows),
        weight_type=getattr(scalar_types, f"uint{gemm.bits}{bias}"),
        act_type=dtype,
        group_size=-1 if is_channel_wise else gemm.group,
        zero_points=not gemm.symmetric,
    )


def _autotuned_kernel(gemm: Gemm, dtype: torch.dtype) -> Any:
    """The very kernel that `gemm` names, whichever vLLM would prefer."""
    kernel = kernel_named(gemm.kernel, gemm, dtype)
    if kernel is None:
        return None
    if kernel.__name__ in envs.VLLM_DISABLED_KERNELS or kernel in stock.FAULTY_MP_KERNELS:
        return None
    return kernel if _passes_selftest(gemm.kernel, gemm, dtype) else None


def _passes_selftest(kernel: str, gemm: Gemm, dtype: torch.dtype) -> bool:
    return results.passes(trial.of_linear(kernel, gemm, dtype))
