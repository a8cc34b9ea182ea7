"""`check` and the real engine give one answer where a config or an option contradicts the tensors."""

import os
from dataclasses import replace
from functools import cache

import pytest

from support import jobs
from support.contradictions import CONFIGS, DECODER, EVERYTHING, NOTHING, try_out
from support.contradictions import Contradiction as Checkpoint

THOROUGH = os.environ.get("THOROUGH") == "1"
CARD, CT = "gfx1201", "compressed-tensors"
METHODS = (CT, "gptq", "awq", "auto-round", "fp8-block", "modelopt-nvfp4", "quark-mxfp4")
MODELS = ("qwen3_5", "gemma4", "gemma3", "mistral3", "qwen3_next", "mla", "qwen2_moe", "nemotron")
TOWERS = rf"vis.*(layers|blocks)\.\d.*(_proj|qkv|\.proj|fc\d|linear)$|{DECODER}"
_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
EMBEDDING = {"config_groups": {"all": {"targets": ["Linear", "Embedding"], "weights": _WEIGHTS}}}
TEXT_ONLY, NO_AUDIO = {"language_model_only": True}, {"limit_mm_per_prompt": {"audio": 0}}
IN_FP8 = {"quantization": "fp8_per_block"}
BIASED, UNBIASED = {"attention_bias": True}, {"attention_bias": False}


def _wrong_lists():
    """Each loads just as it does with a list that is right."""
    yield "a tied head is listed", Checkpoint("tied", CT, claimed=EVERYTHING)
    yield "the embedding is listed", Checkpoint("llama", CT, settings=EMBEDDING)
    yield (
        "another method is named",
        Checkpoint("llama", "modelopt-fp8", options={"quantization": "fp8"}),
    )
    for method in METHODS if THOROUGH else ("fp8-block",):
        stacked = Checkpoint("gemma4", method, claimed=EVERYTHING, stacked=True)
        yield f"{method}: 16-bit stacked experts are listed", stacked
        yield f"{method}: all is ignored", Checkpoint("tied", method, claimed=NOTHING)
    for model in MODELS if THOROUGH else MODELS[:1]:
        yield f"{model}: nothing is ignored", Checkpoint(model, CT, claimed=EVERYTHING)


def _ragged(model):
    return {"vision_config": CONFIGS[model]["vision_config"] | {"intermediate_size": 160}}


# Its list is silent on the tower, whose MLP is no whole number of groups, as in real releases.
NO_TOWER = Checkpoint("qwen3_5", CT, claimed=EVERYTHING, without="visual", made=_ragged("qwen3_5"))
# What the finding says, and the options with which it loads.
TOWER_FAULTS = {
    "no tower": (NO_TOWER, "has none", TEXT_ONLY),
    "no MLP in a layer": (Checkpoint("qwen3_5", without="visual.blocks.1.mlp"), "blocks.1.mlp", TEXT_ONLY),
    "no audio tower": (Checkpoint("gemma4", stacked=True, without="audio"), "an audio tower", NO_AUDIO),
}  # fmt: skip
# What the finding says.
REFUSED = {
    "no biases": (Checkpoint("llama", said=BIASED), "sets attention_bias"),
    "biases to spare": (Checkpoint("llama", made=BIASED, said=UNBIASED), "not set attention_bias"),
    "a quantized router": (Checkpoint("qwen3_next", CT, rf"\.gate$|{DECODER}"), "only in 16 bits"),
    "quantized again": (Checkpoint("llama", "auto-round", options=IN_FP8), "already quantized"),
}  # fmt: skip
LOADED = {
    "AutoRound's router": Checkpoint("qwen3_next", "auto-round", rf"\.gate$|{DECODER}", made={"num_experts": 8}),
    "biases": Checkpoint("llama", CT, made=BIASED | {"mlp_bias": True}),
}  # fmt: skip
if THOROUGH:
    TOWER_FAULTS |= {
        "no projector": (Checkpoint("mistral3", without="projector"), "multi_modal_projector", TEXT_ONLY),
        "a layer short": (Checkpoint("gemma3", CT, without=r"encoder\.layers\.1"), "layers.1", TEXT_ONLY),
        "Gemma 4, no tower": (Checkpoint("gemma4", CT, without="vision"), "has none", TEXT_ONLY),
        "Gemma 4, FP8": (Checkpoint("gemma4", "fp8-tensor", TOWERS, made=_ragged("gemma4")), "16 bits", TEXT_ONLY),
        "SigLIP, FP8": (Checkpoint("gemma3", "ct-fp8", TOWERS, made=_ragged("gemma3")), "16 bits", TEXT_ONLY),
        "the merger is quantized": (Checkpoint("mistral3", CT, f"merging|{DECODER}"), "16 bits", TEXT_ONLY),
    }  # fmt: skip
    REFUSED |= {
        "no biases, quantized": (Checkpoint("qwen3", CT, said=BIASED), "sets attention_bias"),
        "no head": (Checkpoint("tied", said={"tie_word_embeddings": False}), "no lm_head"),
        "a quantized shared gate": (Checkpoint("qwen3_next", CT, f"expert_gate$|{DECODER}"), "only in 16 bits"),
        "Mixtral's router": (Checkpoint("mixtral", CT, rf"\.gate$|{DECODER}"), "only in 16 bits"),
    }  # fmt: skip
    LOADED |= {
        f"{model}'s tower, quantized": Checkpoint(model, "gptq", TOWERS) for model in MODELS[:4]
    }
WRONG_LISTS = dict(_wrong_lists())


def _truthful(checkpoint):
    return replace(checkpoint, claimed=None, settings={}, options={})


@cache
def tried():
    work = {**LOADED, **WRONG_LISTS}
    work |= {name: row[0] for name, row in (TOWER_FAULTS | REFUSED).items()}
    work |= {(name, "right"): _truthful(one) for name, one in WRONG_LISTS.items()}
    for name, (checkpoint, _, options) in TOWER_FAULTS.items():
        work[name, "mended"] = replace(checkpoint, options=options)
    results = jobs.run([(try_out, (CARD, one)) for one in work.values()], CARD)
    return dict(zip(work, results, strict=True))


def result_of(name):
    assert "failed" not in tried()[name], tried()[name]["traceback"]
    return tried()[name]


def weights_of(name):
    """After a plain yes."""
    found = result_of(name)
    assert (found["answer"], found["needs"]) == ("yes", {}), found["findings"]
    assert (found.get("refusal"), found.get("stop")) == (None, None)
    return found["weights"]


@pytest.mark.parametrize("name", WRONG_LISTS)
def test_the_tensors_overrule_a_list(name):
    assert weights_of(name) == weights_of((name, "right"))


@pytest.mark.parametrize("name", LOADED)
def test_what_only_resembles_a_fault_loads(name):
    assert weights_of(name)


@pytest.mark.parametrize("name", REFUSED)
def test_both_refuse_in_the_same_words(name):
    found = result_of(name)
    reason = found["findings"][0]
    assert found["answer"] == "no"
    assert REFUSED[name][1] in reason.message
    assert found["refusal"].startswith(f"AnycardError: {reason.message}")
    # Unasked, vLLM stops too, except that it leaves a 16-bit layer's bias unfilled or unused.
    assert ("stop" in found) != (name in ("no biases", "biases to spare", "no head"))


@pytest.mark.parametrize("name", TOWER_FAULTS)
def test_a_tower_that_cannot_load_is_left_out(name):
    found, (_, said, options) = result_of(name), TOWER_FAULTS[name]
    (reason,) = (one for one in found["findings"] if one.code == "bad-shard")
    assert found["answer"] == "yes"
    assert [need.replace("-", "_") for need in found["needs"]] == list(options)
    assert said in reason.message
    assert found["refusal"].startswith(f"AnycardError: {reason.message}")
    assert "\n" not in found["refusal"]
    assert "stop" in found or name == "no MLP in a layer"  # vLLM would serve that one unfilled.
    assert weights_of((name, "mended"))
