"""Lets `chat` and `top` find an `anycard serve` that runs in the foreground."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from anycard.serve.servers import records


@dataclass(frozen=True)
class Foreground:
    pid: int
    url: str


@contextmanager
def listed(url: str) -> Iterator[None]:
    """The file counts only while it is locked, so one that a killed server left does no harm."""
    path = _folder() / str(os.getpid())
    with ExitStack() as stack:
        with suppress(OSError):  # The server works without it, as in a read-only home.
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("w", encoding="utf-8"))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            print(url, file=file, flush=True)
        yield


def existing() -> list[Foreground]:
    found = []
    for path in sorted(_folder().glob("[0-9]*")):
        with suppress(OSError, ValueError), path.open(encoding="utf-8") as file:
            if (url := file.read().strip()) and records.is_locked(file):
                found.append(Foreground(int(path.name), url))
    return found


def log_file(port: int) -> Path:
    """Where `serve` keeps the log that it does not show."""
    return records.root() / "logs" / f"serve-{port}.log"


def _folder() -> Path:
    return records.root() / "foreground"
