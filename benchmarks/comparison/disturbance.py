"""Notices when other programs take the cores during a timed run."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from anycard.process import say

TOLERATED = 0.05  # Of all cores. Threads that wait for each other lose far more than is taken.
ATTEMPTS = 3


class Watch:
    def __init__(self) -> None:
        self.disturbed_runs = 0  # Those whose figure had to be kept.

    def undisturbed(self, run: Callable[[], float]) -> float:
        """The rate of the first quiet attempt, or else of the fastest."""
        rates = []
        for _ in range(ATTEMPTS):
            started, before = time.monotonic(), _others_seconds()
            rates.append(run())
            # The kernel counts in ticks, which are too coarse for a very short run.
            taken = (_others_seconds() - before) / max(time.monotonic() - started, 1)
            if taken <= TOLERATED * (os.cpu_count() or 1):
                return rates[-1]
            say(f"other programs took {taken:.0%} of a core during that run")
        self.disturbed_runs += 1
        return max(rates)


def _others_seconds() -> float:
    """The CPU time of everything but this process and its descendants."""
    total, own = psutil.cpu_times(), psutil.Process()
    seconds = total.user + total.nice + total.system + total.steal
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            seconds -= used.user + used.system + used.children_user + used.children_system
    return float(seconds)
