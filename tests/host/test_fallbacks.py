"""Slow fallbacks are named, and the advice that comes with them holds on each card."""

import re
from collections import Counter
from dataclasses import replace

import pytest

from anycard.check import verdict
from anycard.checkpoint import reader
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.hardware import catalog
from anycard.plan import card_kernels, experts, fallbacks, linear
from support import hollow, models

FAMILIES = sorted({arch.kernels for arch in catalog.architectures().values()})
ADVICE = re.compile(r"([\w ]+) takes (symmetric )?4-bit weights in groups of 128")


def linear_kernel(card, stored):
    return linear.plan([linear.Part("m", stored, stored.rows)], card).runs[0].gemm.kernel


def experts_kernel(card, stored):
    matrices = Counter((role, stored) for role in ("gate", "up", "down"))
    return experts.plan(matrices, card).down.kernel


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kernel_for", [linear_kernel, experts_kernel])
def test_following_the_advice_leaves_the_fallback(family, kernel_for):
    card = card_kernels.card(family)

    def fallback(group, symmetric):
        kernel = kernel_for(card, WeightLayout("gptq", 2048, 2048, 4, group, symmetric))
        return kernel, fallbacks.of(kernel, card)

    advice = fallback(16, symmetric=True)[1].advice
    (kernel, if_symmetric), (_, if_not) = fallback(128, True), fallback(128, False)
    if advised := ADVICE.match(advice):
        assert kernel in advised[1].split(" or ")
        assert if_symmetric is None
        assert bool(if_not) == bool(advised[2]), "it asks for symmetry exactly where that matters"
    else:
        assert "no tuned kernel" in advice
        assert if_symmetric and if_not


@pytest.mark.parametrize(
    ("family", "kernel", "how", "tuned"),
    [
        ("sm_120", "Exllama", "generic", "Marlin"),
        ("sm_120", "Conch", "generic", "Marlin"),
        ("gfx1201", "TritonW4A16", "generic", "RDNAHybridW4A16"),
        ("bmg", "ExpertLoop/XPUwNa16", "one expert at a time", "XPUExperts"),
        ("bmg", "PortableTritonExperts/matmul", "portable", "XPUExperts"),
        ("cpu", "ExpertLoop/CPUWNA16", "generic", "CPUPacked"),
        ("cpu", "ExpertLoop/TileDequant", "a tile at a time", "CPUPacked"),
    ],
)
def test_fallbacks_that_only_the_engine_reaches(family, kernel, how, tuned):
    found = fallbacks.of(kernel, card_kernels.card(family))
    assert how in found.how
    assert found.advice.startswith(f"{tuned} takes")


@pytest.mark.parametrize("kernel", ["ExpertLoop/CPUPacked", "Machete", "matmul"])
def test_other_kernels_are_not_called_slow(kernel):
    assert fallbacks.of(kernel, card_kernels.card("cpu")) is None


@pytest.mark.parametrize(
    ("card", "format_name", "args", "kernel", "notes"),
    [
        ("r9700", "gptq", {}, "PortableTritonExperts", ["untimed-kernel"]),
        ("r9700", "gptq", {"moe-backend": "triton"}, "TritonExperts", ["slow-kernel"]),
        ("r9700", "gptq", {"enable-lora": True}, "TritonExperts", ["slow-kernel"]),
        ("r9700", "fp8", {}, "TritonFp8Experts", []),
        ("arc-pro-b60", "gptq", {}, "XPUExperts", []),
    ],
)
def test_what_check_says_of_experts(card, format_name, args, kernel, notes, tmp_path):
    folder = hollow.write(tmp_path, models.FULL_SIZE["Qwen3-Coder-30B-A3B"], format_name)
    found = verdict.judge(reader.load(str(folder)), [catalog.gpu_named(card)] * 2, args)
    assert kernel in {kind.kernel for kind in found.layers}
    said = [(f.code, f.severity) for f in found.findings if f.code.endswith("-kernel")]
    assert said == [(code, "note") for code in notes]


@pytest.mark.parametrize(
    ("family", "bits", "group", "symmetric", "is_slow"),
    [
        ("gfx1201", 8, 32, True, False),
        ("gfx1201", 4, 8, True, True),
        ("bmg", 4, 16, False, False),
        ("bmg", 4, 16, True, True),  # Intel's kernel would take it in larger groups.
        ("sm_120", 8, 128, False, True),
    ],
)
def test_where_our_experts_are_still_a_fallback(family, bits, group, symmetric, is_slow):
    card, stored = (
        card_kernels.card(family),
        WeightLayout("gptq", 2048, 2048, bits, group, symmetric),
    )
    ours = card_kernels.named(experts_kernel(card, stored))
    assert ours.ours and bool(fallbacks.find(ours, ours, card, (), stored)) == is_slow


FP8 = WeightLayout("fp8", 2048, 2048, 8, 2048, encoding="fp8")
MXFP4 = replace(FP8, packing="mxfp4", encoding="mxfp4", bits=4, group=32)
FLOATS = [
    *(replace(FP8, row_block=rows) for rows in (0, 1)),
    *(replace(FP8, row_block=side, group=side) for side in (64, 128)),
    replace(FP8, packing="mxfp8", encoding="mxfp8", group=32),
    replace(FP8, packing="nvfp4", encoding="nvfp4", bits=4, group=16),
    MXFP4,
]


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"cpu"}))
@pytest.mark.parametrize("kernel_for", [linear_kernel, experts_kernel])
@pytest.mark.parametrize("quantized_inputs", [False, True])
def test_the_advice_for_floats_names_a_kernel_only_if_one_takes_them(
    family, kernel_for, quantized_inputs
):
    card = card_kernels.card(family)
    ours = card.linear[-1] if kernel_for is linear_kernel else card.experts[-1]
    for layout in FLOATS:
        stored = replace(layout, quantized_inputs=quantized_inputs)
        advice = fallbacks.find(ours, ours if ours.for_experts else None, card, (), stored).advice
        planned = card_kernels.named(kernel_for(card, stored))
        assert quantized_inputs or not planned.quantizes_inputs
        if planned.ours:
            assert "no tuned kernel" in advice, stored
        else:
            assert planned.name in advice.partition(" takes ")[0].split(" or "), stored


def test_the_advice_says_when_a_kernel_needs_bfloat16():
    card = card_kernels.card("sm_86")
    kernel = card_kernels.named(linear_kernel(card.for_dtype("float16"), MXFP4))
    assert "the dtype is bfloat16" in fallbacks.find(kernel, None, card, (), MXFP4).advice
    assert linear_kernel(card.for_dtype("bfloat16"), MXFP4) == "MarlinMxFp4"
