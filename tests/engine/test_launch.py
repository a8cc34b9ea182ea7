"""Engines that are forked from a parent that has done the imports."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import requests
import tokenizers
import transformers
from vllm.tokenizers.hf import maybe_make_thread_pool

from anycard.serve.supervisor import ending
from anycard.serve.supervisor.engine_process import RESTARTS
from anycard_engine.launch import hazards, variables
from anycard_engine.launch.launcher import Launcher
from support import generating
from support.checkpoints import Case
from support.servers import free_port

thorough = pytest.mark.skipif(
    os.environ.get("THOROUGH") != "1", reason="it imports vLLM twice more; set THOROUGH=1"
)
OPTIONS = ["--max-model-len=128", "--kv-cache-memory-bytes=64M", "--skip-tokenizer-init"]
ROUTER = """
import asyncio, os, sys
from anycard_engine.launch.launcher import Launcher
async def main():
    assert not {"torch", "vllm"} & set(sys.modules)
    launcher = Launcher()
    await (await launcher.start(sys.argv[1:], os.environ, 2)).wait()
asyncio.run(main())
"""
READ_BY_IMPORTS = """
import json, os
from anycard_engine.launch import imports
read, real = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda env, name: read.add(name) or real(env, name)
imports.for_many_engines()
print(json.dumps(sorted(map(os.fsdecode, read))))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(generating.write(tmp_path_factory.mktemp("launch"), Case("gptq"))[0])


def eventually(condition, limit_s=300):
    deadline = time.monotonic() + limit_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_healthy(port):
    try:
        return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
    except requests.RequestException:
        return False


def parents():
    children = filter(ending.is_alive, psutil.Process().children())
    return [one for one in children if "anycard_engine.launch.parent" in one.cmdline()]


@pytest.fixture(autouse=True, scope="module")
def without_an_earlier_tests_choice():
    """vLLM writes this as soon as a test builds a config, and it would pass for the user's."""
    os.environ.pop("VLLM_WORKER_MULTIPROC_METHOD", None)


class Driver:
    """Calls a launcher as the router does, from tests that are not asynchronous."""

    def __init__(self, runner, folder):
        self.run, self.launcher, self.log = runner.run, Launcher(), folder / "log"
        self.env = dict(os.environ, VLLM_CACHE_ROOT=str(folder / "cache"))
        self.started = []

    def start(self, *arguments, **env):
        with self.log.open("wb") as log:
            starting = self.launcher.start(arguments, self.env | env, log.fileno())
            self.started.append(self.run(starting))
        return self.started[-1]

    def serve(self, model, *options, **env):
        port = free_port()
        engine = self.start("serve", model, f"--port={port}", *OPTIONS, *options, **env)
        eventually(lambda: is_healthy(port) or not psutil.pid_exists(engine.pid))
        assert is_healthy(port), self.log.read_text()
        return engine, f"http://127.0.0.1:{port}"

    def status(self, engine):
        return self.run(asyncio.wait_for(engine.wait(), 120))


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with asyncio.Runner() as runner:
        made = Driver(runner, tmp_path_factory.mktemp("driver"))
        yield made
        ending.end(engine.pid for engine in made.started if psutil.pid_exists(engine.pid))
        runner.run(made.launcher.close())
    assert not parents()


def test_a_forked_engine_has_its_own_session_output_and_variables(driver, model):
    engine, url = driver.serve(model, **{RESTARTS: "7"})
    server = psutil.Process(engine.pid)
    (core,) = server.children(recursive=True)
    assert (server.cmdline()[0], core.cmdline()[0]) == ("VLLM::APIServer", "VLLM::EngineCore")
    assert os.getsid(engine.pid) == os.getsid(core.pid) == engine.pid
    assert "anycard_engine_restarts 7.0" in requests.get(f"{url}/metrics", timeout=30).text
    assert "Checked on this card: CPUPacked" in driver.log.read_text()
    assert not [one for one in core.net_connections() if one.laddr.port == int(url.split(":")[2])]

    server.kill()
    assert driver.status(engine) == driver.status(engine) == -signal.SIGKILL
    eventually(lambda: not core.is_running(), 30)  # A zombie would count as running.


def test_engines_that_differ_only_in_late_variables_share_a_parent(driver):
    driver.run(driver.launcher.prepare(driver.env))
    before = parents()
    engine = driver.start("--version", ANYCARD_ROUTED="1", VLLM_API_KEY="k" * 32)
    assert driver.status(engine) == 0
    assert driver.log.read_text().startswith("0.")
    assert parents() == before and len(before) == 1


def test_a_refusal_is_one_line_and_status_2(driver, model):
    engine = driver.start("serve", model, f"--port={free_port()}", "--api-key=")
    assert driver.status(engine) == 2
    said = driver.log.read_text()
    assert said.splitlines()[-1].startswith("anycard: --api-key is empty")
    assert "Traceback" not in said


def test_two_ranks_are_forked_onto_cores_of_their_own(driver, model):
    engine, url = driver.serve(model, "--tensor-parallel-size=2")
    family = psutil.Process(engine.pid).children(recursive=True)
    ranks = [one for one in family if one.cmdline()[0].startswith("VLLM::Worker")]
    cores = {tuple(rank.cpu_affinity()) for rank in ranks}
    assert len(ranks) == 2 and len(cores) == min(2, len(os.sched_getaffinity(0)))
    assert all(rank.memory_full_info().uss < rank.memory_info().rss / 2 for rank in ranks)
    request = {"prompt": generating.PROMPTS[0], "max_tokens": 4, "ignore_eos": True}
    answer = requests.post(f"{url}/v1/completions", json=request, timeout=120).json()
    assert answer["usage"]["completion_tokens"] == 4
    os.kill(engine.pid, signal.SIGTERM)
    assert driver.status(engine) == 0
    eventually(lambda: not any(one.is_running() for one in family), 60)


def test_a_start_that_is_cancelled_leaves_no_engine(driver, model):
    async def cancelled():
        await driver.launcher.prepare(driver.env)
        starting = asyncio.create_task(driver.launcher.start(["serve", model], driver.env, 2))
        await asyncio.sleep(0.001)  # The request is sent, and the fork takes longer than this.
        assert starting.cancel()
        await asyncio.sleep(2)

    driver.run(cancelled())
    titles = [one.cmdline()[:1] for one in psutil.Process().children() if ending.is_alive(one)]
    assert ["VLLM::APIServer"] not in titles


def test_an_engine_outlives_its_parent_and_the_parent_is_replaced(driver, model):
    engine, url = driver.serve(model)
    (parent,) = parents()
    parent.kill()
    eventually(lambda: not parent.is_running())
    assert requests.get(f"{url}/health", timeout=30).ok
    os.kill(engine.pid, signal.SIGTERM)
    assert driver.status(engine) == 0
    assert driver.status(driver.start("--version")) == 0
    assert len(parents()) == 1


def test_nothing_outlives_a_router_that_is_killed(model, tmp_path):
    port = free_port()
    command = [sys.executable, "-c", ROUTER, "serve", model, f"--port={port}", *OPTIONS]
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stderr=log) as router:
        try:
            eventually(lambda: is_healthy(port) or router.poll() is not None)
            family = psutil.Process(router.pid).children(recursive=True)
        finally:
            router.kill()
    assert len(family) == 3, (tmp_path / "log").read_text()  # The parent, server and EngineCore.
    eventually(lambda: not any(map(ending.is_alive, family)), 60)
    psutil.wait_procs(family, timeout=5)  # Our own launcher may have made us adopt them.


@thorough
def test_a_parent_with_a_thread_gives_way_to_a_fresh_process(driver, tmp_path, capfd):
    (tmp_path / "planted.py").write_text(
        "import threading, time\n"
        "def register(): threading.Thread(target=time.sleep, args=(999,), daemon=True).start()\n"
    )
    info = tmp_path / "planted-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\nplanted = planted:register\n")
    engine = driver.start("--version", PYTHONPATH=f"{os.environ['PYTHONPATH']}:{tmp_path}")
    assert "anycard_engine" in psutil.Process(engine.pid).cmdline()
    assert driver.status(engine) == 0
    assert "none can be forked here: 2 threads are running" in capfd.readouterr().err


def test_the_imports_read_no_late_variable():
    command = [sys.executable, "-c", READ_BY_IMPORTS]
    printed = subprocess.check_output(command, env=variables.early(os.environ))
    read = json.loads(printed.splitlines()[-1])
    assert "VLLM_LOGGING_LEVEL" in read
    assert set(filter(variables.is_late, read)) <= {"TMPDIR"}  # A fork works that out again.


def test_a_running_thread_is_a_reason_not_to_fork():
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait, name="busy")
    thread.start()
    found = hazards.of_an_engine()
    stop.set()
    thread.join()
    assert "the thread busy is running" in found
    assert "the thread busy is running" not in hazards.of_an_engine()


def test_a_card_counts_as_touched_if_its_file_is_open_or_mapped(tmp_path):
    (tmp_path / "fd").mkdir()
    for number, file in enumerate(["/dev/null", "/dev/kfd", "/dev/dri/renderD128", "pipe:[7]"]):
        (tmp_path / f"fd/{number}").symlink_to(file)
    (tmp_path / "maps").write_text(
        "200000000-200400000 rw-s 00000000 00:05 467    /dev/nvidia-uvm\n"
        "7f0000000000-7f0000001000 r-xp 00000000 08:01 12    /usr/lib/libnvidia-ml.so.1\n"
    )
    assert hazards.gpu_files(tmp_path) == ["/dev/dri/renderD128", "/dev/kfd", "/dev/nvidia-uvm"]


def test_pooled_tokenizers_do_not_copy_their_merges():
    class Uncopied(list):
        def __deepcopy__(self, memo):
            raise AssertionError("the merges were copied")

    tokenizer = transformers.GPT2Tokenizer(
        vocab={"a": 0, "b": 1, "ab": 2}, merges=Uncopied([("a", "b")])
    )
    assert isinstance(tokenizer.backend_tokenizer.model, tokenizers.models.BPE)
    assert maybe_make_thread_pool(tokenizer, 2).encode("aba") == [2, 0]
