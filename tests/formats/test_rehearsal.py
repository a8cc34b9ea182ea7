"""The real engine, building and loading under a stand-in for each card."""

import os
from collections import Counter
from functools import cache

import pytest

from rehearsal import rehearse
from support import cases, checkpoints, evidence, foresight, jobs, models
from support.cases import CARDS
from support.checkpoints import Case

THOROUGH = os.environ.get("THOROUGH") == "1"
GENERATED = cases.generated(random_count=200 if THOROUGH else 20)
# The NVIDIA stand-ins share one list of integer kernels, so one of them can stand for the others.
NOT_AT_FULL_SIZE = {"cpu"} if THOROUGH else {"cpu", "sm_86", "sm_100"}
TUNED_LINEAR = {
    "bmg": {"XPUwNa16"},
    "gfx1100": {"RDNA3W4A16", "RDNAHybridW4A16"},
    "gfx1201": {"RDNAHybridW4A16"},
    **{card: {"Marlin", "Humming"} for card in ("sm_86", "sm_100", "sm_120")},
    "cpu": {"CPUPacked"},
}
NOT_ALL_TUNED = {*cases.FLOATS.values(), *cases.GGUF.values()}
MIXED = Case("modelopt-nvfp4-a16", overrides=(("attn", "modelopt-fp8"),), head=True)
# The model, how it is stored, and its kernels on sm_120.
FULL_SIZE_FLOATS = {
    "block FP8 experts": ("Qwen3-Coder-30B-A3B", Case("fp8-block", tp=2), "CutlassFp8Block TritonFp8BlockExperts"),
    "FP8 by channel": ("Mistral-Small-3.1-24B", Case("ct-fp8"), "CutlassFP8"),
    "modelopt NVFP4 experts": ("Gemma-4-26B-A4B", Case("modelopt-nvfp4", tp=2),
                               "FlashInferCutlassNvFp4 FlashInferNvFp4Experts"),
    "modelopt mixed": ("Qwen3.5-27B", MIXED, "CutlassFP8 MarlinNvFp4"),
    "compressed-tensors NVFP4": ("Qwen3.5-27B", Case("ct-nvfp4", tp=2), "FlashInferCutlassNvFp4"),
    "MXFP4": ("Qwen3-Coder-30B-A3B", Case("quark-mxfp4"), "FlashInferMxFp4 CutlassMxFp4Experts"),
    "Quark INT4": ("DeepSeek-R1-Distill-Qwen-32B", Case("quark-int4", tp=2), "Marlin"),
    "W8A8": ("DeepSeek-R1-Distill-Qwen-14B", Case("quark-int8"), "Marlin"),
    "stacked experts": ("Gemma-4-26B-A4B", Case("ct-stacked"), "Marlin MarlinExperts"),
    "gpt-oss": ("gpt-oss-20b", Case("gpt-oss", tp=2), "MarlinGptOssExperts"),
}  # fmt: skip


@cache
def rehearsed(card):
    """Every generated and named case of `card`, with its result."""
    own = [*(case for home, case in GENERATED if home == card), *cases.W8A8.values()]
    work = {case: (rehearse.rehearse, (case,)) for case in own}
    results = dict(zip(work, jobs.run(list(work.values()), card), strict=True))
    return results | {evidence.CASES[name]: got for name, got in evidence.rehearsed(card).items()}


def check_load(result):
    assert result.get("traceback") is None
    assert result["written_weights"] == result["weights"], "each weight is written once"
    assert result["resident_bytes"] <= 1.10 * result["allowed_bytes"]


def check_foresight(folder, case, card, result):
    verdict = foresight.judge(folder, case, card)
    assert verdict.ok, verdict.findings[0]
    kernels = {kernel for names in result["kernels"].values() for kernel in names}
    assert {kind.kernel for kind in verdict.layers} - {"matmul", "lookup"} == kernels
    held = [rank["bytes"] for rank in result["ranks"]]
    assert [rank.weights for rank in verdict.memory[-len(held) :]] == pytest.approx(held, rel=0.01)
    return verdict


@pytest.mark.parametrize(
    ("card", "case"),
    GENERATED + [(card, case) for card in CARDS for case in evidence.CASES.values()],
    ids=lambda value: value if isinstance(value, str) else value.format,
)
def test_case(card, case, tmp_path):
    result = rehearsed(card)[case]
    check_load(result)
    assert result["error"] < rehearse.tolerance(card, case), result["worst"]
    assert not evidence.rounds_inputs_unasked(result, case)
    if card != "cpu" and case in evidence.CASES.values():
        assert result["sent_bytes"] <= result["most_sent_bytes"]

    if case.layout.group in (64, 128) and case.tp < 4 and case not in NOT_ALL_TUNED:
        assert set(result["kernels"]["linear"]) <= TUNED_LINEAR[card]
    # `check`, with no engine, foresees what vLLM's own checks then allow.
    if case in cases.GGUF.values():
        checkpoints.save(tmp_path, *checkpoints.generate(case)[:2])
    else:
        checkpoints.save_hollow(tmp_path, case, models.CONFIGS[case.model])
    verdict = check_foresight(tmp_path, case, card, result)
    assert foresight.slow_kernels(verdict) == rehearse.slow_kernels(result)
    first_ranks = Counter()
    for rank in result["ranks"][:: case.tp]:
        first_ranks.update(rank["plans"])
    planned = {(kind.layout, kind.rewrites, kind.kernel): kind.bytes for kind in verdict.layers}
    assert {key: planned.get(key) for key in first_ranks if key[2] != "matmul"} == {
        key: size for key, size in first_ranks.items() if key[2] != "matmul"
    }


@pytest.mark.parametrize(("card", "name"), [(c, name) for c in CARDS for name in cases.W8A8])
def test_w8a8_keeps_its_activations_only_on_a_tuned_kernel(card, name, tmp_path):
    case = cases.W8A8[name]
    result = rehearsed(card)[case]
    check_load(result)
    assert result["error"] < rehearse.tolerance(card), result["worst"]
    has_cutlass = card == "sm_86"
    assert set(result["kernels"]["linear"]) <= (
        {"CutlassInt8"} if has_cutlass else TUNED_LINEAR[card]
    )
    assert result["rounded"] == ({8} if has_cutlass else set())

    checkpoints.save(tmp_path, *checkpoints.generate(case)[:2])
    verdict = check_foresight(tmp_path, case, card, result)
    assert foresight.slow_kernels(verdict) == rehearse.slow_kernels(result)


@cache
def at_full_size(card):
    work = [
        (rehearse.rehearse_hollow, (c, models.FULL_SIZE[n])) for n, c in cases.FULL_SIZE.items()
    ]
    return dict(zip(cases.FULL_SIZE, jobs.run(work, card), strict=True))


@pytest.fixture(scope="module")
def hollow_folder(tmp_path_factory):
    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp("hollow")
        checkpoints.save_hollow(folder, cases.FULL_SIZE[name], models.FULL_SIZE[name])
        return folder

    return saved


@pytest.mark.parametrize("card", [card for card in CARDS if card not in NOT_AT_FULL_SIZE])
@pytest.mark.parametrize("name", cases.FULL_SIZE)
def test_full_size_on_a_reconstructed_config(card, name, hollow_folder):
    result, config = at_full_size(card)[name], models.FULL_SIZE[name]
    check_load(result)
    assert set(result["kernels"]["linear"]) <= TUNED_LINEAR[card]
    assert len(result["layers"]) >= 3 * config.get("text_config", config)["num_hidden_layers"]
    assert not [layer for layer in result["layers"] if "vis" in layer]
    if "experts" in result["kernels"] and card.startswith("sm_"):
        assert result["kernels"]["experts"] == ["MarlinExperts"]
    check_foresight(hollow_folder(name), cases.FULL_SIZE[name], card, result)


def _full_size_float(name):
    """Every width is real. Unless THOROUGH is set, there are only a few layers."""
    model, case, _ = FULL_SIZE_FLOATS[name]
    config = (models.FULL_SIZE | models.FULL_SIZE_FLOATS)[model]
    if THOROUGH:
        return case, config
    if "text_config" in config:
        return case, config | {"text_config": config["text_config"] | {"num_hidden_layers": 4}}
    if config["model_type"] == "gemma4_text":
        config = config | {"layer_types": ["sliding_attention", "full_attention"]}
    return case, config | {"num_hidden_layers": 2}


@cache
def floats_at_full_size(card):
    work = [(rehearse.rehearse_hollow, _full_size_float(name)) for name in FULL_SIZE_FLOATS]
    return dict(zip(FULL_SIZE_FLOATS, jobs.run(work, card), strict=True))


@pytest.mark.parametrize("card", CARDS[:-1] if THOROUGH else ["bmg", "gfx1201", "sm_120"])
@pytest.mark.parametrize("name", FULL_SIZE_FLOATS)
def test_floats_at_full_size(card, name, tmp_path):
    result, (case, config) = floats_at_full_size(card)[name], _full_size_float(name)
    check_load(result)
    if card == "sm_120":
        kernels = {kernel for names in result["kernels"].values() for kernel in names}
        assert kernels == set(FULL_SIZE_FLOATS[name][2].split())
    checkpoints.save_hollow(tmp_path, case, config)
    check_foresight(tmp_path, case, card, result)


@pytest.mark.parametrize("name", ["Qwen3-235B-A22B", "Mistral-Small-3.1-24B", "Gemma-4-31B"])
def test_the_plan_keys_the_compile_cache_of_an_inner_model_too(name):
    [on_arc], [on_nvidia] = (at_full_size(card)[name]["compile_keys"] for card in ("bmg", "sm_120"))
    assert on_arc and on_nvidia and on_arc != on_nvidia


def test_the_table_of_formats_is_current():
    written = evidence.TABLE.search(evidence.PAGE.read_text())[0]
    assert evidence.comparable(written) == evidence.comparable(evidence.table()), (
        "run `make generate`"
    )
