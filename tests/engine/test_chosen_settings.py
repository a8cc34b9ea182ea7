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
