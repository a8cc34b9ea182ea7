"""A real model's day: it is pulled, listed, chatted with, watched, removed and pruned."""

import json
import re
import subprocess
import sys

import psutil
import pytest

from anycard import cache
from anycard.serve.supervisor import ending
from support.servers import ROOT, user_env
from support.terminal import CTRL_C, CTRL_D, ENTER, Chat, Terminal

MODEL, SHORT = "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2-135m-instruct"
ANYCARD = [sys.executable, "-P", "-m", "anycard"]
LOAD_S = 1800  # The first start may have to build the engine.


@pytest.fixture
def env(tmp_path):
    """It shares only the built engine with the rest of the machine."""
    found = user_env(
        PYTHONPATH=str(ROOT / "src"),
        ANYCARD_CACHE=str(cache.root()),
        HF_HOME=str(tmp_path / "hf"),
        HF_HUB_CACHE=str(tmp_path / "hf/hub"),
        OLLAMA_MODELS=str(tmp_path / "ollama"),
        XDG_STATE_HOME=str(tmp_path / "state"),
        DOCKER_HOST=f"unix://{tmp_path}/none",
        VLLM_API_KEY="a-key-for-this-test",
    )
    yield found
    subprocess.run([*ANYCARD, "down"], env=found, capture_output=True)


def test_a_model_is_pulled_listed_chatted_with_watched_removed_and_pruned(env, tmp_path):
    def anycard(*words, status=0, piped="", **variables):
        command = [*ANYCARD, *words]
        done = subprocess.run(
            command, env=env | variables, input=piped, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout if status == 0 else done.stderr

    def listed():
        return {row["name"]: row for row in json.loads(anycard("list", "--json"))["models"]}

    with Terminal([*ANYCARD, "pull", MODEL], env) as pull:
        assert pull.wait(600) == 0, pull.text
        assert re.search(r"(\d+\.\d)/\1 MiB", pull.text)  # The progress bar has reached its end.
    assert listed().keys() == {MODEL} and listed()[MODEL]["size_bytes"] > 250 << 20

    with Chat([*ANYCARD, "chat", SHORT, "--temperature=0"], env) as chat:
        assert "`anycard down router` stops it" in chat.ready(LOAD_S)
        assert "Paris" in chat.send("What is the capital of France?", LOAD_S)
        assert "Paris" in chat.send("Which city did you just name?")

        with Terminal([*ANYCARD, "top", "--interval=0.5"], env, columns=140, rows=24) as top:
            top.until(lambda text: re.search(rf"{MODEL} +loaded +\d+(\.\d)?[MG]iB", text))
            # The answer must last for several of top's readings. This one has over 1,500 tokens.
            chat.type(
                f"Write a very long story that begins with the words: Once upon a time{ENTER}"
            )
            chat.until("Once upon a time,")
            top.until(lambda text: re.search(r"% +[1-9]\d*\.\d +\d+ +1 +0", text))
            chat.type(CTRL_C)
            chat.ready()
            top.until(
                lambda text: re.search(r"% +0\.0 +0 +0 +0", text)
            )  # The engine has stopped too.
            top.type("q")
            assert top.wait() == 0 and top.is_restored

        chat.type(CTRL_D)
        assert chat.wait() == 0 and chat.is_restored

    answer = anycard("chat", SHORT, "--temperature=0", piped="What is the capital of Italy?")
    assert "Rome" in answer and "\x1b" not in answer

    assert "in use by router" in anycard("rm", SHORT, status=1)
    identity = (tmp_path / "state/anycard/servers/router/process").read_text()
    processes = psutil.Process(int(identity.split()[0])).children(recursive=True)
    assert anycard("down") == "Stopped router.\n"
    assert processes and not any(map(ending.is_alive, processes))
    assert f"Removed {MODEL}" in anycard("rm", SHORT)
    assert listed() == {} and not list(tmp_path.glob("hf/hub/models--*"))

    old = tmp_path / "cache/vllm-0123456789abcdef"
    old.mkdir(parents=True)
    (old / "module.py").write_bytes(b"#" * (2 << 20))
    (notes := old.with_name("notes.txt")).touch()
    assert f"Removed {old.name}" in anycard("prune", ANYCARD_CACHE=str(old.parent))
    assert notes.exists() and not old.exists()
