"""Relays all that the supervisor and its engine print, so that printing never fails.

A full disk or a closed terminal then costs some of the log, and nothing else.
"""

import os
import re
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from anycard.errors import AnycardError
from anycard.serve import limits
from anycard.serve.supervisor import log_file
from anycard.serve.supervisor.progress import Progress

CUT = b" [the rest of this line is left out]"
CHUNK_BYTES = 1 << 16
FLUSH_S = 5  # How long we wait at exit for a reader that has stopped reading.
_LINE_END = re.compile(rb"([\r\n])")  # A progress bar ends its lines with a carriage return.


@contextmanager
def relayed(env: Mapping[str, str], *, show_steps: bool = False) -> Iterator[None]:
    """Send stdout and stderr to the log file that `env` names, or to where they went before.

    With a log file and `show_steps`, stderr gets the steps of the start and any problems.
    """
    log = _log(env)
    is_one_stream = log or os.path.sameopenfile(1, 2)
    streams = [(1, 2)] if is_one_stream else [(1,), (2,)]
    with ExitStack() as stack:
        progress = Progress(2) if log and show_steps else None
        if progress:
            stack.enter_context(progress.shown())
        for descriptors in streams:
            stack.enter_context(_piped(descriptors, log, progress))
        yield


def _log(env: Mapping[str, str]) -> log_file.Writer | None:
    if not (name := env.get(log_file.VARIABLE)):
        return None
    try:
        return log_file.Writer(Path(name).expanduser(), limits.read(env).log_bytes)
    except OSError as error:
        raise AnycardError(
            f"cannot write the log {name}: {error.strerror}",
            f"Set {log_file.VARIABLE} to a file in a folder that you may write.",
        ) from None


@contextmanager
def _piped(
    descriptors: Sequence[int], log: log_file.Writer | None, progress: Progress | None
) -> Iterator[None]:
    originals = {descriptor: os.dup(descriptor) for descriptor in descriptors}
    read_end, write_end = os.pipe()
    arguments = (read_end, os.dup(descriptors[0]), log, progress)
    relay = threading.Thread(target=_relay, args=arguments, daemon=True)
    relay.start()
    for descriptor in descriptors:
        os.dup2(write_end, descriptor)
    os.close(write_end)
    try:
        yield
    finally:
        sys.stdout.flush()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        relay.join(FLUSH_S)


def _relay(
    read_end: int, sink: int, log: log_file.Writer | None, progress: Progress | None
) -> None:
    lines, lost = LineCutter(), 0
    while chunk := os.read(read_end, CHUNK_BYTES):
        chunk = lines.shortened(chunk)
        note = b"\nanycard: warning: %d bytes of this log could not be written\n" % lost
        left = note + chunk if lost else chunk
        with suppress(OSError):
            if log:
                log.make_room(len(left))
            while left:
                left = left[os.write(log.fileno() if log else sink, left) :]
        lost = lost + len(chunk) if len(left) > len(chunk) else len(left)
        if progress:
            progress.feed(chunk)
    os.close(read_end)
    os.close(sink)


class LineCutter:
    """Shortens very long lines. It buffers nothing, so an unfinished line shows at once."""

    def __init__(self) -> None:
        self._length = 0  # Of the current line so far.

    def shortened(self, chunk: bytes) -> bytes:
        kept = bytearray()
        for part in _LINE_END.split(chunk):
            if part in (b"\r", b"\n"):
                kept += part
                self._length = 0
                continue
            room = limits.LINE_BYTES - self._length
            if room >= 0:
                kept += part if len(part) <= room else part[:room] + CUT
            self._length += len(part)
        return bytes(kept)
