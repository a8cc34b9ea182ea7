"""The engine's processes on this host, as the API server sees them."""

import os
import re
import signal
import time
from contextlib import suppress

import psutil

from anycard_engine.refusal import MAIN_PID

TITLE = re.compile(r"::(EngineCore|Worker)")  # vLLM gives each of them a title.
COMPUTING = 0.2  # Of one core. Threads that only wait take a few hundredths.


class Workers:
    def __init__(self) -> None:
        self._main = int(os.environ.get(MAIN_PID) or os.getpid())
        self._seen: tuple[float, float] = (time.monotonic(), 0)

    def find(self) -> list[psutil.Process]:
        """With their own children, such as a compiler."""
        found = set()
        with suppress(psutil.Error):
            for child in psutil.Process(self._main).children(recursive=True):
                with suppress(psutil.Error):
                    if child not in found and TITLE.search(" ".join(child.cmdline()[:1])):
                        found |= {child, *child.children(recursive=True)}
        return list(found)

    def are_stopped(self) -> bool:
        return psutil.STATUS_STOPPED in self._statuses()

    def are_computing(self) -> bool:
        """Since the last call. Waiting for a disk counts."""
        used = 0.0
        for process in self.find():
            with suppress(psutil.Error):
                used += sum(process.cpu_times()[:4])
        (then, used_then), self._seen = self._seen, (time.monotonic(), used)
        is_running = used - used_then > COMPUTING * (self._seen[0] - then)
        return is_running or psutil.STATUS_DISK_SLEEP in self._statuses()

    def kill(self) -> None:
        """vLLM then gives each client an error, and ends."""
        found = self.find()
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        if not found:
            os.kill(self._main, signal.SIGTERM)

    def _statuses(self) -> set[str]:
        statuses = set()
        for process in self.find():
            with suppress(psutil.Error):
                statuses.add(process.status())
        return statuses
