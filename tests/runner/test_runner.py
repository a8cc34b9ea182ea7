"""The GPUs' model runner, in Triton's interpreter, against transformers on the plain weights."""

from functools import cache

import pytest

from runner import conversations, engine, faults
from runner.runs import RUNS
from support import jobs

GPU_RUNNER = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
XPU_RUNNER = "vllm.v1.worker.xpu_model_runner.XPUModelRunner"  # A subclass of it.
# The GPU runner prepares each step, samples and keeps its state with these. The CPU's uses none.
RUNNERS_KERNELS = {
    "_prepare_prefill_inputs_kernel",
    "_compute_slot_mappings_kernel",
    "_gumbel_sample_kernel",
    "_post_update_kernel",
}


@cache
def served(card):
    own = [run for run in RUNS if run.card == card]
    results = jobs.run([(engine.serve, (run,)) for run in own], card)
    return dict(zip(map(str, own), results, strict=True))


@pytest.fixture
def result(run):
    result = served(run.card)[str(run)]
    assert "failed" not in result, result["traceback"]
    return result


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_the_tokens_are_right(run, result):
    assert result["tokens"] == result["right_tokens"]
    assert result["error"] < run.tolerance


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_the_gpu_runner_and_the_cards_kernels_ran(run, result):
    assert result["runner"] == (XPU_RUNNER if run.card == "bmg" else GPU_RUNNER)
    assert RUNNERS_KERNELS | run.kernels <= result["kernels"]
    # The long prompt is cut, and its rest shares a step with the others' decoding.
    assert result["batches"][:2] == [[3, 9, 20], [1, 1, 7]]


@pytest.mark.parametrize("run", [run for run in RUNS if run.fault], ids=str)
def test_a_planted_fault_is_caught(run, result):
    assert result["error_with_fault"] > 5 * run.tolerance


ROLLBACK_FAULTS = (faults.rejected_drafts_stay_in_the_state, faults.accepted_drafts_leave_the_state)
WITH_MTP = conversations.Talk("sm_86", "MTP", conversations.MTP, ROLLBACK_FAULTS)


@pytest.fixture(scope="module")
def with_mtp():
    return jobs.run([(conversations.hold, (WITH_MTP,))], WITH_MTP.card)[0]


def test_mtp_changes_no_token_of_a_hybrids_cached_conversations(with_mtp):
    conversations.assert_right(WITH_MTP, with_mtp)


@pytest.mark.parametrize("fault", ROLLBACK_FAULTS)
def test_a_state_that_is_rolled_back_wrongly_is_caught(with_mtp, fault):
    assert with_mtp["with_fault"][fault]["error"] > 5 * conversations.TOLERANCE
