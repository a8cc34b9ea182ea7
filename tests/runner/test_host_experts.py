"""Experts in the host's RAM, through the GPUs' model runner, over a bus on which copies are late."""

from functools import cache

import pytest

from runner import placements
from runner.placements import ALL, FORMATS, NONE, PLACEMENTS, SOME, TOLERANCE
from support import jobs
from support.models import TINY

EVERY = [*PLACEMENTS.values(), *placements.STALE, placements.UNTRIED, placements.WRONG_SCALES]
SPLIT = [one for one in PLACEMENTS.values() if one.on_host]
WITHOUT_GRAPHS = "The model is served without graphs"


@cache
def served(card):
    own = [one for one in EVERY if one.run.card == card]
    return dict(zip(own, jobs.run([(placements.serve, (one,)) for one in own], card), strict=True))


def result_of(placement):
    result = served(placement.run.card)[placement]
    assert "failed" not in result, result["traceback"]
    return result


@pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=str)
def test_the_log_probabilities_are_right(placement):
    result = result_of(placement)
    assert result["tokens"] == result["right_tokens"]
    assert result["error"] < TOLERANCE
    if placement.on_host != ALL:
        assert placement.run.kernels <= result["kernels"]


@pytest.mark.parametrize("run", FORMATS, ids=str)
@pytest.mark.parametrize("on_host", [SOME, ALL])
def test_they_are_those_of_the_card_alone(run, on_host):
    alone, split = (result_of(PLACEMENTS[run.name, count]) for count in (NONE, on_host))
    for ours, theirs in zip(split["logprobs"], alone["logprobs"], strict=True):
        assert ours == pytest.approx(theirs, abs=TOLERANCE)


@pytest.mark.parametrize("placement", SPLIT, ids=str)
def test_a_long_step_streams_the_weights_and_a_short_one_sends_only_activations(placement):
    result, layers = result_of(placement), TINY["num_hidden_layers"]
    assert [sum(batch) for batch in result["batches"]] == [32, 9, 3, 2, 1]
    first, *rest = result["traffic"]
    assert [kind for kind, _ in first] == ["weights"] * layers
    for step in rest:
        assert [kind for kind, _ in step] == ["activations", "cpu", "activations"] * layers
    # A token's hidden state each way, and with the request two experts' ids and weights.
    state = 2 * TINY["hidden_size"]
    assert [size for _, size in rest[-1]] == [state + 2 * (4 + 4), 0, state] * layers


@pytest.mark.parametrize("placement", [one for one in SPLIT if one.graphs], ids=str)
def test_a_sound_hand_off_keeps_its_graphs(placement):
    result = result_of(placement)
    # Three steps are replayed. Each layer breaks the graph for attention, and twice for the CPU.
    assert result["replays"] == 3 * (3 * TINY["num_hidden_layers"] + 1)
    assert not any(WITHOUT_GRAPHS in warning for warning in result["warnings"])


@pytest.mark.parametrize("placement", placements.STALE, ids=str)
def test_the_trial_catches_a_stale_buffer_and_the_model_is_served_without_graphs(placement):
    result = result_of(placement)
    (warning,) = result["warnings"]
    assert "other results when it is replayed" in warning and WITHOUT_GRAPHS in warning
    assert result["replays"] == 0
    assert result["tokens"] == result["right_tokens"]
    assert result["error"] < TOLERANCE


def test_without_the_trial_that_buffer_gives_wrong_output_in_silence():
    result = result_of(placements.UNTRIED)
    assert result["replays"] and not result["warnings"]
    assert result["error"] > 5 * TOLERANCE


def test_the_tolerance_catches_wrong_scales_on_the_host():
    result = result_of(placements.WRONG_SCALES)
    assert result["error"] < TOLERANCE < result["error_with_fault"] / 5
