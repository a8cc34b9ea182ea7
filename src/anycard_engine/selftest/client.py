"""Starts the subprocess that runs trials, and notices when a kernel crashes or hangs it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress

from anycard.serve.supervisor import ending
from anycard_engine.launch import spare
from anycard_engine.refusal import MAIN_PID
from anycard_engine.selftest.trial import NOT_OFFERED, Outcome, Trial

# A trial takes a second, but the driver may first compile a kernel that came as PTX.
TIME_LIMIT_S = 300
MODULE = "anycard_engine.verify.worker"


class WorkerProcess:
    """Runs `verify.worker` on one device. It is started on demand, and afresh after any fault."""

    def __init__(self, device: str, env: Mapping[str, str] | None = None) -> None:
        self._device, self._env = device, dict(env or {})
        self._child: subprocess.Popen[bytes] | spare.Spare | None = None
        self._cannot_start = False

    def attempt(self, trial: Trial) -> Outcome:
        if self._cannot_start or not (self._child or self._start()):
            self._cannot_start = True
            self.close()
            return Outcome("unchecked", "a second process cannot start on this card")
        assert self._child
        try:
            self._pipe.send(trial)
            answered = self._pipe.poll(TIME_LIMIT_S)
            outcome = self._pipe.recv() if answered else Outcome("crashed", "it hung")
        except (EOFError, OSError):
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            # SIGKILL comes from outside, as when the host's memory runs out.
            outcome = Outcome("unchecked" if status == -signal.SIGKILL else "crashed", str(cause))
        if outcome.result != "right" and outcome != NOT_OFFERED:
            self.close()  # After an error, a GPU context fails every later call.
        return outcome

    def close(self) -> None:
        """Ends the process, which must be done before vLLM measures the card's free memory."""
        if self._child:
            if self._child.poll() is None:
                ending.end([self._child.pid])
            self._child.wait()
            self._pipe.close()
            self._scratch.cleanup()
            self._child = None

    def _start(self) -> bool:
        self._scratch = tempfile.TemporaryDirectory(prefix="anycard-")
        overrides = self._env | {
            MAIN_PID: "",
            "ANYCARD_KERNEL_CHECK": "0",
            "TMPDIR": self._scratch.name,
            "VLLM_DISABLED_KERNELS": "",
        }
        is_quiet = os.environ.get("VLLM_LOGGING_LEVEL") != "DEBUG"
        with suppress(EOFError, ConnectionError):
            if forked := spare.take():
                self._child, self._pipe = forked, forked.pipe
                forked.run(MODULE, self._device, overrides, is_quiet)
            else:
                self._spawn(overrides, subprocess.DEVNULL if is_quiet else None)
            # The worker sends None once it is ready.
            return self._pipe.poll(TIME_LIMIT_S) and self._pipe.recv() is None
        return False

    def _spawn(self, overrides: Mapping[str, str], output: int | None) -> None:
        self._pipe, child_pipe = multiprocessing.Pipe()
        with child_pipe:
            self._child = subprocess.Popen(
                [sys.executable, "-m", MODULE, str(child_pipe.fileno()), self._device],
                env={**os.environ, **overrides},
                pass_fds=[child_pipe.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
