"""A contender that is served over HTTP, and frozen while it waits for its turn."""

import ctypes
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from anycard.bench import load, traffic
from anycard.bench.client import Client
from anycard.errors import AnycardError
from anycard.hardware import machine
from anycard.serve import signals
from anycard.serve.supervisor.engine_process import PR_SET_PDEATHSIG
from anycard.serve.supervisor.restarts import STOP_S
from comparison.measures import LONG, Measure

HOST = "127.0.0.1"
LONGEST_START_S = 900
TUNING_VARIABLES = ("VLLM_", "ANYCARD_", "OMP_", "KMP_", "GOMP_", "ONEDNN_", "TORCH_", "GLIBC_")
NOT_TUNING = ("VLLM_API_KEY", "ANYCARD_CACHE")


@dataclass(frozen=True)
class Recipe:
    kind: str  # Of checkpoint.
    measures: tuple[Measure, ...]
    baseline: bool = False
    family: str = ""  # Of model.
    flags: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)


class Served:
    def __init__(self, name: str, recipe: Recipe, model: Path, log: Path) -> None:
        self.name, self.measures = name, recipe.measures
        self.step_bytes = traffic.of(str(model)).step_bytes
        self._recipe, self._model, self._log = recipe, model, log

    def __enter__(self) -> "Served":
        with socket.create_server((HOST, 0)) as listener:
            port = listener.getsockname()[1]
        command = [sys.executable, "-m", "anycard", "vllm"]
        command += ["--baseline"] if self._recipe.baseline else []
        command += ["serve", str(self._model), "--host", HOST, "--port", str(port)]
        env = {name: value for name, value in os.environ.items() if name != "VLLM_API_KEY"}
        libc, started = ctypes.CDLL(None), time.perf_counter()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, *self._recipe.flags],
                env=env | dict(self._recipe.variables),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                preexec_fn=lambda: libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM),
            )
        self.client = Client(f"http://{HOST}:{port}")
        try:
            self._load = self._wait_until_ready(self.client)
            with self.turn():
                self.start_s = time.perf_counter() - started
                for measure in self.measures:  # Kernels allocate or compile for each new size.
                    if measure != LONG:  # Its steps are those of `decode`, and its prompt is slow.
                        self._load.wave(measure.streams, measure.prompt_tokens, 8)
        except BaseException:
            self.__exit__()
            raise
        bound = re.search(r"core ids=\[([\d, ]+)\]", machine.read(self._log))
        self.threads = len(bound[1].split(",")) if bound else None
        return self

    def __exit__(self, *_: object) -> None:
        with signals.postponed():
            self._signal(signal.SIGCONT)
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_S)
            self._signal(signal.SIGKILL)
            self._process.wait()

    def rate(self, measure: Measure) -> float:
        with self.turn():
            wave = self._load.wave(measure.streams, measure.prompt_tokens, measure.steps + 1)
        counts = {(reply.prompt_tokens, reply.arrivals[-1].tokens) for reply in wave}
        if counts != {(measure.prompt_tokens, measure.steps + 1)}:
            raise self._failure(f"did not run the tokens of {measure.name}")
        if not measure.steps:
            return measure.prompt_tokens / load.first_token_s(wave[0])
        if (rate := load.decode_rate(wave)) is None:
            raise self._failure(f"did not decode {measure.streams} streams together")
        return rate

    def peak_bytes(self) -> int:
        """The sum of its processes' peaks, in which a library that they share counts each time."""
        server = psutil.Process(self._process.pid)
        family = [server, *server.children(recursive=True)]
        statuses = "".join(machine.read(Path(f"/proc/{one.pid}/status")) for one in family)
        return sum(map(int, re.findall(r"VmHWM:\s+(\d+) kB", statuses))) << 10

    def settings(self) -> dict[str, object]:
        inherited = {name for name in os.environ if name.startswith(TUNING_VARIABLES)}
        return {
            "flags": " ".join(self._recipe.flags),
            "variables": " ".join(map("=".join, self._recipe.variables.items())),
            "inherited": " ".join(sorted(inherited.difference(NOT_TUNING))),
        }

    def _wait_until_ready(self, client: Client) -> load.Load:
        deadline = time.monotonic() + LONGEST_START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(AnycardError):
                return load.Load(client, client.model().name)
            time.sleep(0.2)
        raise self._failure("did not start")

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lets the server run, and freezes it again afterwards."""
        self._signal(signal.SIGCONT)
        try:
            self._load.wave(1, 1, 1)  # Timers that fell due during the freeze fire now.
            yield
        except AnycardError as error:
            raise self._failure(f"failed: {error.cause}") from None
        self._signal(signal.SIGSTOP)

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _failure(self, what: str) -> AnycardError:
        return AnycardError(f"{self.name} {what}", f"Run `anycard explain {self._log}`.")
