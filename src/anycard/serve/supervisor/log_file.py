"""A private log of limited size: the newest part in one file, and the part before it in another."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import TextIO

VARIABLE = "ANYCARD_LOG_FILE"


def private(path: str | Path, flags: int) -> int:
    """An opener for `open`. A log can hold prompts, so other users may not read it."""
    return os.open(path, flags, 0o600)


def older_part(path: Path) -> Path:
    return path.with_name(f"{path.name}.1")


def begin_anew(path: Path) -> None:
    """Make an empty log. The last run's becomes its older part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        path.replace(older_part(path))
    path.touch(0o600)


class Writer:
    def __init__(self, path: Path, most_bytes: int) -> None:
        self._path, self._most_bytes = path.resolve(), most_bytes  # We rotate a link's target.
        self._descriptor = self._open()

    def fileno(self) -> int:
        return self._descriptor

    def make_room(self, count: int) -> None:
        """Starts a new file if `count` more bytes would not fit, or if someone has removed it."""
        now = os.fstat(self._descriptor)
        if now.st_nlink and now.st_size + count <= self._most_bytes:
            return
        with suppress(FileNotFoundError):
            self._path.replace(older_part(self._path))
        fresh = self._open()
        os.close(self._descriptor)
        self._descriptor = fresh

    def _open(self) -> int:
        return private(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class Reader:
    """Reads the log, and keeps its place when the writer starts a new file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: TextIO | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def new_lines(self) -> Iterator[str]:
        """All that has not been read yet. The last line may be incomplete."""
        with ExitStack() as stack:
            # In this order, a rotation between the two gives one file twice, and skips none.
            newest, older = _opened(self._path), _opened(older_part(self._path))
            files = [self._file] if self._file else []
            # The older part has been read, unless a rotation has come since the last call.
            has_moved = not (self._file and _is_same(self._file, newest))
            for file in filter(None, (older, newest)):
                if has_moved and not any(_is_same(file, other) for other in files):
                    files.append(file)
                else:
                    file.close()
            for file in files[:-1]:
                stack.enter_context(file)
            self._file = files[-1] if files else None
            yield from _whole_lines(chain.from_iterable(files))


def _opened(path: Path) -> TextIO | None:
    with suppress(FileNotFoundError):
        return path.open(encoding="utf-8", errors="replace")
    return None


def _is_same(file: TextIO, other: TextIO | None) -> bool:
    return other is not None and os.path.sameopenfile(file.fileno(), other.fileno())


def _whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    """A line can begin in one file and end in the next."""
    line = ""
    for piece in pieces:
        line += piece
        if line.endswith("\n"):
            yield line
            line = ""
    if line:
        yield line
