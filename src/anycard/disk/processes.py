"""The other processes on this machine, and the files that they use.

Of another user's process, only the command line can be read.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Process:
    pid: int
    name: str
    words: Sequence[str]
    environment: Mapping[str, str] | None
    folder: str | None  # Its working folder.
    files: frozenset[str]  # Those that it has open or mapped.

    def __str__(self) -> str:
        return f"process {self.pid} ({self.name})"


def others() -> Iterator[Process]:
    for one in psutil.process_iter(["name", "cmdline", "environ", "cwd"]):
        if one.pid != os.getpid() and one.info["cmdline"]:
            yield Process(
                pid=one.pid,
                name=one.info["name"],
                words=one.info["cmdline"],
                environment=one.info["environ"],
                folder=one.info["cwd"],
                files=frozenset((*_mapped(one.pid), *_opened(one.pid))),
            )


def _mapped(pid: int) -> Iterator[str]:
    """psutil would read smaps, for which the kernel walks every page of a large engine."""
    with suppress(OSError):
        for line in os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines():
            if (start := line.find(" /")) >= 0:
                yield line[start + 1 :]


def _opened(pid: int) -> Iterator[str]:
    """psutil would stat each file, which hangs on a network disk that is gone."""
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                yield str(descriptor.readlink())
