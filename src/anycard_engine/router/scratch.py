"""The router's private folder, for its engines' sockets and temporary files."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# A socket's path may have 107 bytes, and our folders and vLLM's names take 63 of them.
LONGEST_TMPDIR = 44


@contextmanager
def folder() -> Iterator[Path]:
    usual = tempfile.gettempdir()
    parent = usual if len(os.fsencode(usual)) <= LONGEST_TMPDIR else "/tmp"
    with tempfile.TemporaryDirectory(prefix="anycard-", dir=parent) as name:
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # systemd removes what has lain in /tmp for days, unless it is locked.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Path(name)
        finally:
            os.close(descriptor)
