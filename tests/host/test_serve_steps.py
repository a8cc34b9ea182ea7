"""What `serve` shows in place of vLLM's log, and what it takes in place of a profile."""

import argparse
import os
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from anycard.commands import serve
from anycard.errors import AnycardError
from anycard.serve import source
from anycard.serve.servers import foreground
from anycard.serve.supervisor import progress
from support.echo_server import own_places
from support.servers import ROOT, free_port
from support.terminal import Terminal

AT = "01-01 10:00:00"
START = f"""\
(APIServer pid=1) INFO {AT} [startup.py:96] non-default args: {{}}
(APIServer pid=1) WARNING {AT} [vllm.py:1921] TORCH_COMPILE_DISABLE is set, disabling torch.compile.
(EngineCore pid=2) INFO {AT} [standalone_model_runner.py:239] Loading model from scratch...
\rLoading safetensors checkpoint shards:  50% Completed | 1/2
\x1b[0;36m(Worker_TP0 pid=3)\x1b[0;0m \x1b[33mWARNING\x1b[0m {AT} [loader.py:128] A slow kernel.
(Worker_TP1 pid=4) WARNING {AT} [loader.py:128] A slow kernel.
(EngineCore pid=2) INFO {AT} [default_loader.py:572] Loading weights took 16.41 seconds
"""
FAILURE = f"""\
(EngineCore pid=2) ERROR {AT} [core.py:9] EngineCore failed to start.
(EngineCore pid=2) ERROR {AT} [core.py:9] Traceback (most recent call last):
(EngineCore pid=2) ERROR {AT} [core.py:9]   File "core.py", line 1, in run
(EngineCore pid=2) ERROR {AT} [core.py:9] torch.OutOfMemoryError: CUDA out of memory.
"""
# `serve` itself, round an engine that prints a log and fails.
SERVE = """
import sys, types
from anycard import cli
from anycard.commands import serve
engine = [sys.executable, "-c", "import sys; print(sys.argv[1]); sys.exit(1)", sys.argv[1]]
built = types.SimpleNamespace(vllm_command=lambda _: engine, environment=dict)
serve.installed.current = lambda: built
sys.exit(cli.main(["serve", *sys.argv[2:]]))
"""


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    return own_places(monkeypatch, tmp_path) | {"PYTHONPATH": str(ROOT / "src")}


def command(*words):
    return [sys.executable, "-c", SERVE, START + FAILURE, "model", f"--port={free_port()}", *words]


def test_a_terminal_gets_steps_and_the_cause_and_a_file_gets_the_log(env):
    with Terminal(command(), env, columns=300) as terminal:
        assert terminal.wait() == 1
    shown, explanation = terminal.text.split("anycard: the engine failed")
    [log] = Path("state/anycard/logs").absolute().iterdir()
    first, *lines = (line.partition(" (")[0] for line in shown.splitlines())
    assert f"log goes to {log}" in first
    assert [line.removeprefix("anycard: ") for line in lines] == [
        "starting the engine",
        "warning: A slow kernel.",
        "loading the weights",
        "error: EngineCore failed to start.",
        "error: torch.OutOfMemoryError: CUDA out of memory.",
        "compiling and warming up",
    ]
    assert b"loading the weights: 50%" in terminal.raw and "Cause (oom)" in explanation
    assert (START + FAILURE).encode() in log.read_bytes()
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_verbose_and_a_pipe_get_the_whole_log(env):
    with Terminal(command("--verbose"), env, columns=300) as terminal:
        assert terminal.wait() == 1 and FAILURE in terminal.text
    assert (START + FAILURE).encode() in subprocess.run(
        command(), env=env, capture_output=True
    ).stdout
    assert not Path("state/anycard/logs").exists()


def test_a_restart_shows_its_steps_again_however_the_log_arrives(tmp_path):
    log = f"{START}INFO:     Application startup complete.\nanycard: é is ready at \x1b]0;x\x07\n"
    log += 'INFO:     127.0.0.1:1 - "GET /Loading weights took HTTP/1.1" 200 OK\n'
    log += "anycard: the engine ended, so it is started again (restart 1)\n"
    with (tmp_path / "shown").open("w") as file:
        shown = progress.Progress(file.fileno())
    with shown.shown():
        for byte in (log + START).encode():
            shown.feed(bytes([byte]))
    steps = ["starting the engine", "loading the weights", "warning: A slow kernel."]
    steps.append("compiling and warming up")
    between = ["é is ready at ␛]0;x␇", "the engine ended, so it is started again (restart 1)"]
    lines = (tmp_path / "shown").read_text().replace("anycard: ", "").splitlines()
    assert lines == [*steps, *between, *steps]


def test_vllms_flags_win_and_the_server_is_listed_while_it_runs(monkeypatch):
    Path("mine.yaml").write_text("model: model\nargs: {max-model-len: 1024, seed: 1}")
    built = SimpleNamespace(vllm_command=list, environment=dict)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(serve.installed, "current", lambda: built)
    monkeypatch.setattr(
        serve.restarts, "run", lambda words, *_, **__: (words, foreground.existing())
    )
    port = str(free_port())
    argv = ["--max_model_len", "2048", "mine.yaml", "--port", port]
    words, [listed] = serve.main(argparse.ArgumentParser(), argv)
    assert {"model", "--max-model-len=2048", "--seed=1"} <= set(words)
    assert listed.url.endswith(port) and foreground.existing() == []


@pytest.mark.parametrize(
    "name", ["org/name", "model", "./model/", "model/config.json", "https://hf.co/org/name", "gpt2"]
)
def test_a_model_stands_in_for_a_profile(name):
    assert source.load(name, "cpu").model == name


def test_a_profile_keeps_its_names():
    Path("smollm2-360m").mkdir()
    Path("model/mine").write_text("model: org/mine")
    for name in ("smollm2-360m", "SmolLM2_360M", "configs/models/smollm2-360m"):
        assert source.load(name, "cpu").args["quantization"] == "sym_int4"
    assert source.load("model/mine", "cpu").model == "org/mine"
    with pytest.raises(AnycardError, match="there is no profile"):
        source.load("some/typo.yaml", "cpu")
