"""Takes inherited file descriptors from a forked child."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

STDERR = 2


def drop(is_unwanted: Callable[[int], bool]) -> None:
    """Inherited objects still hold their numbers, so they are pointed at /dev/null, not closed."""
    with Path(os.devnull).open("r+b") as nothing:
        for link in list(Path("/proc/self/fd").iterdir()):
            with suppress(OSError):
                descriptor = int(link.name)
                os.fstat(descriptor)  # The one that listed the folder is closed by now.
                if descriptor > STDERR and is_unwanted(descriptor):
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


def is_socket(descriptor: int) -> bool:
    return stat.S_ISSOCK(os.fstat(descriptor).st_mode)
