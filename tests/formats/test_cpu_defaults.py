"""What the CPU engine takes of the machine when no option says."""

import os
import re

import psutil
import pytest

from anycard.check.memory import GIB
from support import generating
from support.checkpoints import Case
from support.servers import ANYCARD, free_port, serving, user_env


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """The log, and the names of the processes."""
    folder, port = tmp_path_factory.mktemp("defaults"), free_port()
    model, _ = generating.write(folder, Case("gptq"))
    command = [ANYCARD, "vllm", "serve", model, "--skip-tokenizer-init"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with serving(command, port, folder / "log", env=user_env()):
        names = [child.name() for child in psutil.Process().children(recursive=True)]
        return (folder / "log").read_text(), names


def test_one_process_computes_on_every_core(started):
    log, names = started
    assert [name[:12] for name in names if name.startswith("VLLM::")] == ["VLLM::Engine"]
    assert "core ids=[" in log
    assert "reserved_cpus=[]" in log or len(os.sched_getaffinity(0)) > 16


def test_the_cache_takes_an_eighth_of_the_memory(started):
    taken, total = map(float, re.search(r"Auto set \(([\d.]+)/([\d.]+)\)", started[0]).groups())
    assert taken == pytest.approx(total / 8, abs=0.02)
    assert total <= psutil.virtual_memory().total / GIB + 0.01


def test_the_log_names_the_kernel_and_no_fallback(started):
    assert "CPUPacked runs on avx" in started[0]
    assert "slow fallback" not in started[0]
