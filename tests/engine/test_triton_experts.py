"""Our Triton experts in the real engine, under stand-ins for the cards that depend on them."""

import runpy
from functools import cache
from unittest import mock

import pytest
import torch

from rehearsal import launch_counts, rehearse, stand_in, trials
from support import checkpoints, jobs
from support.cases import ASYMMETRIC
from support.checkpoints import Case
from support.packers import Layout
from support.servers import ROOT

TOLERANCE = {torch.float16: 0.003, torch.bfloat16: 0.02}
OURS = "PortableTritonExperts"
AWQ = Case("awq", "moe", ASYMMETRIC)
FUSED = ["gate_up_kernel", "vector_kernel", "combine_kernel"]
SORTED = ["route_kernel", *["matrix_kernel"] * 2, "activation_kernel", "matrix_kernel", FUSED[-1]]
# The card, the checkpoint, and what one token launches.
LAYERS = {
    "AWQ on gfx1201": ("gfx1201", AWQ, FUSED),
    "AWQ on Arc": ("bmg", AWQ, FUSED),
    "expert parallel": ("gfx1201", Case("awq", "moe", ASYMMETRIC, tp=2, expert_parallel=True), FUSED),
    "act-order": ("gfx1201", Case("gptq", "moe", Layout(act_order=True)), ["gather_kernel", *FUSED]),
    "no gate": ("gfx1201", Case("gptq", "nemotron"), FUSED),
    "gpt-oss": ("gfx1201", Case("gpt-oss", "gpt_oss"), FUSED),
}  # fmt: skip


def first_experts(folder, case, **options):
    """On the last rank."""
    checkpoints.save(folder, *checkpoints.generate(case)[:2])
    model, _ = rehearse.load(folder, case, rank=case.tp - 1, **options)
    layers = rehearse.quantized_layers(model)
    return next(layer for name, layer in layers.items() if name.endswith(".experts"))


def beside_the_general_path(layer, tokens):
    """What `apply` launches, and its distance from the general path as a share of the tolerance."""
    from anycard_engine.lowering.experts.general import GeneralExperts

    moe, method = layer.moe_config, layer.quant_method
    x = torch.randn(tokens, moe.hidden_dim).to(layer.params_dtype)
    shares, ids = torch.rand(tokens, layer.global_num_experts).topk(moe.experts_per_token)
    ids[0] = layer.global_num_experts - 1 - torch.arange(ids.shape[1])  # The last rank has these.
    ids[0, 0] = -1
    ids = ids.int()
    with torch.no_grad():
        with launch_counts.recorded() as launches:
            got = layer.forward_modular(x, shares, ids)
        right = GeneralExperts.apply(method, layer, x, shares, ids).float()
    return launches, float((got - right).norm() / right.norm()) / TOLERANCE[x.dtype]


def run_layer(folder, case):
    layer = first_experts(folder, case)
    found = {tokens: beside_the_general_path(layer, tokens) for tokens in (1, 5)}
    return found | {"kernel": layer.quant_method.plan.kernel.name}


def run_variants(folder):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    layer, found = first_experts(folder, AWQ), {}
    for name in ("gelu", "gelu_tanh", "swiglustep"):
        with mock.patch.object(layer, "activation", MoEActivation(name)):
            found[name] = beside_the_general_path(layer, 1)
    layer.apply_router_weight_on_input = True
    return found | {"weights on the input": beside_the_general_path(layer, 1)}


def selftest(folder, is_faulty):
    """The fault is in the kernel that only a few tokens reach."""
    from anycard_engine.kernels import experts
    from anycard_engine.selftest import trial
    from anycard_engine.verify import measure, report

    real = experts._fused_gate_up

    def swapped(layer, *others):
        real(layer._replace(gate=layer.up, up=layer.gate), *others)

    layout = next(one for one in report.LAYOUTS if (one.group, one.symmetric) == (128, False))
    own = trial.Trial(OURS, layout, "float16")
    with (
        mock.patch.object(experts, "_fused_gate_up", swapped if is_faulty else real),
        mock.patch.object(report, "trials", lambda _: [own]),
    ):
        return trials.attempts(folder, own.layout, tokens=measure.TOKENS)[OURS]


def kernel_under(folder, options, faulty, fastest=None):
    from anycard_engine.lowering.experts import choice
    from anycard_engine.selftest import results

    with (
        mock.patch.object(results, "passes", lambda trial: trial.kernel not in faulty),
        mock.patch.object(choice, "winner", lambda *_: fastest),
    ):
        return rehearse.kernels_of(first_experts(folder, AWQ, **options))


def benchmark(_folder):
    """The kit's timing, on a tiny layer. References stand in for vLLM's compiled operators."""
    from runner import interpreter, vendor_ops
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    from anycard.plan.kernel_timings import Shape
    from anycard_engine.autotune import stopwatch

    script = runpy.run_path(str(ROOT / "benchmarks/gpu_experts.py"))
    cpu, shape = torch.device("cpu"), Shape(64, 64, 4, 32, False, experts=4)
    stand_in.join(AWQ, 0, 0)
    init_workspace_manager(cpu)
    interpreter.install()
    vendor_ops.install("rocm")
    stopwatch.ROUNDS = 1
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        layers = script["layers_on_each_kernel"](shape, 2, torch.float16, cpu)
        times, _ = script["time_layers"](layers, 1, cpu)
        layers[OURS].stacks[0].scales.mul_(2)
        with pytest.raises(SystemExit, match="disagree"):
            script["time_layers"](layers, 1, cpu)
    return times


RESERVE = {
    "asked for": ({"moe_backend": "triton"}, []),
    "LoRA": ({"enable_lora": True}, []),
    "ours is faulty": ({}, [OURS]),
    "timed faster": ({}, [], "TritonExperts"),
}
JOBS = {
    **{name: (card, run_layer, (case,)) for name, (card, case, _) in LAYERS.items()},
    **{name: ("gfx1201", kernel_under, arguments) for name, arguments in RESERVE.items()},
    "benchmark": ("gfx1201", benchmark, ()),
    "variants": ("gfx1201", run_variants, ()),
    "right": ("gfx1201", selftest, (False,)),
    "wrong": ("gfx1201", selftest, (True,)),
}


@cache
def results_on(card):
    work = {name: job for name, (home, *job) in JOBS.items() if home == card}
    # Only a user's choice or a fault keeps gpt-oss off OpenAI's kernel.
    results = jobs.run(work.values(), card, VLLM_DISABLED_KERNELS="OAITritonExperts")
    return dict(zip(work, results, strict=True))


def result_of(name):
    result = results_on(JOBS[name][0])[name]
    assert "failed" not in result, result["traceback"]
    return result


@pytest.mark.parametrize("name", LAYERS)
def test_one_token_takes_at_most_four_launches(name):
    result = result_of(name)
    launches, error = result[1]
    assert result["kernel"] == OURS
    assert launches == LAYERS[name][2] and len(launches) <= 4
    assert error < 1


@pytest.mark.parametrize("name", ["AWQ on gfx1201", "expert parallel", "gpt-oss"])
def test_a_batch_is_routed_in_one_launch(name):
    launches, error = result_of(name)[5]
    assert launches == SORTED
    assert error < 1


@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_other_activations_are_fused(name):
    launches, error = result_of("variants")[name]
    assert launches == FUSED and error < 1


@pytest.mark.parametrize("name", ["swiglustep", "weights on the input"])
def test_the_rest_takes_the_general_path_whose_torch_operators_are_counted(name):
    launches, error = result_of("variants")[name]
    assert {"aten::new_zeros", "aten::sum"} <= set(launches) and error == 0


@pytest.mark.parametrize("verdict", ["right", "wrong"])
def test_the_selftest_reaches_the_fused_kernel(verdict):
    assert result_of(verdict)[0] == verdict


@pytest.mark.parametrize("why", RESERVE)
def test_gfx1201_keeps_vllms_triton_experts_in_reserve(why):
    assert result_of(why) == {"TritonExperts"}


def test_the_kit_times_ours_beside_vllms_and_only_if_they_agree():
    times = result_of("benchmark")
    assert times.keys() == {OURS, "TritonExperts"} and min(times.values()) > 0
