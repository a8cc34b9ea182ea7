"""The exact kernel that the real engine gives each format, under a stand-in for each card."""

from functools import cache

import pytest

from rehearsal import nvfp4_scales, rehearse, trials
from support import cases, checkpoints, evidence, foresight, jobs, models
from support.cases import ASYMMETRIC, CT
from support.checkpoints import Case
from support.packers import Layout

# By default, 4 bits in groups of 128. Some of AWQ's zero points are 0, which RDNA3Experts cannot
# read as is.
CASES = {
    "GPTQ": Case("gptq", "moe"),
    "AWQ": Case("awq", "moe", ASYMMETRIC),
    "g32": Case(CT, "moe", Layout(group=32)),
    "2-bit": Case("gptq", "moe", Layout(bits=2, group=64, symmetric=False)),
    "3-bit": Case("gptq", "moe", Layout(bits=3)),
    "5-bit": Case(CT, "moe", Layout(bits=5, symmetric=False)),
    "6-bit": Case(CT, "moe", Layout(bits=6, group=32)),
}
ROUTES = [
    # card      format   linear             experts                  logged as slow
    ("bmg",     "GPTQ",  "XPUwNa16",        "XPUExperts",            False),
    ("bmg",     "AWQ",   "XPUwNa16",        "PortableTritonExperts", False),
    ("gfx1100", "GPTQ",  "RDNA3W4A16",      "RDNA3Experts",          False),
    ("gfx1100", "AWQ",   "RDNAHybridW4A16", "RDNA3Experts",          False),
    ("gfx1201", "GPTQ",  "RDNAHybridW4A16", "PortableTritonExperts", False),
    ("gfx1201", "AWQ",   "RDNAHybridW4A16", "PortableTritonExperts", False),
    ("sm_120",  "GPTQ",  "Marlin",          "MarlinExperts",         False),
    ("sm_120",  "AWQ",   "Marlin",          "MarlinExperts",         False),
    ("sm_120",  "2-bit", "Humming",         "HummingExperts",        False),
    ("sm_120",  "3-bit", "Humming",         "HummingExperts",        False),
    ("sm_120",  "5-bit", "Humming",         "HummingExperts",        False),
    ("sm_120",  "6-bit", "Humming",         "HummingExperts",        False),
    ("sm_90",   "GPTQ",  "Machete",         "HummingExperts",        False),
    ("sm_90",   "AWQ",   "Machete",         "MarlinExperts",         False),
    ("sm_90",   "g32",   "Humming",         "HummingExperts",        False),
    ("sm_90",   "3-bit", "Humming",         "HummingExperts",        False),
]  # fmt: skip
OFF_THE_RDNA3_KERNEL = {
    "by option": (trials.with_options, (CASES["AWQ"], {"moe_backend": "triton"})),
    "by fault": (trials.with_faulty_kernels, (CASES["AWQ"], ["RDNA3Experts"])),
}


@cache
def rehearsed(card):
    work = {name: (rehearse.rehearse, (CASES[name],)) for home, name, *_ in ROUTES if home == card}
    work |= OFF_THE_RDNA3_KERNEL if card == "gfx1100" else {}
    return dict(zip(work, jobs.run(work.values(), card), strict=True))


@pytest.mark.parametrize(("card", "name", "linear", "experts", "is_slow"), ROUTES)
def test_route(card, name, linear, experts, is_slow, tmp_path):
    result, case = rehearsed(card)[name], CASES[name]
    assert result.get("traceback") is None
    assert result["kernels"] == {"linear": [linear], "experts": [experts]}
    assert result["error"] < rehearse.TOLERANCE, result["worst"]

    checkpoints.save_hollow(tmp_path, case, models.CONFIGS[case.model])
    verdict = foresight.judge(tmp_path, case, card)
    assert verdict.memory[0].weights == pytest.approx(result["ranks"][0]["bytes"], rel=0.01)
    assert not [layer for layer in verdict.plans[0].layers if layer.has_rewrite("widen")]
    noted = foresight.slow_kernels(verdict)
    assert rehearse.slow_kernels(result) == noted == ({experts} if is_slow else set())
    is_untimed = "untimed-kernel" in [finding.code for finding in verdict.findings]
    assert is_untimed == (experts == "PortableTritonExperts")


@pytest.mark.parametrize("why", OFF_THE_RDNA3_KERNEL)
def test_awq_experts_keep_their_zero_points_off_the_rdna3_kernel(why):
    result = rehearsed("gfx1100")[why]
    assert result.get("traceback") is None
    assert result["kernels"]["experts"] == ["TritonExperts"]
    assert result["error"] < rehearse.TOLERANCE
    [warning] = result["warnings"]
    assert warning.startswith("TritonExperts is a slow fallback")
    assert ("RDNA3Experts failed a trial" in warning) == (why == "by fault")


FLOAT_CASES = [
    "FP8 by channel, experts",
    "FP8 by block, experts",
    "NVFP4 W4A4, modelopt experts",
    "MXFP4 W4A16, experts",
    "MXFP4, gpt-oss",
]
OURS = "PortableTriton PortableTritonExperts"
MARLIN_FP8, MARLIN_NV = "MarlinFP8 MarlinFp8Experts", "MarlinNvFp4 MarlinNvFp4Experts"
MARLIN_MX = "MarlinMxFp4 MarlinMxFp4Experts"
# The linear kernel and then that of the experts, for each of those cases.
FLOAT_ROUTES = {
    "bmg": ["XPUW8A16FP8 PortableTritonExperts", "XPUFp8Block XPUFp8BlockExperts", OURS,
            "PortableTriton XPUMxFp4Experts", "XPUGptOssExperts"],
    "gfx1100": [OURS, OURS, OURS, OURS, "OAITritonExperts"],
    "gfx1201": ["RowWiseTorchFP8 TritonFp8Experts", "TritonFp8Block TritonFp8BlockExperts", OURS,
                OURS, "OAITritonExperts"],
    "sm_86": [MARLIN_FP8, MARLIN_FP8, MARLIN_NV, MARLIN_MX, "MarlinGptOssExperts"],
    "sm_89": ["CutlassFP8 TritonFp8Experts", "MarlinFP8 TritonFp8BlockExperts", MARLIN_NV,
              MARLIN_MX, "MarlinGptOssExperts"],
    "sm_90": ["CutlassFP8 CutlassFp8Experts", "CutlassFp8Block TritonFp8BlockExperts", MARLIN_NV,
              MARLIN_MX, "OAITritonExperts"],
    "sm_100": ["CutlassFP8 CutlassFp8Experts", "CutlassFp8Block TrtLlmFp8BlockExperts",
               "FlashInferCuteDslNvFp4 TrtLlmNvFp4Experts", MARLIN_MX, "TrtLlmGptOssExperts"],
    "sm_120": ["CutlassFP8 TritonFp8Experts", "CutlassFp8Block TritonFp8BlockExperts",
               "FlashInferCutlassNvFp4 FlashInferNvFp4Experts", MARLIN_MX, "MarlinGptOssExperts"],
}  # fmt: skip


def kernels_in(result):
    assert result.get("traceback") is None
    assert result["error"] < 0.02, result["worst"]
    return " ".join([*result["kernels"].get("linear", []), *result["kernels"].get("experts", [])])


@pytest.mark.parametrize("card", FLOAT_ROUTES)
def test_routes_of_floats(card, tmp_path):
    if card in cases.CARDS:
        results = [evidence.rehearsed(card)[name] for name in FLOAT_CASES]
    else:
        results = jobs.run([(rehearse.rehearse, (cases.FLOATS[n],)) for n in FLOAT_CASES], card)
    assert list(map(kernels_in, results)) == FLOAT_ROUTES[card]
    for name, result in zip(FLOAT_CASES, results, strict=True):
        case = cases.FLOATS[name]
        checkpoints.save_hollow(tmp_path, case, models.CONFIGS[case.model])
        verdict = foresight.judge(tmp_path, case, card)
        foreseen = {kind.kernel for kind in verdict.layers} - {"matmul", "lookup"}
        assert foreseen == set(kernels_in(result).split())
        assert verdict.memory[0].weights == pytest.approx(result["ranks"][0]["bytes"], rel=0.01)


NVFP4, W4A4 = nvfp4_scales.EXPERTS, "FlashInferCutlassNvFp4 FlashInferNvFp4Experts"
CUTLASS = "CutlassNvFp4 CutlassNvFp4Experts"
# On sm_120: the job, its arguments, and the kernels that it must end on.
OTHER_ROUTES = {
    "no gate": (nvfp4_scales.with_input_scale, (Case("modelopt-nvfp4", "nemotron"), "down_proj", 8), W4A4),
    "no gate, FP8": (rehearse.rehearse, (Case("modelopt-fp8", "nemotron"),), "CutlassFP8 TritonFp8Experts"),
    "expert parallel": (rehearse.rehearse, (Case("ct-nvfp4", "moe", tp=2, expert_parallel=True),), W4A4),
    "gpt-oss, 2 ranks": (rehearse.rehearse, (Case("gpt-oss", "gpt_oss", tp=2),), "MarlinGptOssExperts"),
    "ranks split a block": (rehearse.rehearse, (Case("fp8-block", "moe", tp=2),),
                            "CutlassFP8 MarlinFP8 TritonFp8BlockExperts"),
    "MXFP4 W4A4": (rehearse.rehearse, (Case("ct-mxfp4", "moe"),), "FlashInferMxFp4 CutlassMxFp4Experts"),
    "MXFP8": (rehearse.rehearse, (Case("ct-mxfp8", "moe"),), "FlashInferCutlassMxfp8 MarlinMxFp8Experts"),
    "MXFP4 in float16": (trials.with_options, (Case("ct-mxfp4-a16"), {"dtype": "float16"}), "PortableTriton"),
    "by option": (trials.with_options, (NVFP4, {"linear_backend": "marlin", "moe_backend": "marlin"}), MARLIN_NV),
    "by one fault": (trials.with_faulty_kernels, (NVFP4, W4A4.split()), CUTLASS),
    "by every fault": (trials.with_faulty_kernels, (NVFP4, f"{W4A4} {CUTLASS} {MARLIN_NV}".split()), OURS),
    "scales far apart": (nvfp4_scales.far_apart_in_float16, (), "FlashInferCutlassNvFp4"),
    "q's input scale is small": (nvfp4_scales.with_input_scale, (nvfp4_scales.DENSE, "[qv]_proj", 0.01),
                                 "FlashInferCutlassNvFp4"),
    "gate's input scale is small": (nvfp4_scales.with_input_scale, (NVFP4, "gate_proj", 0.01), W4A4),
    "an expert was not calibrated": (nvfp4_scales.with_input_scale, (NVFP4, r"experts\.1\.", 0), W4A4),
    "a gate is all zeros": (nvfp4_scales.with_a_gate_of_zeros, (), W4A4),
    "a clamp, equal scales": (nvfp4_scales.with_a_clamp, (True,), W4A4),
}  # fmt: skip


@cache
def other_routes():
    results = jobs.run([(job, arguments) for job, arguments, _ in OTHER_ROUTES.values()], "sm_120")
    return dict(zip(OTHER_ROUTES, results, strict=True))


@pytest.mark.parametrize("name", OTHER_ROUTES)
def test_other_routes_of_floats(name):
    assert kernels_in(other_routes()[name]) == OTHER_ROUTES[name][2]


def test_nvfp4_is_clipped_if_the_only_input_scale_is_too_small():
    work = [(nvfp4_scales.with_input_scale, (nvfp4_scales.DENSE, "o_proj", 0.01))]
    [result] = jobs.run(work, "sm_120")
    assert result["error"] > 0.5 and "o_proj" in result["worst"]


def test_the_compile_cache_knows_which_layers_are_rescaled():
    [(equal, unequal)] = jobs.run([(nvfp4_scales.compile_keys, ())], "sm_120")
    assert equal != unequal


def test_clamped_experts_with_unequal_scales_are_refused_with_a_fix_that_works():
    work = [(nvfp4_scales.with_a_clamp, (False,))]
    [refused] = jobs.run(work, "sm_120")
    assert "AnycardError: gate and up have different global scales" in refused["failed"]
    names = refused["failed"].partition("VLLM_DISABLED_KERNELS=")[2].split()[0]
    [fixed] = jobs.run([(rehearse.rehearse, (NVFP4,))], "sm_120", VLLM_DISABLED_KERNELS=names)
    assert kernels_in(fixed) == "FlashInferCutlassNvFp4 PortableTritonExperts"
