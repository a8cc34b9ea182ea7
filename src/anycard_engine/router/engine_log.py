"""Passes one engine's output on under its model's name, and keeps enough to explain a failure."""

import os
import sys
import threading
import time
from collections import deque
from contextlib import suppress

from anycard import explain
from anycard.errors import AnycardError
from anycard.explain.render import as_text
from anycard.process import say
from anycard.serve import limits

KEPT_LINES = 1000  # From each end.
DRAIN_S = 5  # An orphaned worker can hold the pipe open for ever.
OUR_WARNING = "anycard: warning"


class EngineLog:
    def __init__(self, name: str, is_shown: bool) -> None:
        """Unless it `is_shown`, only our own warnings are passed on."""
        self._name, self._is_shown = name, is_shown
        self._first: list[str] = []
        self._last: deque[str] = deque(maxlen=KEPT_LINES)
        self.written_at = time.monotonic()
        read_end, self.write_end = os.pipe()
        # A thread, so that the event loop never waits for a slow terminal.
        self._copier = threading.Thread(target=self._copy, args=(read_end,), daemon=True)
        self._copier.start()

    def _copy(self, read_end: int) -> None:
        with open(read_end, encoding="utf-8", errors="replace") as pipe:
            while line := pipe.readline(limits.LINE_BYTES):
                self.written_at = time.monotonic()
                (self._first if len(self._first) < KEPT_LINES else self._last).append(line)
                if self._is_shown or OUR_WARNING in line:
                    with suppress(OSError):  # With our reader gone, the engine must not block.
                        sys.stderr.write(f"{self._name} | {line.rstrip()}\n")

    def diagnosis(self, status: int) -> AnycardError:
        """Why the engine ended with `status`. It logs the evidence too. This blocks."""
        self._copier.join(DRAIN_S)
        # A killed process logs nothing, so add the line that a shell or compose would print.
        ending = f"the engine exited with code {status if status >= 0 else 128 - status}"
        found = explain.explain([*self._first, *self._last.copy(), ending])
        if not found.causes:
            return AnycardError(ending, "`anycard router --verbose` shows its log.")
        say(f"the engine of {self._name} failed\n{as_text(found, with_mending=False)}")
        finding = found.causes[0].finding
        return AnycardError(finding.message, finding.fix, finding.code)
