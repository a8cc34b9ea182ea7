"""Drafters are lowered like any model. A wrong one leaves the output right, so its layers are run."""

import os
from functools import cache

import pytest

from rehearsal import drafting
from rehearsal.rehearse import TOLERANCE
from support import jobs
from support.cases import ASYMMETRIC, CT, EIGHT
from support.checkpoints import Case
from support.draft_pairs import Pair
from support.packers import Layout

AWQ, PLAIN = Case("awq", "llama", ASYMMETRIC), Case("plain", "llama")
ACT_ORDER = Case("gptq", "llama", Layout(act_order=True), head=True)
PACKED_TABLES = Case("gguf Q8_0")
PAIRS = {
    "MTP, quantized, with the head": Pair("mtp", Case("gptq", "qwen3_5", head=True)),
    "MTP, plain stacked experts": Pair("mtp", Case("auto-round", "qwen3_5_moe"), "stacked"),
    "EAGLE3 in act-order, on AWQ": Pair("eagle3", AWQ, ACT_ORDER),
    "a draft model in 8 bits, on AWQ": Pair("draft_model", AWQ, Case("gptq", "tied", EIGHT)),
}
CARDS = ["sm_86"]
if os.environ.get("THOROUGH") == "1":
    CARDS += ["gfx1100", "bmg"]
    PAIRS |= {
        "MTP, plain": Pair("mtp", Case("auto-round", "qwen3_5"), "plain"),
        "MTP, plain, on FP8": Pair("mtp", Case("fp8-block", "qwen3_5_moe"), "stacked"),
        "MTP, with a tower": Pair("mtp", Case(CT, "qwen3_5 with a tower", head=True)),
        "MTP, plain, with a tower": Pair(
            "mtp", Case("awq", "qwen3_5 with a tower", ASYMMETRIC), "plain"
        ),
        "MTP, tied": Pair("mtp", Case(CT, "qwen3_5 tied")),
        "MTP, nothing quantized": Pair("mtp", Case("plain", "qwen3_5"), "plain"),
        "MTP, experts": Pair("mtp", Case(CT, "qwen3_5_moe")),
        "MTP, Qwen3-Next": Pair("mtp", Case("awq", "qwen3_next", ASYMMETRIC)),
        "MTP, Qwen3-Next, plain": Pair("mtp", Case(CT, "qwen3_next"), "plain"),
        "MTP, DeepSeek": Pair("mtp", Case("gptq", "deepseek", head=True)),
        "MTP, DeepSeek, plain": Pair("mtp", Case("awq", "deepseek", ASYMMETRIC), "plain"),
        "MTP, GLM": Pair("mtp", Case(CT, "glm", head=True)),
        "MTP, GLM, plain": Pair("mtp", Case("gptq", "glm"), "plain"),
        "EAGLE in 3 bits, on 16": Pair("eagle", PLAIN, Case("gptq", "llama", Layout(bits=3))),
        "EAGLE, plain, on GGUF": Pair("eagle", PACKED_TABLES, PLAIN),
        "EAGLE3, plain, on GPTQ": Pair("eagle3", ACT_ORDER, PLAIN),
        "DFlash, on a packed head": Pair("dflash", ACT_ORDER, Case(CT, "llama")),
        "DFlash, plain, on GGUF": Pair("dflash", PACKED_TABLES, PLAIN),
        "a draft model with experts": Pair("draft_model", PLAIN, Case("awq", "moe", ASYMMETRIC)),
        "a plain draft model": Pair("draft_model", AWQ, PLAIN),
    }
MTP = PAIRS["MTP, quantized, with the head"]
OWN_TABLES = {"eagle3": {"lm_head"}, "draft_model": {"embed_tokens", "lm_head"}}


def is_plain(pair):
    return pair.drafter in ("plain", "stacked", PLAIN)


FAULTS = {
    "wrong scales": (drafting.load, (MTP, drafting.negate_some_scales)),
    "no layer": (drafting.load, (MTP, drafting.drop_the_layer)),
    "a hole": (drafting.load, (Pair("eagle3", AWQ, PLAIN), drafting.drop_a_plain_matrix)),
    "n-grams": (drafting.load_with_ngrams, (Case("gptq"), drafting.drop_a_bias)),
}


@cache
def results(card):
    work = {name: (drafting.load, (pair,)) for name, pair in PAIRS.items()}
    work |= FAULTS if card == CARDS[0] else {}
    # The checks before the load would refuse some of these, but a user can switch them off.
    found = jobs.run(list(work.values()), card, ANYCARD_CHECKPOINT_CHECK="0")
    return dict(zip(work, found, strict=True))


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("card", CARDS)
def test_a_drafter_is_lowered_and_holds_no_copy_of_its_targets_tables(card, name):
    pair, result = PAIRS[name], results(card)[name]
    assert "failed" not in result, result["traceback"]
    assert result["left to vLLM"] == []
    assert result["tables built"] == result["tables kept"] == OWN_TABLES.get(pair.method, set())
    if is_plain(pair):
        assert (result["errors"], result["key"]) == ({}, None)
        return
    assert len(result["errors"]) >= 4
    assert max(result["errors"].values()) < TOLERANCE, result["errors"]
    assert "Quantized layers of the drafter" in result["log"]


def test_each_plan_gives_the_targets_compile_cache_another_key():
    keys = [results(CARDS[0])[name]["key"] for name, pair in PAIRS.items() if not is_plain(pair)]
    assert None not in keys and len(set(keys)) == len(keys)


def test_a_planted_fault_shows_in_its_layer_alone():
    errors = results(CARDS[0])["wrong scales"]["errors"]
    wrong = [name for name, error in errors.items() if error > TOLERANCE]
    assert wrong == ["mtp.layers.0.mlp.down_proj"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("no layer", "has an MTP layer, but its files have none"),
        ("a hole", "does not fill model.layers.0.self_attn.qkv_proj.weight"),
        ("n-grams", "model.layers.0.self_attn.qkv_proj.bias"),
    ],
)
def test_missing_weights_are_refused(fault, message):
    assert message in results(CARDS[0])[fault].get("failed", "it loaded")
