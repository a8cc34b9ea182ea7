"""Starts a real server for a test, and stops it by its own process group."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import requests

ROOT = Path(__file__).parents[2]
ANYCARD = ROOT / "scripts/anycard"
# Set for the engine's Python, in which some tests run; the host tool has its own.
ENGINE_ONLY = ("LD_PRELOAD", "PYTHONPATH", "ANYCARD_HIDDEN_CPU_FEATURES")
# vLLM writes this one as soon as a test builds a config, and a server would take it for the user's.
ENGINE_ONLY += ("VLLM_WORKER_MULTIPROC_METHOD",)


def user_env(**extra):
    return {name: value for name, value in os.environ.items() if name not in ENGINE_ONLY} | extra


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, log, timeout=1800, **popen):
    """Yields the server's URL once it is healthy."""
    popen.setdefault("env", user_env())
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **popen
        )
    try:
        deadline = time.monotonic() + timeout
        while not _healthy(url):
            assert server.poll() is None, f"the server ended:\n{log.read_text()[-6000:]}"
            assert time.monotonic() < deadline, f"no start:\n{log.read_text()[-6000:]}"
            time.sleep(0.3)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGTERM)
        try:
            server.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def engine_socket(pid):
    """The path at which an engine of a router's listens."""
    paths = {one.laddr for one in psutil.Process(pid).net_connections("unix")}
    [path] = [path for path in paths if Path(path).name == "api"]
    return path


def _healthy(url):
    with contextlib.suppress(requests.RequestException):
        return requests.get(f"{url}/health", timeout=5).ok
    return False
