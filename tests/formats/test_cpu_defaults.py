"""What the CPU engine takes of the machine when no option says."""

import os
import re
from types import SimpleNamespace

import psutil
import pytest
import requests

from anycard.check.memory import GIB
from support import generating
from support.checkpoints import Case
from support.servers import ANYCARD, free_port, serving, user_env


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    """The log, the names of the processes, and the memory of the engine as it is used."""
    folder, port = tmp_path_factory.mktemp("defaults"), free_port()
    model, _ = generating.write(folder, Case("gptq"))
    command = [ANYCARD, "vllm", "serve", model, "--skip-tokenizer-init"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    with serving(command, port, folder / "log", env=user_env()) as url:
        children = psutil.Process().children(recursive=True)
        engine = next(child for child in children if child.name().startswith("VLLM::Engine"))
        idle = engine.memory_full_info()
        for first in range(2, 202):
            request = {"prompt": [first, *generating.PROMPTS[0]], "max_tokens": 1}
            requests.post(f"{url}/v1/completions", json=request, timeout=60).raise_for_status()
        return SimpleNamespace(
            log=(folder / "log").read_text(),
            names=[child.name() for child in children],
            cores=(set(engine.cpu_affinity()), set(engine.parent().cpu_affinity())),
            idle=idle,
            used=engine.memory_full_info(),
        )


def test_one_process_computes_on_every_core(started):
    log, names = started.log, started.names
    assert [name[:12] for name in names if name.startswith("VLLM::")] == ["VLLM::Engine"]
    assert "core ids=[" in log
    assert "reserved_cpus=[]" in log or len(os.sched_getaffinity(0)) > 16


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="there is no other core")
def test_the_server_keeps_off_the_engines_first_core(started):
    first, servers = started.cores
    assert len(first) == 1
    assert servers == os.sched_getaffinity(0) - first


def test_the_cache_takes_an_eighth_of_the_memory(started):
    taken, total = map(float, re.search(r"Auto set \(([\d.]+)/([\d.]+)\)", started.log).groups())
    assert taken == pytest.approx(total / 8, abs=0.02)
    assert total <= psutil.virtual_memory().total / GIB + 0.01


def test_the_log_names_the_kernel_and_no_fallback(started):
    assert "CPUPacked runs on avx" in started.log
    assert "slow fallback" not in started.log


def test_the_engine_shares_the_servers_imports(started):
    assert started.idle.uss < started.idle.rss / 2


def test_the_cache_takes_memory_only_as_it_is_used(started):
    cache = float(re.search(r"Auto set \(([\d.]+)/", started.log)[1]) * GIB
    assert started.idle.uss < cache / 2
    assert started.used.uss - started.idle.uss < 64 << 20


def test_nothing_is_warmed_up(started):
    assert "Warming up" not in started.log


def test_the_model_is_inspected_without_a_subprocess(tmp_path, monkeypatch):
    from vllm.model_executor.models import registry

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    monkeypatch.setattr(registry, "_SUBPROCESS_COMMAND", ["false"])
    model = registry.ModelRegistry.models["LlamaForCausalLM"]
    assert model.inspect_model_cls().is_text_generation_model
    assert list(tmp_path.glob("modelinfos/*.json"))
