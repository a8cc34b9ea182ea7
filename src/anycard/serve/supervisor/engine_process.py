"""One run of the engine's processes, from their start until none is left."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from anycard.explain import transcript
from anycard.process import say
from anycard.serve.supervisor import ending

# A pipe to which each API server writes its pid every second, once it serves.
HEARTBEAT = "ANYCARD_HEARTBEAT"
RESTARTS = "ANYCARD_RESTARTS"
PR_SET_PDEATHSIG = 1
TICK_S = 0.5
TEMPORARY_BYTES = 4 << 20
IN_MEMORY = "/dev/shm"


class EngineProcess:
    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        prctl = ctypes.CDLL(None).prctl  # Looked up here, since a forked child may not take locks.
        self._heartbeat_read, self._heartbeat_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        # The pipe is passed as a path, since vLLM's other API servers inherit no descriptors.
        ours = {HEARTBEAT: f"/proc/{os.getpid()}/fd/{self._heartbeat_write}"}
        ours |= {"PYTHONUNBUFFERED": "1"}  # Through a pipe, the engine would hold its output back.
        self.process = subprocess.Popen(
            command,
            env=ours | dict(env) | _room_for_temporary_files(env),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT if os.path.sameopenfile(1, 2) else subprocess.PIPE,
            start_new_session=True,  # So Ctrl-C reaches the engine once, through us.
            preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
        )
        self.said = transcript.Transcript({1: self.process.stdout, 2: self.process.stderr})
        self._ready_at: float | None = None

    def wait(self, silence_s: float, on_ready: Callable[[], None]) -> float | None:
        """Wait for the engine to end, and return how long it served, or None if it never did.

        An API server that sends no heartbeat for `silence_s` is killed.
        """
        # We count ticks for each pid, since a clock would also count a machine's suspend.
        silent_ticks: dict[int, int] = {}
        while self.process.poll() is None:
            time.sleep(TICK_S)
            silent_ticks = {pid: ticks + 1 for pid, ticks in silent_ticks.items()}
            with suppress(BlockingIOError):
                silent_ticks |= dict.fromkeys(
                    map(int, os.read(self._heartbeat_read, 1 << 20).split()), 0
                )
                if self._ready_at is None:
                    self._ready_at = time.monotonic()
                    with suppress(OSError):
                        on_ready()
            if max(silent_ticks.values(), default=0) * TICK_S > silence_s:
                say(f"the API server has been silent for {silence_s:g} s, so it is killed")
                ending.end([self.process.pid])
                self.process.wait()
        served_s = None if self._ready_at is None else time.monotonic() - self._ready_at
        ending.end_session(self.process.pid)
        self.said.drain()
        os.close(self._heartbeat_read)
        os.close(self._heartbeat_write)
        return served_s

    def follow(self, head: tuple[str, int]) -> None:
        """End this headless node when the head node ends. vLLM would wait for it for ever."""
        threading.Thread(target=self._end_with_head, args=(head,), daemon=True).start()

    def _end_with_head(self, head: tuple[str, int]) -> None:
        while self.process.poll() is None:
            try:  # The head listens there for as long as its engine lives.
                link = socket.create_connection(head, timeout=5)
            except OSError:
                time.sleep(1)
                continue
            with link, suppress(OSError):
                self._ready_at = self._ready_at or time.monotonic()
                link.settimeout(None)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                    link.setsockopt(socket.IPPROTO_TCP, option, 5)
                link.recv(1)
            if self.process.poll() is None:
                say("the head has gone")
                ending.end([self.process.pid])
            return


def _room_for_temporary_files(env: Mapping[str, str]) -> dict[str, str]:
    """Move TMPDIR to memory if its disk is full, as the engine cannot start without it."""
    folder = env.get("TMPDIR") or "/tmp"
    with suppress(OSError):
        if shutil.disk_usage(folder).free < TEMPORARY_BYTES <= shutil.disk_usage(IN_MEMORY).free:
            say(f"warning: {folder} is full, so the engine's temporary files go to {IN_MEMORY}")
            return {"TMPDIR": IN_MEMORY}
    return {}
