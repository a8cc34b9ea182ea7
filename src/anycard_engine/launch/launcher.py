"""Starts engines for the router. This module imports neither torch nor vLLM.

An engine is forked from a parent that has done the imports, or else is a fresh process. Either way
it is a child of this process, so it outlives its parent, and ends when we do.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from anycard.process import say
from anycard_engine.launch import kinship, variables

MOST_PARENTS = 3  # Each takes over half a gigabyte.
FORK_LIMIT_S = 30  # A fork takes milliseconds, unless the parent has been stopped or swapped out.
MESSAGE_BYTES = 4096


class Process:
    """An engine's API server. It leads a session, which all of the engine's processes share."""

    def __init__(self, pid: int, reap: Callable[[], int]) -> None:
        self.pid = pid
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        threading.Thread(target=self._watch, args=(reap,), daemon=True).start()

    async def wait(self) -> int:
        """The exit status, which is negative for a signal."""
        return await asyncio.shield(self._status)

    def _watch(self, reap: Callable[[], int]) -> None:
        status = reap()
        with suppress(RuntimeError):  # The loop has closed.
            self._status.get_loop().call_soon_threadsafe(self._status.set_result, status)
        with suppress(ChildProcessError):  # We adopt what it leaves behind, and must reap that too.
            while True:
                os.waitpid(-self.pid, 0)


class Launcher:
    def __init__(self) -> None:
        self._parents: dict[frozenset[tuple[str, str]], _Parent] = {}  # Least recently used first.

    async def prepare(self, env: Mapping[str, str]) -> None:
        """Start the parent for this environment, and wait for its imports."""
        await self._parent_for(env).can_fork()

    async def start(self, arguments: Sequence[str], env: Mapping[str, str], output: int) -> Process:
        """Run `vllm ARGUMENTS` in exactly `env`, with stdout and stderr on `output`."""
        parent = self._parent_for(env)
        if await parent.can_fork() and (forked := await parent.fork(arguments, env, output)):
            return forked
        # If the imports failed, they now fail again where the caller can read why.
        fresh = _run(["anycard_engine", *arguments], env, output, signal.SIGTERM)
        return Process(fresh.pid, fresh.wait)

    async def close(self) -> None:
        """End the parents. The engines are the caller's to end."""
        parents, self._parents = list(self._parents.values()), {}
        for parent in parents:
            parent.end()
        for parent in parents:
            await parent.process.wait()
        kinship.adopt_orphans(False)

    def _parent_for(self, env: Mapping[str, str]) -> "_Parent":
        early = variables.early(env)
        key = frozenset(early.items())
        parent = self._parents.pop(key, None)
        if parent and parent.has_died():
            parent.end()
            parent = None
        if len(self._parents) >= MOST_PARENTS:
            self._parents.pop(next(iter(self._parents))).end()
        self._parents[key] = parent or _Parent(early)
        return self._parents[key]


class _Parent:
    """Our end of a process that runs `anycard_engine.launch.parent`."""

    def __init__(self, env: Mapping[str, str]) -> None:
        kinship.adopt_orphans(True)
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        with theirs:
            command = ["anycard_engine.launch.parent", str(theirs.fileno()), str(os.getpid())]
            self._child = _run(command, env, subprocess.DEVNULL, signal.SIGKILL, theirs.fileno())
        self.process = Process(self._child.pid, self._child.wait)
        self._hazards: list[str] = []
        self._is_ended = False
        self._is_ready = asyncio.create_task(self._await_imports())

    def has_died(self) -> bool:
        """One that refused to fork has ended too, but another would only refuse again."""
        return not self._hazards and (self._is_ended or self._child.returncode is not None)

    async def can_fork(self) -> bool:
        return await asyncio.shield(self._is_ready)

    async def fork(
        self, arguments: Sequence[str], env: Mapping[str, str], output: int
    ) -> Process | None:
        """None if the parent has died or hangs."""
        request = json.dumps({"arguments": list(arguments), "env": variables.late(env)}).encode()
        channel, theirs = socket.socketpair()
        try:
            with theirs:
                socket.send_fds(self._control, [b"fork"], [theirs.fileno(), output])
        except OSError:
            channel.close()
            self.end()
            return None
        forking = asyncio.create_task(self._hand_over(channel, request))
        try:
            return await asyncio.shield(forking)
        except asyncio.CancelledError:
            forking.add_done_callback(_kill_unwanted)
            raise

    def end(self) -> None:
        self._is_ended = True
        self._child.kill()
        self._is_ready.add_done_callback(lambda _: self._control.close())

    async def _await_imports(self) -> bool:
        message = await asyncio.get_running_loop().sock_recv(self._control, MESSAGE_BYTES)
        if not message:
            return False
        self._hazards = json.loads(message)
        if self._hazards:
            reason = "; ".join(self._hazards)
            say(f"each engine will do its own imports, since none can be forked here: {reason}")
        return not self._hazards

    async def _hand_over(self, channel: socket.socket, request: bytes) -> Process | None:
        loop = asyncio.get_running_loop()
        channel.setblocking(False)
        with channel, suppress(OSError, ValueError):  # A time-out is an OSError too.
            async with asyncio.timeout(FORK_LIMIT_S):
                await loop.sock_sendall(channel, request + b"\n")
                pid = int(await loop.sock_recv(channel, MESSAGE_BYTES))
            return Process(pid, partial(_reap, pid))
        self.end()
        return None


def _run(
    module_and_arguments: Sequence[str],
    env: Mapping[str, str],
    output: int,
    when_we_die: signal.Signals,
    *pass_fds: int,
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *module_and_arguments],
        env={"PYTHONUNBUFFERED": "1", **env},  # A pipe would otherwise hold its output back.
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=pass_fds,
        start_new_session=True,
        preexec_fn=partial(_before_exec, os.getpid(), when_we_die),
    )


def _before_exec(launcher: int, when_we_die: signal.Signals) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The router blocks some while it starts.
    kinship.end_with(launcher, when_we_die)


def _reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _kill_unwanted(forking: asyncio.Task[Process | None]) -> None:
    if not forking.cancelled() and (process := forking.result()):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
