"""The parts of `--host-experts` that need no whole model: settings, activations and trials."""

import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers import activation as stock
from vllm.model_executor.layers.fused_moe.activation import (
    ApplyMoEActivationConfig,
    MoEActivation,
    apply_moe_activation_supported,
)

from anycard.errors import AnycardError
from anycard_engine.kernels import packed
from anycard_engine.lowering.experts.host import activation, memory, settings
from rehearsal import rehearse
from support import checkpoints, jobs
from support.checkpoints import Case

MOE = Case("gptq", "moe")
functional = torch.nn.functional


def native(kind, **fields):
    """vLLM's own definition in torch, without the operator that its constructor looks for."""
    return lambda x: kind.forward_native(SimpleNamespace(**fields), x)


ACTIVATIONS = [
    ("silu", {}, stock.SiluAndMul.forward_native),
    ("silu", {"clamp_limit": 2}, native(stock.SiluAndMulWithClamp, swiglu_limit=2, alpha=1, beta=0)),
    ("gelu", {}, native(stock.GeluAndMul, approximate="none")),
    ("gelu_tanh", {}, native(stock.GeluAndMul, approximate="tanh")),
    ("swiglustep", {}, native(stock.SwigluStepAndMul, limit=7)),
    ("swiglustep", {"clamp_limit": 2}, native(stock.SwigluStepAndMul, limit=2)),
    ("swigluoai_uninterleave", {"clamp_limit": 2, "alpha": 1.7, "beta": 1},
     native(stock.SiluAndMulWithClamp, swiglu_limit=2, alpha=1.7, beta=1)),
    ("situ", {"activation_situ_beta": 2}, native(stock.SituAndMul, beta=2, linear_beta=None)),
    ("situ", {"activation_situ_beta": 2, "activation_situ_linear_beta": 3},
     native(stock.SituAndMul, beta=2, linear_beta=3)),
    ("silu_no_mul", {}, functional.silu),
    ("gelu_no_mul", {}, functional.gelu),
    ("gelu_tanh_no_mul", {}, lambda x: functional.gelu(x, approximate="tanh")),
    ("relu2_no_mul", {}, lambda x: x.relu() ** 2),
]  # fmt: skip


@pytest.mark.parametrize(("name", "fields", "right"), ACTIVATIONS, ids=[a[0] for a in ACTIVATIONS])
def test_an_activation_on_the_cpu_is_vllms(name, fields, right):
    x = 5 * torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    got = activation.apply(MoEActivation(name), ApplyMoEActivationConfig(**fields), x)
    torch.testing.assert_close(got, right(x))


def test_those_are_all_of_vllms_activations():
    offered = {kind.value for kind in MoEActivation if apply_moe_activation_supported(kind)}
    # `GeneralExperts` computes gpt-oss's itself, on any device.
    assert offered == {name for name, _, _ in ACTIVATIONS} | {"swigluoai"}


@pytest.mark.parametrize(
    ("usable", "cores", "ranks", "threads"),
    [(16, 8, 1, 8), (16, 8, 2, 4), (8, 8, 1, 7), (4, 8, 1, 3), (2, 2, 1, 2), (2, None, 4, 1)],
)
def test_each_core_gets_a_thread_unless_the_server_needs_it(usable, cores, ranks, threads):
    with (
        mock.patch.object(settings, "available_cpu_count", return_value=usable),
        mock.patch.object(settings.psutil, "cpu_count", return_value=cores),
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
    ):
        assert settings.threads(ranks) == threads


def test_the_number_of_threads_can_be_set(monkeypatch):
    monkeypatch.setenv(settings.THREADS_VARIABLE, " 1 ")
    assert settings.threads(1) == 1
    for bad in ("0", "all", "-2", "100000"):
        monkeypatch.setenv(settings.THREADS_VARIABLE, bad)
        with pytest.raises(AnycardError, match="a whole number from 1"):
            settings.threads(1)


def test_our_threads_are_torchs_own():
    """With a second OpenMP runtime, the kernels would go on asking torch and get one thread."""
    packed.library()
    before = packed.use_threads(3)
    try:
        assert torch.get_num_threads() == 3
    finally:
        assert packed.use_threads(before) == 3


def test_a_block_is_pinned_at_its_own_size_and_released_with_it():
    with (
        mock.patch.object(memory.torch_utils, "PIN_MEMORY", True),
        mock.patch.object(memory, "host_register") as driver,
    ):
        block = memory.HostBlock(3 << 20)
        block.pin()
        address = block.data.data_ptr()
        driver.host_register.assert_called_once_with(address, 3 << 20)
        driver.host_unregister.assert_not_called()
        del block
        driver.host_unregister.assert_called_once_with(address)


def graph_settings(folder, options, env):
    os.environ.update(env)
    checkpoints.save_hollow(folder, MOE, checkpoints.CONFIGS["moe"])
    usual = {"host_experts": 2, "enforce_eager": False, "max_num_batched_tokens": 512}
    config = rehearse.configure(folder, MOE, **usual | options)
    graphs = config.compilation_config
    has_graphs = graphs.cudagraph_mode.name != "NONE"
    assert graphs.use_breakable_cudagraph or not has_graphs
    largest = graphs.max_prefill_cudagraph_capture_tokens if has_graphs else None
    return graphs.cudagraph_mode.name, largest, settings.streams_from(config, 64, 8)


GRAPHS = [
    ({}, {}, ("PIECEWISE", 64, 128)),
    ({"compilation_config": {"cudagraph_mode": "FULL"}}, {}, ("PIECEWISE", 64, 128)),
    ({"stream_experts_from": 17}, {}, ("PIECEWISE", 16, 17)),
    ({"stream_experts_from": 1}, {}, ("NONE", None, 1)),
    ({"stream_experts_from": 0}, {}, ("PIECEWISE", 64, None)),
    ({"stream_experts_from": 513}, {}, ("PIECEWISE", 64, None)),
    ({"compilation_config": {"max_prefill_cudagraph_capture_tokens": 256}}, {}, ("PIECEWISE", 256, 257)),
    ({"compilation_config": {"cudagraph_capture_sizes": [1, 200]}}, {}, ("PIECEWISE", 200, 201)),
    ({"enforce_eager": True}, {}, ("NONE", None, 128)),
    ({"optimization_level": 0}, {}, ("NONE", None, 128)),
    ({}, {"VLLM_USE_BREAKABLE_CUDAGRAPH": "0"}, ("NONE", None, 128)),
]  # fmt: skip


@pytest.mark.parametrize("card", ["sm_86", "gfx1201", "bmg"])
def test_every_graph_can_break_and_no_streamed_step_has_one(card):
    chosen = GRAPHS if card == "sm_86" else GRAPHS[:2]
    results = jobs.run([(graph_settings, (options, env)) for options, env, _ in chosen], card)
    assert results == [right for _, _, right in chosen]


def layers_that_break(_folder, names):
    from anycard_engine.lowering.experts.host import graph_breaks

    kinds = {name: pkgutil.resolve_name(f"vllm.model_executor.{name}") for name in names}
    return {name: graph_breaks.breaks_graphs(kind) for name, kind in kinds.items()}


def obstacle_with(folder, options, breaks):
    from anycard_engine.lowering.experts.host import graph_breaks, split

    checkpoints.save(folder, *checkpoints.generate(MOE)[:2])
    model, config = rehearse.load(folder, MOE, host_experts=2, **options)
    if not breaks:
        config.compilation_config.static_forward_context["mixer"] = torch.nn.Identity()
    return graph_breaks.obstacle(split.layers_of(model), config)


def test_a_model_gets_no_graphs_if_one_of_its_layers_would_not_break_them():
    breaks = {
        "layers.attention:Attention": True,
        "layers.attention:MLAAttention": True,
        "layers.mamba.mamba_mixer2:MambaMixer2": True,
        "layers.mamba.short_conv:ShortConv": True,
        "layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention": True,
        "models.bailing_moe_v3:BailingMoeV3KimiDeltaAttention": False,
    }
    work = [(layers_that_break, (breaks,))]
    work += [
        (obstacle_with, given)
        for given in (({}, True), ({}, False), ({"offload_group_size": 2}, True))
    ]
    found, none, unknown_layer, prefetching = jobs.run(work, "sm_86")
    assert found == breaks
    assert none is None
    assert unknown_layer == "vLLM does not break a graph for Identity."
    assert "--offload-group-size" in prefetching


def on_a_cpu(folder):
    checkpoints.save_hollow(folder, MOE, checkpoints.CONFIGS["moe"])
    rehearse.configure(folder, MOE, host_experts=2)


def test_the_cpu_engine_refuses_the_option():
    (result,) = jobs.run([(on_a_cpu, ())])
    assert result["failed"].startswith("AnycardError: --host-experts moves experts from a GPU")


def streaming_trial(folder, misreads):
    from anycard_engine.lowering.experts.host import trials

    checkpoints.save(folder, *checkpoints.generate(MOE)[:2])
    model, config = rehearse.load(folder, MOE, host_experts=2)
    if misreads:  # As if the panels were rows already.
        packed.copy_from_panels = lambda by_row, panels: by_row.copy_(panels)
    trials.run(model, config)
    return {}


def trial_with_absent_experts(_folder, follows_the_map):
    from runner import vendor_ops
    from runner.worker import install
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.v1.worker.workspace import init_workspace_manager

    from anycard_engine.selftest.trial import Trial
    from anycard_engine.verify import measure, report, worker
    from rehearsal import stand_in

    install()
    if not follows_the_map:
        sort = torch.ops._moe_C.moe_align_block_size
        torch.ops._moe_C.moe_align_block_size = lambda ids, *rest: sort(ids % 2, *rest)
        torch.ops._moe_C.moe_sum = lambda parts, out, *_: vendor_ops.moe_sum(parts, out)
    stand_in.join(MOE, 0, 0)
    cpu, measure.join_alone = torch.device("cpu"), lambda _: None
    init_workspace_manager(cpu)
    layout = next(one for one in report.LAYOUTS if one.group == 128)
    with set_current_vllm_config(VllmConfig()):
        return worker.attempt(Trial("MarlinExperts", layout, "float16", mapped=True), cpu)


def test_the_trials_pass_what_is_right_and_catch_what_is_not():
    work = [(streaming_trial, (misreads,)) for misreads in (False, True)]
    work += [(trial_with_absent_experts, (follows,)) for follows in (True, False)]
    sound, misread, follows, ignores = jobs.run(work, "sm_86")
    assert sound == {}
    assert misread["failed"].startswith("AnycardError: the card and the CPU differ by")
    assert (follows.result, ignores.result) == ("right", "wrong"), (follows, ignores)
