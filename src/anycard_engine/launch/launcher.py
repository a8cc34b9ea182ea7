"""Starts engines for the router. This module imports neither torch nor vLLM."""

import asyncio
import ctypes
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from anycard.serve.supervisor.engine_process import PR_SET_PDEATHSIG


class Process:
    """An engine's API server. It leads a session, which all of the engine's processes share."""

    def __init__(self, child: asyncio.subprocess.Process) -> None:
        self.pid = child.pid
        self._child = child

    async def wait(self) -> int:
        """The exit status, which is negative for a signal."""
        return await self._child.wait()


class Launcher:
    async def prepare(self, env: Mapping[str, str]) -> None:
        """Nothing is prepared yet, since each engine is a fresh process."""

    async def start(self, arguments: Sequence[str], env: Mapping[str, str], output: int) -> Process:
        """Run `vllm ARGUMENTS` in exactly `env`, with stdout and stderr on `output`."""
        prctl = ctypes.CDLL(None).prctl
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "anycard_engine", *arguments),
            env={"PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        return Process(child)

    async def close(self) -> None:
        """There are no parents to end yet."""
