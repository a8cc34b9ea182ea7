"""The real engine takes the settings that `check` chooses, under each vendor's stand-in."""

import json
import os
import shlex

import pytest

from anycard import api
from anycard.check import needs
from anycard.serve.up import drafting
from rehearsal import chosen_settings
from support import cases, hollow, hybrids, jobs
from support.checkpoints import Case

CARDS = {"rtx-3090": "sm_86", "rx-7900-xtx": "gfx1100", "arc-pro-b60": "bmg"}
OFFLOAD = ["--cpu-offload-gb", "1", "--cpu-offload-params", "embed_tokens"]
PIXELS_PER_TOKEN = 32 * 32
thorough = pytest.mark.skipif(not os.environ.get("THOROUGH"), reason="THOROUGH=1 runs it")
LAUNCHES = [
    *((card, "plain") for card in CARDS),
    ("rx-7900-xtx", "mtp"),  # The drafter borrows a table that is in the host's RAM.
    *(pytest.param(card, "mtp", marks=thorough) for card in ("rtx-3090", "arc-pro-b60")),
]


@pytest.mark.parametrize(("card", "launch"), LAUNCHES)
def test_a_hybrid_27b_starts_with_32k_tokens_on_24_gb(card, launch, tmp_path):
    checkpoint = hybrids.qwen_27b(mtp=launch == "mtp")
    args = {drafting.OPTION: drafting.MTP} if launch == "mtp" else {}
    verdict = api.check(hollow.save(tmp_path, *checkpoint), card, vllm_args=args, ram_gib=64)
    words, memory = shlex.split(needs.as_words(args | verdict.needs)), verdict.memory[0]
    (real,) = jobs.run([(chosen_settings.start, (checkpoint, words, memory.kv_cache))], CARDS[card])
    assert "failed" not in real, real["traceback"]
    assert real["context"] >= 32768
    assert real["on_card"] == pytest.approx(memory.weights, rel=0.01)
    assert bool(real["in_host"]) == ("cpu-offload-params" in verdict.needs)
    assert real["blocks"] >= real["requests"]  # A graph is captured with a state for each request.
    budget = json.loads(verdict.needs.get("mm-processor-kwargs", "{}"))
    pixels = budget.get("max_pixels", 16 << 20)
    assert real["image_tokens"] == pytest.approx(pixels / PIXELS_PER_TOKEN, rel=0.03)


SMALL_CARDS = {"arc-b580": "bmg", "rx-9070-xt": "gfx1201", "rtx-5060-ti": "sm_120"}


@pytest.mark.parametrize(
    "card",
    ["rtx-5060-ti", *(pytest.param(one, marks=thorough) for one in ("arc-b580", "rx-9070-xt"))],
)
def test_a_35b_moe_starts_with_its_experts_in_two_pools(card, tmp_path):
    checkpoint = hybrids.qwen_35b()
    verdict = api.check(hollow.save(tmp_path, *checkpoint), card, ram_gib=64)
    words, memory = shlex.split(needs.as_words(verdict.needs)), verdict.memory[0]
    job = chosen_settings.start, (checkpoint, words, memory.kv_cache)
    (real,) = jobs.run([job], SMALL_CARDS[card])
    assert "failed" not in real, real["traceback"]
    assert 0 < int(verdict.needs["host-experts"]) < 256
    assert real["on_card"] == pytest.approx(verdict.weights_bytes_per_gpu, rel=0.01)
    assert real["in_host"] == pytest.approx(verdict.host_bytes, rel=0.01)
    assert real["staging"] == pytest.approx(2 * verdict.plans[0].host_bytes / 40, rel=0.01)
    planned = {(kind.layout, kind.rewrites, kind.kernel): kind.bytes for kind in verdict.layers}
    assert real["plans"].items() <= planned.items()
    assert (real["context"], real["graphs"]) == (32768, "PIECEWISE")
    assert real["blocks"] >= real["requests"]


def test_only_a_table_that_is_not_the_head_moves_to_the_host():
    asked = {
        "plain": (Case("gptq"), OFFLOAD),
        "packed": (cases.GGUF["GGUF Q4_0 and Q8_0, experts"], OFFLOAD),
        "tied": (Case("gptq", "tied"), OFFLOAD),
        "packed and tied": (Case("gguf Q4_0", "tied"), OFFLOAD),
        "not asked": (Case("gptq"), [*OFFLOAD[:3], "experts"]),
    }
    results = jobs.run([(chosen_settings.tables_moved, job) for job in asked.values()], "sm_86")
    assert not [result["traceback"] for result in results if "failed" in result]
    moved = {name: result["moved"] for name, result in zip(asked, results, strict=True)}
    assert moved.pop("plain") == {"model.embed_tokens.weight": 512 * 256 * 2}
    packed = moved.pop("packed")
    assert packed and all(name.startswith("model.embed_tokens.") for name in packed)
    assert not any(moved.values())
