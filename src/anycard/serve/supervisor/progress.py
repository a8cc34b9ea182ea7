"""What `serve` shows a person in place of vLLM's log: steps, warnings, errors and our own lines."""

import codecs
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from anycard import terminal
from anycard.explain.diagnosis import HEADING
from anycard.explain.transcript import OUR_LINE
from anycard.secrets import redaction
from anycard.serve.supervisor.start_steps import STEPS, step

TICK_S = 0.5
LONGEST_MESSAGE = 600
REMEMBERED_MESSAGES = 200
ERASE_LINE = "\r\x1b[K"
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# vLLM repeats a record's prefix on each of its lines. uvicorn's prefix is only the level.
_RECORD = re.compile(
    r"(?P<prefix>(?:\([^)]*\) )*(?P<level>WARNING|ERROR|CRITICAL)"
    r"(?: \d\d-\d\d [\d:]+ \[[^\]]*\] ?|: +))(?P<message>.*)"
)
_EXCEPTION = re.compile(r"[\w.]*(?:Error|Exception)\b")
# vLLM warns of these at every healthy start, and the user has nothing to do about them.
_ROUTINE = re.compile(
    r"TORCH_COMPILE_DISABLE is set|Inductor compilation was disabled|libiomp is not found"
    r"|Found ulimit of \d{5}|Failed to create oneDNN linear|OMP_NUM_THREADS=\d+ is set"
    r"|Passing raw prompts to InputProcessor"
)
_READY = re.compile(r"Application startup complete|^anycard: .* is ready at ")
_RESTART = re.compile(r"^anycard: the engine ended, so it is started again")
_STOPPING = re.compile(r"API server: shutdown triggered")


class Progress:
    def __init__(self, descriptor: int) -> None:
        """It writes to a copy of `descriptor`, which the supervisor is about to redirect."""
        self._descriptor = os.dup(descriptor)
        self._is_live = os.isatty(descriptor) and os.environ.get("TERM") != "dumb"
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._lock = threading.Lock()
        self._unfinished = ""
        self._step: tuple[int, str] | None = None  # None unless a start is under way.
        self._since = 0.0
        self._error_prefix = ""
        self._said: deque[str] = deque(maxlen=REMEMBERED_MESSAGES)
        self._is_explaining = False

    @contextmanager
    def shown(self) -> Iterator[None]:
        done = threading.Event()
        ticker = threading.Thread(target=self._tick, args=(done,), daemon=True)
        self._move_to(step(""))
        ticker.start()
        try:
            yield
        finally:
            done.set()
            self.feed(b"\n")
            with self._lock:
                self._move_to(None)
                os.close(self._descriptor)
                self._descriptor = -1

    def feed(self, chunk: bytes) -> None:
        """Take the next bytes of the log."""
        with self._lock:
            text = self._unfinished + self._decoder.decode(chunk)
            *lines, self._unfinished = re.split(r"[\r\n]", text)
            if self._step:  # A progress bar's line does not end until its next update.
                self._follow(self._unfinished)
            for line in lines:
                self._read(_COLOUR.sub("", line))

    def _read(self, line: str) -> None:
        if self._step and (line == HEADING or _READY.search(line)):
            self._move_to(None)
        self._is_explaining |= line == HEADING
        if self._is_explaining:
            self._print(line)
        elif record := _RECORD.match(line):
            self._report(record["prefix"], record["level"], record["message"])
        elif ours := OUR_LINE.search(line):
            self._print(ours[1])
            if _RESTART.search(line):
                self._said.clear()
                self._move_to(step(""))
        elif _STOPPING.search(line):
            self._print_once("anycard: stopping")
        elif self._step:
            self._follow(line)

    def _report(self, prefix: str, level: str, message: str) -> None:
        """A warning whole, and of an error its first line and its exception, with no frames."""
        if level != "WARNING":
            is_first, self._error_prefix = prefix != self._error_prefix, prefix
            if not (is_first or _EXCEPTION.match(message)):
                return
        if message.strip() and not message.startswith((" ", "Traceback")):
            kind = "warning" if level == "WARNING" else "error"
            if not _ROUTINE.match(message):
                safe = redaction.without_secrets(message)[:LONGEST_MESSAGE]
                self._print_once(f"anycard: {kind}: {safe}")

    def _follow(self, line: str) -> None:
        found = step(line)
        if self._step and found[0] > self._step[0]:
            self._move_to(found)
        elif self._step and found[0] == self._step[0]:
            self._step = found

    def _move_to(self, following: tuple[int, str] | None) -> None:
        """On a terminal a step is listed when it ends, with its time. Elsewhere, when it begins."""
        ended, self._step = self._step, None
        if self._is_live and ended:
            self._print(f"anycard: {STEPS[ended[0]][0]} ({time.monotonic() - self._since:.0f} s)")
        if not self._is_live and following:
            self._print(f"anycard: {STEPS[following[0]][0]}")
        self._step, self._since = following, time.monotonic()
        self._draw()

    def _tick(self, done: threading.Event) -> None:
        while not done.wait(TICK_S):
            with self._lock:
                self._draw()

    def _draw(self) -> None:
        if self._is_live and self._step:
            line = f"anycard: {self._step[1]} ({time.monotonic() - self._since:.0f} s)"
            with suppress(OSError):  # A line that wraps could not be erased.
                line = line[: (os.get_terminal_size(self._descriptor).columns or 80) - 1]
            self._write(ERASE_LINE + line)

    def _print_once(self, line: str) -> None:
        if line not in self._said:
            self._said.append(line)
            self._print(line)

    def _print(self, line: str) -> None:
        self._write(f"{ERASE_LINE if self._is_live else ''}{terminal.inert(line)}\n")
        self._draw()

    def _write(self, text: str) -> None:
        left = text.encode()
        with suppress(OSError):  # A closed terminal must not stop the server, or its log.
            while left:
                left = left[os.write(self._descriptor, left) :]
