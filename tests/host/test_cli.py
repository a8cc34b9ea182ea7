import argparse
import os
import re
import socket
import subprocess
import sys
import tomllib
from http.server import BaseHTTPRequestHandler

import pytest

from anycard import cli
from anycard.build import pins
from anycard.errors import AnycardError
from anycard.hardware import isa
from support.http import local_server
from support.servers import ROOT, free_port


@pytest.fixture
def refusal(tmp_path):
    """Runs the command as a user would, and returns the one line that it must print."""

    def run(*arguments, **env):
        places = {"ANYCARD_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hf")}
        done = subprocess.run(
            [sys.executable, "-m", "anycard", *arguments],
            env={**os.environ, "PYTHONPATH": str(ROOT / "src"), **places, **env},
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
        assert not (tmp_path / "cache").exists(), "it began to build before it refused"
        return done.stderr

    return run


@pytest.fixture
def serve(tmp_path):
    def arguments(model):
        (tmp_path / "p.yaml").write_text(f"model: {model}\n")
        return "serve", str(tmp_path / "p.yaml"), "--port", str(free_port())

    return arguments


def test_help_imports_nothing_heavy():
    code = (
        "import sys\nfrom anycard.cli import main\n"
        "try: main(['--help'])\nexcept SystemExit: print(*sys.modules)"
    )
    env = {"PYTHONPATH": str(ROOT / "src")}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert "serve" in output
    assert not {"yaml", "torch", "rattler", "huggingface_hub", "urllib.request"} & set(
        output.splitlines()[-1].split()
    )


@pytest.mark.parametrize(
    "command",
    [*sorted(cli.COMMANDS.keys() - {"vllm", "python"}), "bench --kernels"],
)
def test_every_option_says_what_it_is_for(command, monkeypatch):
    """A help that gives only the default leaves the reader to guess what is being set."""
    helps = {}
    add_argument = argparse._ActionsContainer.add_argument

    def recording(self, *names, **settings):
        helps[names[-1]] = settings.get("help", "")
        return add_argument(self, *names, **settings)

    monkeypatch.setattr(argparse._ActionsContainer, "add_argument", recording)
    with pytest.raises(SystemExit):
        cli.main([*command.split(), "--help"])
    assert len(helps) > 1
    assert [name for name, text in helps.items() if not text or text.startswith("default")] == []


def test_unknown_command(refusal):
    assert "anycard --help" in refusal("launch")


def test_unknown_profile(refusal):
    assert "Did you mean 'smollm2-360m'?" in refusal("serve", "smolm2-360")


def test_port_in_use(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port} is in use" in refusal("serve", "--port", port)


def test_missing_model_folder(refusal, serve, tmp_path):
    assert "no model folder" in refusal(*serve(tmp_path / "gone"))
    assert "holds no config.json" in refusal(*serve(tmp_path))


def test_unreachable_hub(refusal, serve):
    nobody = f"http://127.0.0.1:{free_port()}"
    assert "cannot reach 127.0.0.1" in refusal(*serve("org/name"), HF_ENDPOINT=nobody)


@pytest.mark.parametrize(
    ("status", "code", "said"),
    [
        (401, "RepoNotFound", "has no model org/name"),
        (403, "GatedRepo", "is gated"),
        (404, "RevisionNotFound", "has no revision"),
        (404, "EntryNotFound", "has no config.json"),
    ],
)
def test_model_that_the_hub_does_not_give(refusal, serve, status, code, said):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with local_server(Hub) as url:
        line = refusal(*serve("org/name"), HF_ENDPOINT=url, HF_TOKEN="hf_secret")
    assert said in line
    assert "hf_secret" not in line


def test_no_docker_engine(refusal, tmp_path):
    assert "no Docker engine" in refusal("image", "cpu", DOCKER_HOST=f"unix://{tmp_path}/none")


def test_unknown_target(refusal):
    assert "Set TARGET to" in refusal("image", "tpu")


@pytest.mark.parametrize("level", isa.BEST_FIRST, ids=lambda level: level.name)
def test_each_cpu_gets_the_best_set_that_it_runs(level):
    assert isa.choose(level.cpu_flags | {"sse2"}) is level


def test_unsupported_cpus_are_told_what_they_lack():
    with pytest.raises(AnycardError, match="lacks avx2, f16c, fma"):
        isa.choose(frozenset({"sse2", "avx"}))
    with pytest.raises(AnycardError, match=r"built for avx512, .* lacks avx512bw.*ISA=avx2 make"):
        isa.choose(isa.BEST_FIRST[-1].cpu_flags, "AVX512")


def test_a_closed_pipe_is_no_error():
    command, env = [sys.executable, "-m", "anycard", "cards"], {"PYTHONPATH": str(ROOT / "src")}
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(command, env=env, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_the_version_is_the_packages_and_names_vllm(capsys):
    stated = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(["--version"])
    assert capsys.readouterr().out == f"anycard {stated} (vLLM {pins.load().vllm_version})\n"


def test_help_has_every_command_once_under_a_task(capsys):
    with pytest.raises(SystemExit):
        cli.main([])
    text = capsys.readouterr().out
    modules = {file.stem for file in ROOT.glob("src/anycard/commands/[a-z]*.py")}
    assert sorted(re.findall(r"^  ([a-z]+)  ", text, re.MULTILINE)) == sorted(modules)
    assert "\nRun models:\n  up " in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(("typed", "ours"), [("ps", "status"), ("LS", "list"), ("prnue", "prune")])
def test_a_mistyped_command_or_another_tools_is_answered_with_ours(typed, ours, capsys):
    assert cli.main([typed]) == 2
    assert f"Did you mean '{ours}'?" in capsys.readouterr().err
