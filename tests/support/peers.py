"""Programs that work beside a server, such as Prometheus, run for the length of a test."""

import contextlib
import shutil
import subprocess
import time

import pytest


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed (.ci/run provides it)")


@contextlib.contextmanager
def running(command, log, **popen):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **popen)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(200)
        finally:
            process.kill()


def eventually(attempt, seconds=300, said=lambda: ""):
    """Its first true result. Until then it may fail to connect."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if found := attempt():
                return found
        time.sleep(0.3)
    raise AssertionError(f"not within {seconds} s\n{said()[-6000:]}")
