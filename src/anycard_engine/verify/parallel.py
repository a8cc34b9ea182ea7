"""Shares a kernel's trials among several processes, since compiling it takes most of their time."""

import os
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from anycard_engine.selftest.client import WorkerProcess
from anycard_engine.selftest.trial import Outcome, Trial

MOST_WORKERS = 4  # Each takes a context on the card, and its own copy of vLLM in RAM.
# Each process would otherwise spin a thread on every core, and starve the others' compilers.
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def workers_on(device: str, env: Mapping[str, str]) -> list[WorkerProcess]:
    if device == "cpu":  # Its kernels are compiled already, and each uses every core.
        return [WorkerProcess(device, env)]
    count = max(min(len(os.sched_getaffinity(0)) // 2, MOST_WORKERS), 1)
    return [WorkerProcess(device, {**env, **ONE_THREAD}) for _ in range(count)]


def until_a_fault(
    trials: Sequence[Trial], workers: Sequence[WorkerProcess]
) -> list[tuple[Trial, Outcome]]:
    """The outcomes in the order of `trials`, up to and including the first bad one.

    Each fault costs a new process, and one is enough to rule a kernel out.
    """
    waiting, outcomes = deque(enumerate(trials)), {}

    def work(worker: WorkerProcess) -> None:
        while taken := _next_of(waiting):
            index, trial = taken
            outcomes[index] = worker.attempt(trial)
            if outcomes[index].bad:
                waiting.clear()

    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            list(pool.map(work, workers))
        finally:
            waiting.clear()  # After Ctrl-C, the pool waits only for the trials that have begun.
    last = min((index for index, outcome in outcomes.items() if outcome.bad), default=len(trials))
    return [(trials[index], outcomes[index]) for index in sorted(outcomes) if index <= last]


def _next_of(waiting: deque[tuple[int, Trial]]) -> tuple[int, Trial] | None:
    with suppress(IndexError):  # Another thread may empty it between a test and the pop.
        return waiting.popleft()
    return None
