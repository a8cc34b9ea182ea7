"""Runs the engine in the foreground, restarts it, and says when it answers or why it failed."""

import errno
import math
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2

from anycard import http_client
from anycard.errors import AnycardError
from anycard.process import say
from anycard.profile.exposure import RESTART_POLICY
from anycard.serve import limits, signals
from anycard.serve.supervisor import log_file, output
from anycard.serve.supervisor.engine_process import RESTARTS, EngineProcess
from anycard.serve.supervisor.policy import Policy

FIRST_PROMPT = "The capital of France is"
STOP_S = 10
PORTS = range(8000, 9000)


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @property
    def url(self) -> str:
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def free_address(host: str, port: str) -> Address:
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise AnycardError(f"'{port}' is not a port", "Use a number from 1 to 65535.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, int(port)), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AnycardError(
                f"port {port} is in use", "Stop what listens there, or pick another: PORT=, --port."
            ) from None
        raise AnycardError(
            f"cannot listen on {host}:{port}: {error.strerror}",
            "Use an address of this machine, and a port above 1023.",
        ) from None
    return Address(host, int(port))


def first_free(host: str, held: Collection[int]) -> Address:
    """`held` are the ports of servers that may not be listening yet."""
    for port in PORTS:
        try:
            if port not in held:
                return free_address(host, str(port))
        except AnycardError as error:
            if "in use" not in error.cause:
                raise
    raise AnycardError(f"ports {PORTS[0]} to {PORTS[-1]} are in use", "Name one with --port.")


def run(
    command: Sequence[str],
    env: Mapping[str, str],
    address: Address,
    drain_s: int = 0,
    head: tuple[str, int] | None = None,
    *,
    show_steps: bool = False,
) -> int:
    """Serve until we are told to stop or a restart is no use; return the exit status.

    `drain_s` is how long the engine lets its requests finish after a stop. With a `head`, this
    host follows that one, and has no server of its own. `show_steps` is for a person to watch,
    while the log goes to a file.
    """
    docker_restarts_us = env.get(RESTART_POLICY) in ("always", "unless-stopped")
    # Such a container must remember across a reboot that it has served. Its hostname is its id.
    served_marker = Path.home() / f".served-{socket.gethostname()}"
    stopper = _Stopper(max(drain_s, 0) + STOP_S)
    policy = Policy(has_served=docker_restarts_us and served_marker.exists())
    # The API server kills a hung engine itself. We kill an API server that hangs.
    silence_s = 2 * limits.read(env).hang_s
    if os.isatty(1) and not env.get(log_file.VARIABLE):  # Through a pipe, vLLM drops its colours.
        env = {"VLLM_LOGGING_COLOR": "1", **env}
    with output.relayed(env, show_steps=show_steps), signals.handled(stopper.ask):
        while not stopper.asked:
            engine = EngineProcess(command, {**env, RESTARTS: str(policy.restarts)})
            stopper.watch(engine.process)
            if head:
                engine.follow(head)
            else:
                announcing = (engine, address, env.get("VLLM_API_KEY"), show_steps)
                threading.Thread(target=_announce, args=announcing, daemon=True).start()
            on_ready = served_marker.touch if docker_restarts_us else lambda: None
            served_s = engine.wait(silence_s, on_ready)
            status = engine.process.returncode
            is_clean = status in (0, -signal.SIGTERM)
            if stopper.asked or (is_clean and served_s is None and not policy.has_served):
                signal.alarm(0)
                return int(not (is_clean or stopper.forced))
            if reason := policy.verdict(served_s):
                engine.said.explain(status)
                if policy.has_served:
                    say(f"the engine is not started again: {reason}. Fix the cause above.")
                if policy.has_served and docker_restarts_us:  # Exiting would only start us again.
                    say("the container stays up, unhealthy, until you stop or restart it")
                    stopper.sleep(math.inf)
                return 1
            say(f"the engine ended, so it is started again (restart {policy.restarts})")
            stopper.sleep(policy.pause_s)
    signal.alarm(0)
    return 0


@dataclass
class _Stopper:
    """The signal handlers that stop the engine. They take no lock, since signals can nest."""

    limit_s: int
    engine: subprocess.Popen[bytes] | None = None
    asked: bool = False
    forced: bool = False

    def watch(self, engine: subprocess.Popen[bytes]) -> None:
        self.engine = engine
        if self.asked:  # While it was being started.
            self.force()

    def ask(self, number: int, _frame: object) -> None:
        if not self.asked:
            self.asked = True
            signal.signal(signal.SIGALRM, self.force)
            signal.alarm(min(self.limit_s, 2**31 - 1))
            if self.engine:
                self.engine.terminate()
        elif number == signal.SIGINT:  # `make` repeats a SIGTERM; only a person repeats Ctrl-C.
            self.force()

    def force(self, *_: object) -> None:
        self.forced = True
        if self.engine:
            self.engine.kill()

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.asked and time.monotonic() < deadline:
            time.sleep(0.2)


def _announce(engine: EngineProcess, address: Address, key: str | None, is_watched: bool) -> None:
    """Say when the server answers, and show its first completion."""
    started, api = time.monotonic(), f"{address.url}/v1"
    no_answer = (httpx2.HTTPError, ValueError, LookupError)
    # A key that cannot be sent in a header only costs these two lines.
    with suppress(AnycardError), http_client.direct(key, timeout_s=2) as http:
        while engine.process.returncode is None:
            try:
                model = http.get(f"{api}/models").json()["data"][0]["id"]
            except no_answer:
                time.sleep(0.5)
                continue
            say(f"{model} is ready at {api} after {time.monotonic() - started:.0f} s")
            question = {"model": model, "prompt": FIRST_PROMPT, "max_tokens": 8, "temperature": 0}
            with suppress(*no_answer):  # An embedding model has no completions.
                reply = http.post(f"{api}/completions", json=question, timeout=60)
                say(f"{FIRST_PROMPT!r} -> {reply.json()['choices'][0]['text']!r}")
                if is_watched:
                    say("`anycard chat` in another terminal talks to it, and Ctrl-C stops it")
            return
