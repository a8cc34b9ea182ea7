"""Turns what the planners chose for a linear layer, or for experts, into `LayerPlan`s."""

from collections.abc import Iterator, Mapping

from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import gemm
from anycard.plan.card_kernels import CardKernels
from anycard.plan.experts import ExpertsPlan, Matrix
from anycard.plan.linear import LinearPlan
from anycard.plan.model_plan import Device, LayerPlan
from anycard.plan.rewrites import Rewrite

LOOKUP = "lookup"  # In place of a kernel, for an embedding that nothing is multiplied by.


def device_of(card: CardKernels) -> Device:
    return "cpu" if card.architecture == "cpu" else "gpu"


def of_linear(name: str, plan: LinearPlan, device: Device) -> Iterator[LayerPlan]:
    """One for each GEMM. A fused layer has several if its parts differ in layout."""
    for run in plan.runs:
        rewrites = run.gemm.steps_from(run.stored)
        if plan.all_gather:
            rewrites.append(Rewrite("all-gather"))
        if len(plan.runs) > 1:
            rewrites.append(Rewrite("unfuse"))
        yield LayerPlan(
            name=name,
            layout=run.stored,
            kernel=run.gemm.kernel,
            device=device,
            bytes=run.gemm.bytes,
            stored_bytes=_stored_bytes(run.stored, run.gemm),
            rewrites=tuple(rewrites),
            extra_bytes=run.gemm.extra_bytes(gathers=run.stored.act_order),
            timed=run.gemm.timed,
        )


def of_experts(
    name: str, plan: ExpertsPlan, counts: Mapping[Matrix, int], device: Device
) -> Iterator[LayerPlan]:
    """One for each role and layout. `counts` says how many of the rank's experts have each."""
    for (role, layout), count in counts.items():
        planned = plan.gemms[role, layout]
        # The order of down's columns is folded into the rows of gate and up.
        gathers_input = layout.act_order and role != "down"
        yield LayerPlan(
            name=name,
            layout=layout,
            kernel=planned.kernel,
            device=device,
            bytes=count * planned.bytes,
            stored_bytes=count * _stored_bytes(layout, planned),
            rewrites=tuple(planned.steps_from(layout)),
            experts_kernel=plan.kernel.name,
            extra_bytes=count * planned.extra_bytes(gathers_input),
        )


def _stored_bytes(layout: WeightLayout, planned: gemm.Gemm) -> int:
    if not layout.quantized:
        return planned.bytes
    return round(gemm.fair_bytes(layout, planned.shard, layout.bits))
