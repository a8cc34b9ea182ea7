"""Tab completion, through the real shells where they are installed."""

import os
import shutil
import subprocess
import sys

import pytest

from anycard import cli
from anycard.completion import PASS_THROUGH, arguments
from anycard.serve.servers import records, remembered
from support.hub_caches import MODEL, gguf, private_places, store

BASH = """
eval "$(anycard completion bash)"
COMP_LINE=$1 COMP_POINT=${#1} COMP_TYPE=9
_python_argcomplete anycard
printf '%s\\n' "${COMPREPLY[@]}"
"""
# zsh completes only in its line editor, so a second one is driven through a pseudo-terminal.
ZSH = r"""
zmodload zsh/zpty
zpty inner zsh -f -i
zpty -w inner 'autoload compinit; compinit -D -u; eval "$(anycard completion zsh)"'
zpty -w inner 'show() { print "\nLINE<$BUFFER>END" }; zle -N show; bindkey "^B" show; print RE""ADY'
zpty -r inner _ '*READY*'
zpty -n -w inner "$1"$'\t\002'
zpty -r inner seen '*LINE<anycard*>END*'
zpty -d inner
print -r -- ${${seen##*LINE<}%%>END*}
"""


@pytest.fixture(autouse=True)
def places(monkeypatch, tmp_path):
    cache = private_places(monkeypatch, tmp_path)
    store(cache, "Org/Some-Model", MODEL)
    store(cache, "Org/Other-GGUF", {f"Other-{tag}.gguf": gguf(tag) for tag in ("Q4_K_M", "Q8_0")})
    records.folder("my-server").mkdir(parents=True)
    remembered.keep(remembered.Settings("my-old-server", "a/b", [], "/", False, []))
    (tmp_path / "vllm.log").touch()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/anycard").write_text(f'#!/bin/sh\nexec {sys.executable} -m anycard "$@"\n')
    (tmp_path / "bin/anycard").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("HOME", str(tmp_path))


def shell(name, *words):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    done = subprocess.run([name, *words], capture_output=True, text=True, timeout=60, check=True)
    return done.stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pu", ["pull"]),
        ("rm ", ["Org/Other-GGUF:Q4_K_M", "Org/Other-GGUF:Q8_0", "Org/Some-Model"]),
        ("rm org/other-gguf:q8", ["Q8_0"]),  # Bash replaces only what follows the colon.
        ("up smollm2-36", ["smollm2-360m"]),
        ("up --dry-run Org/S", ["Org/Some-Model"]),
        ("up --max-model-l", ["--max-model-len"]),
        ("up x --target r", ["rocm"]),
        ("check x --card arc-b58", ["arc-b580"]),
        ("up my-o", ["my-old-server"]),
        ("router --native smollm2-360m Org/S", ["Org/Some-Model"]),
        ("logs -f ", ["my-server"]),
        ("explain v", ["vllm.log"]),
        ("render k8s smollm2-36", ["smollm2-360m"]),
        ("nonsense --d", []),
    ],
)
def test_bash(typed, offered):
    words = shell("bash", "-c", BASH, "bash", f"anycard {typed}").split()
    assert [word.replace("\\", "") for word in words] == offered


def test_zsh():
    line = shell("zsh", "-f", "-c", ZSH, "zsh", "anycard rm Org/Other-GGUF:Q8")
    assert line.replace("\\", "").split() == ["anycard", "rm", "Org/Other-GGUF:Q8_0"]


def test_fish():
    script = "anycard completion fish | source; complete -C $argv[1]"
    assert shell("fish", "-N", "-c", script, "anycard prune --dr").startswith(
        "--dry-run\tprint what"
    )


@pytest.mark.parametrize("command", sorted(cli.COMMANDS.keys() - set(PASS_THROUGH)))
def test_every_command_declares_its_arguments_and_they_are_cached(command, monkeypatch):
    declared = arguments.of(command)
    assert declared
    monkeypatch.setattr("importlib.import_module", lambda _: pytest.fail("it was not cached"))
    assert arguments.of(command) == declared


def test_a_second_tab_imports_nothing_slow(tmp_path):
    line = "anycard up --card "
    env = {"_ARGCOMPLETE": "1", "COMP_LINE": line, "COMP_POINT": str(len(line))}
    env["_ARGCOMPLETE_STDOUT_FILENAME"] = str(tmp_path / "offered")
    for _ in range(2):
        command = [sys.executable, "-X", "importtime", "-m", "anycard"]
        done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert "arc-b580" in (tmp_path / "offered").read_text()
    assert "argcomplete" in done.stderr
    assert not {"docker", "httpx2", "rich", "anycard.check"} & set(done.stderr.split())
