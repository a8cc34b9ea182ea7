"""What users turn on beside a checkpoint, through the GPUs' model runner."""

from functools import cache

import pytest

from runner import conversations, engine, faults, pairs, placements
from runner.conversations import MTP, NGRAM, Talk
from runner.runs import FEATURES
from support import jobs
from support.cases import CT
from support.checkpoints import Case
from support.draft_pairs import Pair


@cache
def served(card):
    own = [run for run in FEATURES if run.card == card]
    results = jobs.run([(engine.serve, (run,)) for run in own], card)
    return dict(zip((run.name for run in own), results, strict=True))


def result_of(card, name):
    result = served(card)[name]
    assert "failed" not in result, result["traceback"]
    return result


@pytest.mark.parametrize("run", FEATURES, ids=str)
def test_the_tokens_are_right(run):
    result = result_of(run.card, run.name)
    assert result["tokens"] == result["right_tokens"]
    assert result["error"] < run.tolerance
    assert run.kernels <= result["kernels"]


def test_sampling_after_a_cached_prefix_keeps_to_the_top_k():
    sampled = result_of("sm_86", "sampling")["sampled"]
    assert sampled["cached"] > 0
    assert 1 < max(sampled["ranks"]) <= engine.TOP_K
    assert sampled["error"] < 0.02


def test_some_drafts_are_accepted_and_some_are_not():
    drafted, accepted = result_of("sm_86", "drafting")["drafts"]
    assert 0 < accepted < drafted


def test_dynamo_traces_the_lowered_model():
    assert result_of("sm_86", "compiled")["graphs"] > 0


@pytest.mark.parametrize("placement", placements.FEATURES, ids=str)
def test_features_beside_experts_in_the_hosts_ram(placement):
    run = placement.run
    (result,) = jobs.run([(placements.serve, (placement,))], run.card)
    assert "failed" not in result, result["traceback"]
    assert result["tokens"] == result["right_tokens"]
    assert result["error"] < run.tolerance
    assert run.kernels <= result["kernels"]
    assert bool(result["replays"]) == (placement.graphs and not placement.fault)


TALKS = [
    Talk("sm_86", "no drafting", None),
    Talk("sm_86", "n-grams", NGRAM, (faults.rejected_drafts_stay_in_the_state,)),
    Talk("sm_86", "MTP, 3 tokens", MTP | {"num_speculative_tokens": 3}, (faults.wrong_scales_in_the_drafter,)),
    Talk("gfx1100", "MTP", MTP),
    Talk("bmg", "MTP", MTP),
]  # fmt: skip
UNDRAFTED, WITH_NGRAMS, WITH_MTP = TALKS[:3]


@cache
def talked(card):
    own = [talk for talk in TALKS if talk.card == card]
    results = jobs.run([(conversations.hold, (talk,)) for talk in own], card)
    return dict(zip(map(str, own), results, strict=True))


def talk_result(talk):
    return talked(talk.card)[str(talk)]


@pytest.mark.parametrize("talk", TALKS, ids=str)
def test_drafting_changes_no_token_of_a_hybrids_cached_conversations(talk):
    conversations.assert_right(talk, talk_result(talk))
    with_it, without = (talk_result(one)["turns"] for one in (talk, UNDRAFTED))
    assert [turn["tokens"] for turn in with_it] == [turn["tokens"] for turn in without]


def test_a_rejected_ngram_that_stays_in_the_state_is_caught():
    (faulty,) = talk_result(WITH_NGRAMS)["with_fault"].values()
    assert faulty["error"] > 5 * conversations.TOLERANCE


def test_a_wrong_drafter_shows_only_in_its_acceptance():
    result = talk_result(WITH_MTP)
    (faulty,), sound = result["with_fault"].values(), result["turns"][-1]
    assert faulty["tokens"] == faulty["right_tokens"]
    assert faulty["accepted"] < sound["accepted"]


@pytest.mark.parametrize("method", ["eagle", "eagle3", "dflash", "draft_model"])
def test_a_quantized_drafter_changes_no_token(method):
    pair = Pair(method, Case("gptq", "llama", head=True), Case(CT, "llama", head=True))
    (result,) = jobs.run([(pairs.serve, (pair,))], "sm_86")
    assert "failed" not in result, result["traceback"]
    assert result["tokens"] == result["right_tokens"]
    drafted, accepted = result["drafts"]
    assert drafted > 0
    if method == "draft_model":  # It holds the target's own weights, in another format.
        assert accepted == drafted
