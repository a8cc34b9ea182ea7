"""Speculative decoding on the CPU's own model runner changes no answer."""

import os
import re
from functools import cache

import pytest
import torch

from support import cpu_drafting, jobs, models

THOROUGH = os.environ.get("THOROUGH") == "1"
thorough = pytest.mark.skipif(not THOROUGH, reason="starts more engines; set THOROUGH=1")
# With AVX-512, oneDNN and attention may round a bfloat16 token differently in another batch.
ROUNDS_BY_BATCH = torch.cpu._is_avx512_supported()
NEAR_TIE = 0.25  # Nats.
NGRAM = {"method": "ngram", "num_speculative_tokens": 2}


def run(job, *arguments):
    [result] = jobs.run([(job, arguments)])
    assert "failed" not in result, result["traceback"]
    return result


@cache
def conversation(model, method, **options):
    return run(cpu_drafting.converse, model, method, options)


def assert_same(drafted, plain, *, is_exact):
    assert 0 < drafted["accepted"] < drafted["drafted"]
    assert plain["drafted"] == 0
    compared = 0
    for name, wanted in plain["answers"].items():
        got, first_turn = drafted["answers"][name], name.removesuffix(", again")
        if is_exact:
            assert (got.tokens, got.text, got.finish) == (
                wanted.tokens,
                wanted.text,
                wanted.finish,
            ), name
        elif (
            first_turn != name
            and drafted["answers"][first_turn].tokens != plain["answers"][first_turn].tokens
        ):
            continue  # It had another prompt.
        for token, right, logprobs, rights in zip(
            got.tokens, wanted.tokens, got.logprobs, wanted.logprobs, strict=False
        ):
            if token != right:
                assert logprobs[token] == pytest.approx(rights[right], abs=NEAR_TIE), name
                break
            assert logprobs[token] == pytest.approx(rights[token], abs=1e-3 if is_exact else 0.1), (
                name
            )
            compared += 1
    assert compared > sum(len(answer.tokens) for answer in plain["answers"].values()) / 2


@pytest.mark.parametrize(
    ("model", "method"),
    [
        ("dense", "ngram"),
        ("hybrid", "ngram"),
        ("hybrid", "mtp"),
        pytest.param("dense", "eagle", marks=thorough),
        pytest.param("dense", "eagle3", marks=thorough),
    ],
)
def test_output_equals_that_without_drafting(model, method):
    drafted, plain = conversation(model, method), conversation(model, None)
    assert_same(drafted, plain, is_exact=model == "dense" or not ROUNDS_BY_BATCH)
    # The second turn reads a block that the first filled while it was drafting.
    for name, answer in drafted["answers"].items():
        assert answer.cached >= drafted["block"] or not name.endswith("again")


def test_the_conversation_meets_its_stops_and_its_grammar():
    answers = conversation("dense", "ngram")["answers"]
    finishes = {answer.finish for answer in answers.values()}
    assert finishes == {("length", None), ("stop", 12), ("stop", "w12 w11")}
    [text] = (answer.text for name, answer in answers.items() if name.startswith("grammar"))
    assert re.fullmatch(r"(w11w12|w11w13w12)+(w11(w13)?)?", text.replace(" ", ""))


@thorough
@pytest.mark.parametrize(
    ("model", "method", "options"),
    [
        ("hybrid", "ngram", {"enable_prefix_caching": False}),
        ("hybrid", "mtp", {"max_num_batched_tokens": 96}),
        ("hybrid", "mtp", {"num_gpu_blocks_override": 16}),
        ("dense", "ngram", {"max_num_batched_tokens": 16}),
        ("dense", "ngram", {"num_gpu_blocks_override": 7}),
        ("dense", "ngram", {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_output_is_the_same_however_it_is_scheduled(model, method, options):
    drafted, plain = conversation(model, method, **options), conversation(model, None, **options)
    # A hybrid's prefill rounds by where its chunks end, and drafts move those.
    assert_same(drafted, plain, is_exact=model == "dense")
    assert drafted["preempted"] or "num_gpu_blocks_override" not in options


@thorough
def test_a_heads_drafts_are_those_of_transformers():
    drafts, references = zip(*run(cpu_drafting.eagles_drafts)["pairs"], strict=True)
    assert len(drafts) > 20
    assert drafts == references


def test_what_the_cpu_cannot_draft_is_refused_in_one_line():
    dense = models.CONFIGS["llama"]
    asked = {
        "the method 'suffix'": (dense, {"speculative_config": NGRAM | {"method": "suffix"}}),
        "rejection_sample_method 'fly'": (dense, {"speculative_config": NGRAM | {"rejection_sample_method": "fly"}}),
        "--pipeline-parallel-size": (dense, {"speculative_config": NGRAM, "pipeline_parallel_size": 2}),
        "--enable-trace-replay": (dense, {"speculative_config": NGRAM, "enable_trace_replay": True}),
        "latent attention": (models.CONFIGS["mla"], {"speculative_config": NGRAM}),
    }  # fmt: skip
    if THOROUGH:
        mamba = {"model_type": "mamba", "architectures": ["MambaForCausalLM"]}
        asked["other than gated delta nets"] = (mamba, {"speculative_config": NGRAM})
    messages = run(cpu_drafting.refusals, list(asked.values()))["messages"]
    for words, message in zip(asked, messages, strict=True):
        assert words in message
        assert "\n" not in message
