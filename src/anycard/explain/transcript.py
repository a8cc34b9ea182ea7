"""Passes an engine's output on as it comes, and keeps enough of it to explain a failure."""

import os
import re
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

from anycard.explain import summary
from anycard.explain.diagnosis import HEADING
from anycard.explain.events import REFUSAL

KEPT_BYTES = 2**19  # From each end.
DRAIN_S = 5  # An orphaned worker can hold a pipe open for ever.
OUR_LINE = re.compile(r"(?m)(?:^|\r|\] ?|\) )(anycard: [^\r\n]*)")


class Transcript:
    def __init__(self, pipes: Mapping[int, IO[bytes] | None]) -> None:
        """`pipes` maps each of our file descriptors to the pipe that feeds it."""
        self._kept = bytearray()
        self._lock = threading.Lock()
        self._copiers = [
            threading.Thread(target=self._copy, args=(pipe, ours), daemon=True)
            for ours, pipe in pipes.items()
            if pipe
        ]
        for copier in self._copiers:
            copier.start()

    def _copy(self, pipe: IO[bytes], ours: int) -> None:
        with pipe:
            while chunk := os.read(pipe.fileno(), 2**16):
                with self._lock:
                    self._kept += chunk
                    if len(self._kept) > 3 * KEPT_BYTES:
                        self._kept[KEPT_BYTES:-KEPT_BYTES] = b"\n"
                with suppress(OSError):  # With our reader gone, the engine must still not block.
                    while chunk:
                        chunk = chunk[os.write(ours, chunk) :]

    def drain(self) -> None:
        deadline = time.monotonic() + DRAIN_S
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))

    def explain(self, status: int) -> None:
        """Says why the engine ended with `status`, unless it has said so in a line of our own."""
        with self._lock:
            text = self._kept.decode(errors="replace")
        if status > 0 and any(map(REFUSAL.fullmatch, OUR_LINE.findall(text))):
            return
        # A killed process logs nothing, so add the line that a shell or compose would print.
        ending = f"the engine exited with code {status if status > 0 else 128 - status}"
        print(f"\n{HEADING}\n{summary([text, ending])}", file=sys.stderr, flush=True)
