"""How `anycard verify` shares a kernel's trials among its processes."""

import os
import threading

import pytest

from anycard_engine.selftest.trial import NOT_OFFERED, Outcome
from anycard_engine.verify import parallel

RIGHT, WRONG = Outcome("right"), Outcome("wrong")


class Worker:
    def __init__(self, attempt):
        self.attempt = attempt


def test_the_workers_run_at_once_and_each_trial_runs_once():
    together, tried = threading.Barrier(3), []

    def attempt(trial):
        together.wait(60)  # It raises unless three trials are under way.
        tried.append(trial)
        return NOT_OFFERED if trial % 2 else RIGHT

    found = parallel.until_a_fault(range(9), [Worker(attempt) for _ in range(3)])
    assert found == [(trial, NOT_OFFERED if trial % 2 else RIGHT) for trial in range(9)]
    assert sorted(tried) == list(range(9))


def test_no_trial_begins_after_a_fault():
    tried = []

    def attempt(trial):
        tried.append(trial)
        return WRONG if trial == 1 else RIGHT

    assert parallel.until_a_fault(range(5), [Worker(attempt)]) == [(0, RIGHT), (1, WRONG)]
    assert tried == [0, 1]


def test_the_earliest_trials_fault_is_reported_though_a_later_one_ends_first():
    second_has_ended = threading.Event()

    def attempt(trial):
        if trial == 0:
            assert second_has_ended.wait(60)
        second_has_ended.set()
        return Outcome("crashed", str(trial))

    found = parallel.until_a_fault(range(2), [Worker(attempt), Worker(attempt)])
    assert found == [(0, Outcome("crashed", "0"))]


@pytest.mark.parametrize(
    ("device", "threads", "count"),
    [("cpu", 16, 1), ("cuda:0", 1, 1), ("xpu:0", 4, 2), ("cuda:1", 64, 4)],
)
def test_only_a_card_gets_several_workers(monkeypatch, device, threads, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(threads)))
    assert len(parallel.workers_on(device, {})) == count
