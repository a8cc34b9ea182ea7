"""A real router in a fork of this process, with the real planner, and stubs for its engines."""

import asyncio
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests

from anycard.hardware import catalog
from anycard.profile.profiles import Profile
from anycard.serve.devices import Device
from anycard.serve.router import machine
from anycard.serve.router.handover import Handover
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings
from anycard_engine.router import __main__ as router_main
from support import sized_models, stub_engine

GIB = 1 << 30


class StubLauncher:
    async def prepare(self, env):
        pass

    async def start(self, arguments, env, output):
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-IS", stub_engine.__file__, *arguments),
            env=env,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    async def close(self):
        pass


class Router:
    def __init__(self, folder):
        self.folder, self.headers, self.process = folder, {}, None
        self.clients = ThreadPoolExecutor(32)
        self.later = self.clients.submit

    def model(self, name, gib=0, config=None, **faults):
        path = self.folder / name
        sized_models.checkpoint(path, gib)
        if config:
            own = json.loads((path / "config.json").read_text())
            (path / "config.json").write_text(json.dumps(own | config))
        (path / "stub.json").write_text(json.dumps(faults))
        return Model(name, Profile(str(path), None, {}, {}), gib * GIB, 0)

    def start(self, *models, card=None, env=None, **options):
        models = [self.model(one) if isinstance(one, str) else one for one in models]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            settings = Settings(port=port, **{"memory_bytes": 64 * GIB} | options)
            here = machine.find("cpu", settings, {})
            if card:
                gpu = catalog.gpu_named(card)
                capacity = machine.memory.capacity(gpu, 1)
                here = machine.Machine("cuda", [Device(gpu)], [capacity], 64 * GIB, may_sleep=True)
            given = Handover(settings, here, models, listener.fileno())
            self.process = multiprocessing.get_context("fork").Process(
                target=self._run, args=(given, env or {})
            )
            self.process.start()
        self.url = f"http://127.0.0.1:{port}"
        if key := (env or {}).get("VLLM_API_KEY"):
            self.headers = {"Authorization": f"Bearer {key}"}
        self.until(lambda: self.get("/health").ok)
        return self

    def _run(self, given, env):
        os.environ |= {"STUB_EVENTS": str(self.folder / "events"), **env}
        with (self.folder / "log").open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1)  # noqa: SIM115
        router_main.logging.getLogger().handlers.clear()
        # The stubs hold no weights, so sleep must not depend on this machine's free memory.
        psutil.virtual_memory = lambda: type("Memory", (), {"available": 64 * GIB})
        router_main.main(given, StubLauncher())

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=30, **{"headers": self.headers} | options)

    def post(self, path, body=None, **options):
        options = {"headers": self.headers, "timeout": 30} | options
        return requests.post(self.url + path, json=body, **options)

    def chat(self, model, text="hi", path="/v1/chat/completions", **fields):
        body = {"model": model, "messages": [{"role": "user", "content": text}], **fields}
        return self.post(path, body, stream=bool(fields.get("stream")))

    def status(self, name):
        return next(
            one for one in self.get("/router/status").json()["models"] if one["name"] == name
        )

    def states(self):
        models = self.get("/router/status").json()["models"]
        return {one["name"]: one["state"] for one in models if one["state"] != "unloaded"}

    def events(self, what):
        file = self.folder / "events"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [event for event in map(json.loads, lines) if event["what"] == what]

    def starts(self):
        return [event["model"] for event in self.events("start")]

    def release(self):
        (self.folder / "go").touch()

    def living(self):
        """The models that have a process left."""
        return [
            event["model"]
            for event in self.events("start")
            if any(map(_is_alive, (event["pid"], event["worker"])))
        ]

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


def _is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def router(tmp_path):
    """Every test also shows that a stop is clean, and that nothing raised a traceback."""
    made = Router(tmp_path)
    yield made
    made.release()
    if made.process.is_alive():
        os.kill(made.process.pid, signal.SIGTERM)
    made.process.join(30)
    status, left = made.process.exitcode, made.living()
    made.process.kill()
    made.clients.shutdown()
    assert (status, left) == (0, []), made.log
    assert not any(Path(event["env"]["TMPDIR"]).exists() for event in made.events("start"))
    tracebacks = [line for line in made.log.splitlines() if line.startswith("Traceback")]
    assert not tracebacks and "was never retrieved" not in made.log, made.log
