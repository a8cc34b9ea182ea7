"""A cache of directories named by their inputs, which appear whole or not at all."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from anycard.process import say


def root() -> Path:
    if chosen := os.environ.get("ANYCARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "anycard"


def entry(name: str, *inputs: object) -> Path:
    """Where the thing made from `inputs` lives, whether or not it is there yet."""
    digest = hashlib.sha256(json.dumps(inputs, default=str).encode()).hexdigest()
    return root() / f"{name}-{digest[:16]}"


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold `path` against other builds. The kernel frees the lock of a killed one."""
    locks = path.parent / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / path.name).open("w") as lock:
        os.set_inheritable(lock.fileno(), True)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another build of {path.name}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    """Whether a build holds `path` now."""
    try:
        with (path.parent / "locks" / path.name).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def ensure(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`, first having `make` fill a staging directory if it is missing."""
    if path.exists():
        return path
    with locked(path):
        if not path.exists():
            staging = path.with_name(f"{path.name}.partial")
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                make(staging)
                staging.rename(path)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
    return path
