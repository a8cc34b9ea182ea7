"""Layers whose experts are split between a card and the host: every format, under stand-ins."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from rehearsal import rehearse, split_layers
from support import cases, checkpoints, jobs, models
from support.cases import ASYMMETRIC, CT, EIGHT, FLOATS, GGUF, NAMED
from support.checkpoints import Case
from support.packers import Layout

HOST = "HostExperts/CPUPacked"
OURS = "PortableTritonExperts"
TOLERANCE = 0.02  # Of the output's norm, as on the CPU alone.
GPT_OSS = FLOATS["MXFP4, gpt-oss"]
# The card, the checkpoint, how many of its four experts are on the host, and the card's kernel.
SPLITS = {
    "AWQ": ("sm_120", NAMED["AWQ experts"], 3, "MarlinExperts"),
    "AWQ, expert parallel": ("sm_120", NAMED["AWQ experts, expert parallel"], 2, "MarlinExperts"),
    "act-order, 2 ranks": ("sm_120", NAMED["GPTQ experts, act-order, 2 ranks"], 2, OURS),
    "3 bits": ("sm_120", Case("gptq", "moe", Layout(bits=3)), 2, "HummingExperts"),
    "FP8 by block": ("sm_120", FLOATS["FP8 by block, experts"], 2, "TritonFp8BlockExperts"),
    "NVFP4": ("sm_120", FLOATS["NVFP4 W4A4, modelopt experts"], 1, "MarlinNvFp4Experts"),
    "gpt-oss, padded on the card": ("sm_120", GPT_OSS, 2, "MarlinGptOssExperts"),
    "no gate": ("sm_120", Case("modelopt-nvfp4", "nemotron"), 2, "MarlinNvFp4Experts"),
    "sym_int4": ("bmg", NAMED["sym_int4 experts"], 2, "XPUExperts"),
    "MXFP4": ("bmg", FLOATS["MXFP4 W4A16, experts"], 2, "XPUMxFp4Experts"),
    "gpt-oss, 2 ranks": ("bmg", replace(GPT_OSS, tp=2), 2, "XPUGptOssExperts"),
    "GGUF Q4_0": ("bmg", GGUF["GGUF Q4_0 and Q8_0, experts"], 2, "XPUExperts"),
    "GGUF IQ, 2 ranks": ("bmg", replace(GGUF["GGUF Q3_K, IQ4 and IQ2, experts"], tp=2), 3, OURS),
    "GGUF gpt-oss": ("gfx1201", GGUF["GGUF MXFP4 and Q8_0, gpt-oss"], 2, OURS),
    "channel-wise, all": ("gfx1201", NAMED["GPTQ experts, channel-wise"], 99, None),
    "W8A8": ("gfx1201", cases.W8A8["experts"], 2, OURS),
    "GELU, stacked": ("gfx1201", Case("ct-stacked", "gemma4_moe", Layout(group=32)), 2, OURS),
    "2 stages": ("gfx1201", Case("awq", "moe", ASYMMETRIC, pp=2), 2, OURS),
    "experts of 4, 8 and 16 bits": (
        "gfx1201", Case(CT, "moe", overrides=((r"experts\.2\.", EIGHT), (r"experts\.3\.up", None))), 3, OURS,
    ),
}  # fmt: skip
TWO_DEVICES = {
    "integers": NAMED["GPTQ experts, act-order, 2 ranks"],
    "gpt-oss": GPT_OSS,
    "GGUF": GGUF["GGUF Q3_K, IQ4 and IQ2, experts"],
}
MOE = Case("gptq", "moe")
REFUSED = {
    "has no experts": (Case("gptq"), {}),
    "add --quantization sym_int4": (Case("plain", "moe"), {}),
    "groups of 32 or more": (replace(MOE, layout=Layout(group=16)), {}),
    "--enable-lora": (MOE, {"enable_lora": True}),
    "--data-parallel-size": (MOE, {"data_parallel_size": 2}),
}
STREAMS_FROM = 40
DAMAGED = "model.layers.1.mlp.experts.3.down_proj.weight"


def with_options(folder, case, options):
    return rehearse.rehearse(folder, case, **options)


def on_two_devices(folder, case):
    options = {"host_experts": 3, "stream_experts_from": STREAMS_FROM}
    steps = (1, STREAMS_FROM - 1, STREAMS_FROM)
    return split_layers.steps_on_two_devices(folder, replace(case, tp=1), steps, **options)


def with_nan_on_the_host(folder):
    case = FLOATS["FP8 by block, experts"]
    config, stored, _ = checkpoints.generate(case)
    stored[DAMAGED].view(torch.uint8)[-1, -1] = 0x7F
    rehearse.load(checkpoints.save(folder, config, stored), case, host_experts=1)
    return {}


@cache
def rehearsed(card):
    work = {
        name: (with_options, (case, {"host_experts": on_host}))
        for name, (home, case, on_host, _) in SPLITS.items()
        if home == card
    }
    if card == "gfx1201":
        work[DAMAGED] = with_nan_on_the_host, ()
        work |= {(name, 2): (on_two_devices, (case,)) for name, case in TWO_DEVICES.items()}
        work |= {
            words: (with_options, (case, options | {"host_experts": 2}))
            for words, (case, options) in REFUSED.items()
        }
    return dict(zip(work, jobs.run(list(work.values()), card), strict=True))


@pytest.mark.parametrize("name", SPLITS)
def test_the_layer_is_right_with_the_cpu_computing_and_with_streaming(name):
    card, _, _, kernel = SPLITS[name]
    result = rehearsed(card)[name]
    assert result.get("traceback") is None
    assert result["error"] < TOLERANCE, result["worst"]
    assert set(result["kernels"]["experts"]) - {"HostExperts/matmul"} == {HOST, kernel} - {None}
    assert result["written_weights"] == result["weights"], "each weight is written once"


@pytest.mark.parametrize("name", TWO_DEVICES)
def test_with_the_pools_on_two_devices_only_a_streamed_step_sends_weights(name):
    result = rehearsed("gfx1201")[name, 2]
    assert result.get("traceback") is None
    assert result["devices"] == {"meta"}
    answers = 2 * models.TINY["hidden_size"] * models.TINY["num_hidden_layers"]
    longest = STREAMS_FROM - 1
    sent = {1: answers, longest: longest * answers, STREAMS_FROM: result["host_bytes"]}
    assert result["sent"] == sent


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_split_is_refused(words):
    failure = rehearsed("gfx1201")[words].get("failed", "")
    assert failure.startswith("AnycardError") and words in failure


def test_a_nan_among_the_hosts_fp8_codes_is_refused():
    failure = rehearsed("gfx1201")[DAMAGED].get("failed", "")
    assert f"the tensor {DAMAGED}" in failure and "holds NaN" in failure
