"""What a trial's outcome means for this start and the next."""

import json

import pytest
import torch

from anycard.errors import AnycardError
from anycard.plan.gemm import Gemm, Shard
from anycard_engine.kernels import tiles
from anycard_engine.lowering import kernel_choice
from anycard_engine.lowering.lowered_gemm import LoweredGemm
from anycard_engine.selftest import results, trial
from anycard_engine.selftest.trial import Outcome
from anycard_engine.verify import measure, worker

PLANNED = Gemm("TileDequant", Shard(256, 0, 256), 4, True, 128, 256, 0, 256)
TRIAL = trial.of_linear("TileDequant", PLANNED, torch.float16)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A new start, whose trials run in this process. It gives whether the kernel may be used."""

    class InProcess:
        def attempt(self, tried):
            return planted or worker.attempt(tried, torch.device("cpu"))

    def start(outcome=None):
        nonlocal planted
        planted = outcome
        results._test_and_log.cache_clear()
        results.faulty_kernels.clear()
        return results.passes(TRIAL)

    planted = None
    monkeypatch.delenv("ANYCARD_KERNEL_CHECK", raising=False)
    monkeypatch.setattr(results, "_results_folder", lambda: tmp_path)
    monkeypatch.setattr(results, "_worker", InProcess)
    monkeypatch.setattr(results, "faulty_kernels", set())
    monkeypatch.setattr(measure, "join_alone", lambda _: None)
    yield start
    results._test_and_log.cache_clear()


def raising(error):
    def raise_it(*_, **__):
        raise error

    return raise_it


def test_a_measured_result_is_kept(start):
    assert not start(Outcome("wrong", "off by 70%"))
    assert not start()


def test_the_refusal_names_what_went_wrong_in_the_last_resort(start):
    """The cause may be a library, which no check of the driver would show."""
    start(Outcome("failed", "ValueError: ggml type 16 is not supported yet."))
    with pytest.raises(AnycardError, match=r"TileDequant on .*: ValueError: ggml type 16 .* yet\)"):
        kernel_choice.accepts(PLANNED, torch.float16)


@pytest.mark.parametrize("result", ["failed", "crashed"])
def test_a_fault_with_no_output_holds_for_one_start(start, tmp_path, result):
    assert not start(Outcome(result, "it hung"))
    assert not list(tmp_path.glob("*.json"))
    assert start()
    assert start(Outcome(result)), "the right result was not kept"


@pytest.mark.parametrize("stored", [{"result": "crashed"}, {"result": "failed"}, {"other": 1}, []])
def test_a_stored_record_that_measured_nothing_is_tried_again(start, tmp_path, stored):
    assert start()
    [file] = tmp_path.glob("*.json")
    file.write_text(json.dumps(stored))
    assert start()
    assert json.loads(file.read_text())["result"] == "right"


@pytest.mark.parametrize("step", ["write", "forward"])
@pytest.mark.parametrize(
    ("error", "is_used"),
    [
        (torch.OutOfMemoryError(), True),
        (RuntimeError("HIP error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("level_zero failed with error: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (AttributeError("'_OpNamespace' has no attribute 'gemm'"), False),
    ],
)  # fmt: skip
def test_any_error_but_a_lack_of_memory_fails_the_trial(
    start, tmp_path, monkeypatch, step, error, is_used
):
    monkeypatch.setattr(LoweredGemm, step, raising(error))
    assert start() == is_used
    assert not list(tmp_path.glob("*.json"))


def test_a_kernel_that_drops_a_scales_sign_is_wrong(start, monkeypatch):
    real = tiles.linear
    monkeypatch.setattr(tiles, "linear", lambda x, w, s, *rest: real(x, w, s.abs(), *rest))
    assert not start()
