"""The router's private folder, for its engines' sockets and temporary files."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LONGEST_PATH = 70  # vLLM adds 37 bytes for a socket's name, and Linux allows 107.


@contextmanager
def folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="anycard-") as name:
        descriptor = os.open(name, os.O_RDONLY | os.O_DIRECTORY)
        try:
            # systemd removes what has lain in /tmp for days, unless it is locked.
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield Path(name)
        finally:
            os.close(descriptor)


def variables(path: Path) -> dict[str, str]:
    """Each engine leaves a few temporary files behind, which then go when the router stops."""
    return {"TMPDIR": str(path)} if len(os.fsencode(path)) <= LONGEST_PATH else {}
