"""The health check's rules, with a script in the engine's place and ticks of a millisecond.

test_shared_server.py holds the same check against a real engine.
"""

import asyncio
import os
import resource
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from vllm.v1.engine.exceptions import EngineUnhealthyError

from anycard_engine.middleware import first_answer, health, probe, workers
from anycard_engine.middleware.in_flight import InFlight

HANG_TICKS = 20


class Engine:
    errored = is_asleep = False
    vllm_config = SimpleNamespace(parallel_config=SimpleNamespace(nnodes=1, _api_process_count=1))

    def __init__(self):
        self.calls, self.failing, self.hanging = Counter(), set(), set()
        self.output_processor = SimpleNamespace(
            propagate_error=lambda _: self.calls.update(["tell"])
        )

    async def _do(self, name):
        self.calls[name] += 1
        if name in self.hanging:
            await asyncio.Event().wait()
        if name in self.failing:
            raise EngineUnhealthyError(name, reason="probe_failed")

    async def is_sleeping(self):
        await self._do("loop")
        return self.is_asleep

    async def collective_rpc(self, _method):
        await self._do("ranks")

    async def check_health_generate(self, _timeout):
        await self._do("pass")

    async def get_supported_tasks(self):
        return ("generate",)

    async def generate(self, *_):
        yield await self._do("request")


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr(health, "TICK_S", 0.001)
    monkeypatch.setattr(health, "FRESH_S", 0)
    monkeypatch.setattr(health, "ANSWER_S", 0.05)
    monkeypatch.setattr(health, "_beat", lambda: engine.calls.update(["tick"]))
    monkeypatch.setattr(workers.Workers, "kill", lambda _: engine.calls.update(["end"]))
    monkeypatch.setattr(workers.Workers, "find", lambda _: engine.calls.update(["walk"]) or [])
    monkeypatch.setattr(health, "BUSY_ON_CPU", 2)
    return engine


def watch(engine, after_first_answer=lambda: None):
    """Whether it is well, after several times the limit for a hang."""

    async def run():
        check = health.Health(lambda: engine, InFlight(8), HANG_TICKS)
        async with check.watched():
            await check.is_well()
            after_first_answer()
            while engine.calls["tick"] < 6 * HANG_TICKS:
                await asyncio.sleep(0.001)
            return await check.is_well()

    return asyncio.run(run())


def test_an_idle_card_runs_the_model_once_in_each_rest(engine, monkeypatch):
    assert watch(engine)
    assert engine.calls["pass"] == 1 and engine.calls["ranks"] > 5
    assert not engine.calls["walk"] and not engine.calls["end"]
    engine.calls.clear()
    monkeypatch.setattr(probe, "FORWARD_PASS_EVERY_S", 0)
    assert watch(engine) and engine.calls["pass"] > 5


@pytest.mark.parametrize("part", ["loop", "ranks"])
def test_an_idle_engine_that_hangs_is_ended(engine, part):
    assert not watch(engine, lambda: engine.hanging.add(part))
    assert engine.calls["end"] and engine.calls["tell"]
    assert 0 < engine.calls["walk"] <= engine.calls["tick"]


def test_a_pass_that_stops_working_ends_the_engine(engine, monkeypatch):
    monkeypatch.setattr(probe, "FORWARD_PASS_EVERY_S", 0)
    assert not watch(engine, lambda: engine.failing.add("pass"))
    assert engine.calls["end"]


def test_an_engine_whose_output_turns_to_nan_is_ended(engine, monkeypatch):
    async def answer(_engine):
        return [-1.5, float("nan") if "numbers" in engine.failing else -0.5]

    monkeypatch.setattr(first_answer, "answer", answer)
    monkeypatch.setattr(probe, "FORWARD_PASS_EVERY_S", 0)
    assert watch(engine)
    engine.calls.clear()
    assert not watch(engine, lambda: engine.failing.add("numbers"))
    assert engine.calls["end"]


@pytest.mark.parametrize("serves", [True, False])
def test_where_the_pass_never_works_a_real_request_decides(engine, serves):
    engine.failing = {"pass"} if serves else {"pass", "request"}
    assert watch(engine) == serves
    assert engine.calls["request"] and bool(engine.calls["end"]) != serves


def test_a_sleeping_engine_is_not_ready_and_is_left_alone(engine):
    engine.is_asleep = True
    assert not watch(engine)
    assert not engine.calls["pass"] and not engine.calls["end"]


def test_with_no_descriptor_left_the_heartbeat_goes_on(monkeypatch):
    beats, beating = os.pipe2(os.O_NONBLOCK)
    monkeypatch.setenv(health.HEARTBEAT, f"/proc/self/fd/{beating}")
    health._beat()
    with no_descriptors():
        health._beat()
    assert os.read(beats, 100).split() == [b"%d" % os.getpid()] * 2


def test_with_no_descriptor_left_an_engine_in_a_long_step_is_not_taken_for_hung():
    check = health.Health(Engine, InFlight(8), HANG_TICKS)
    with no_descriptors():
        assert check._is_busy(Engine())


@contextmanager
def no_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
