"""A copy of a worker, forked before it built anything, which can stand in for `python -m`.

The self-test needs a process of its own, whose imports would take longer than the model's load.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from anycard_engine.launch import descriptors

_reserved: list["Spare"] = []


class Spare:
    """It has the `pid`, `poll` and `wait` of a `subprocess.Popen`."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if not self.pid:
            _await_work(theirs)
        theirs.close()
        self._status: int | None = None

    def run(self, module: str, argument: str, env: Mapping[str, str], is_quiet: bool) -> None:
        """Runs `python -m MODULE DESCRIPTOR ARGUMENT`, given the other end of `pipe`."""
        self.pipe.send((module, argument, dict(env), is_quiet))

    def poll(self) -> int | None:
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        status = self._reap(0)
        assert status is not None
        return status

    def _reap(self, options: int) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, options)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
        return self._status


def reserve() -> None:
    _reserved[:] = [Spare()]


def take() -> Spare | None:
    return _reserved.pop() if _reserved else None


def discard() -> None:
    if unused := take():
        os.kill(unused.pid, signal.SIGKILL)
        unused.wait()
        unused.pipe.close()


def _await_work(pipe: "Connection[Any, Any]") -> NoReturn:
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # vLLM's processes learn of each other's deaths when a pipe closes.
        descriptors.drop(lambda descriptor: descriptor != pipe.fileno())
        module, argument, env, is_quiet = pipe.recv()
        os.environ.update(env)
        tempfile.tempdir = None  # It was worked out from the old TMPDIR.
        if is_quiet:
            nothing = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nothing, sys.stdout.fileno())
            os.dup2(nothing, sys.stderr.fileno())
        sys.argv[:] = [module, str(pipe.fileno()), argument]
        runpy.run_module(module, run_name="__main__")
    except EOFError:
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # It must never return into the worker's own code.
