"""Finds the class that runs a kernel, from the `implementation` in the kernel's record."""

import pkgutil
from typing import Any

from torch import nn

from anycard.plan import card_kernels
from anycard.plan.card_kernels import Kernel
from anycard.plan.layer_plans import LOOKUP
from anycard.plan.model_plan import ModelPlan

# A kernel of vLLM's needs no module of its own, unless we prepare its weights differently.
STOCK_LINEAR = "stock:StockKernel"
STOCK_EXPERTS = "fused:FusedExperts"


def implementation(kernel: Kernel) -> Any:
    """A `LinearKernel` subclass from `linear_kernels/`, or an `ExpertLoader` one from `experts/`.

    Its module is imported only now, since it may need a library that other cards lack.
    """
    if kernel.for_experts:
        place = f"experts.{kernel.implementation or STOCK_EXPERTS}"
    else:
        place = f"linear_kernels.{kernel.implementation or STOCK_LINEAR}"
    return pkgutil.resolve_name(f"{__package__}.{place}")


def prepare_model(model: nn.Module, plan: ModelPlan, is_compiled: bool) -> list[str | None]:
    """Calls `prepare_model` of each linear kernel in `plan`, and returns what each does."""
    # The host's experts are on the CPU's kernel, which must not take over the rest of a GPU's model.
    own = (layer for layer in plan.layers if not layer.is_on_host)
    names = sorted({layer.kernel for layer in own if layer.kernel} - {LOOKUP})
    kernels = [kernel for kernel in map(card_kernels.named, names) if not kernel.for_experts]
    return [implementation(kernel).prepare_model(model, is_compiled) for kernel in kernels]
