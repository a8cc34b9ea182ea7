"""Ending processes that may hold a card."""

import os
import signal
import subprocess
import sys

import pytest

from anycard.serve.supervisor import ending
from support.servers import ROOT

WORKER = """
import signal, sys, time
signal.signal(signal.SIGTERM, {handler})
print("ready", flush=True)
time.sleep(300)
"""


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize(
    ("handler", "grace_s", "status"),
    [("lambda *_: sys.exit(7)", 60, 7), ("signal.SIG_IGN", 0.2, -signal.SIGKILL)],
)
def test_a_process_is_asked_before_it_is_killed(monkeypatch, is_stopped, handler, grace_s, status):
    monkeypatch.setattr(ending, "GRACE_S", grace_s)
    command = [sys.executable, "-c", WORKER.format(handler=handler)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
        try:
            worker.stdout.readline()
            if is_stopped:
                worker.send_signal(signal.SIGSTOP)
            ending.end([worker.pid])
            assert worker.wait(60) == status
        finally:
            worker.kill()


# Processes with vLLM's titles: an engine that reports its worker's end, and that worker.
REFUSING = """
import subprocess, sys
from anycard_engine import refusal
worker = "trap 'echo released; exit' TERM; echo ready >&2; while :; do sleep 0.1; done"
engine = f'(exec -a VLLM::Worker_TP0 bash -c "{worker}"); echo crashed'
started = subprocess.Popen(["VLLM::EngineCore", "-c", engine], executable="bash", stderr=-1)
started.stderr.readline()
refusal._end_children()
print(started.wait())
"""


def test_a_refusal_lets_the_workers_release_their_cards_and_nothing_reports_a_crash():
    command = [sys.executable, "-c", REFUSING]
    said = subprocess.check_output(command, cwd=ROOT / "src", text=True, timeout=60)
    assert said.split() == ["released", str(-signal.SIGKILL)]


def test_only_the_openmp_files_of_dead_processes_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(ending, "SHARED_MEMORY", tmp_path)
    with subprocess.Popen(["true"]) as dead:
        pass
    kept = [f"__KMP_REGISTERED_LIB_{pid}_{os.getuid()}" for pid in (os.getpid(), "x")]
    for name in (*kept, f"__KMP_REGISTERED_LIB_{dead.pid}_{os.getuid()}"):
        (tmp_path / name).touch()
    ending.remove_openmp_files()
    assert {file.name for file in tmp_path.iterdir()} == set(kept)
