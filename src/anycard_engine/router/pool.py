"""Loads each model when it is asked for, and unloads it when it is idle or in the way.

Models load one at a time, in the order in which they were asked for. The requests that waited for
a model are given its engine before the next load may evict it, so every request makes progress.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from http import HTTPStatus

import psutil

from anycard.errors import AnycardError
from anycard.process import say
from anycard.serve.router import eviction
from anycard.serve.router.layouts import Layout, Plan
from anycard.serve.router.machine import Machine
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings
from anycard_engine.router import metrics
from anycard_engine.router.engine import POLL_S, Engine
from anycard_engine.router.failures import Failure
from anycard_engine.router.slot import Slot, State

logger = logging.getLogger("vllm.anycard")
# A failure is repeated to clients for this long, or each retry could evict another model in vain.
FAILURE_S = 30
TICK_S = 0.25
SPARE_RAM = 4 << 30  # What sleep must leave of the host's memory.


class Pool:
    def __init__(
        self,
        settings: Settings,
        machine: Machine,
        plan: Callable[[Model], Plan],
        new_engine: Callable[[Model, Layout], Engine],
    ) -> None:
        self._settings, self.machine = settings, machine
        self._plan, self._new_engine = plan, new_engine
        self.slots: dict[str, Slot] = {}
        self._turn = asyncio.Lock()  # To load. It is fair.

    def slot(self, model: Model) -> Slot:
        """A model whose files have changed keeps its old engine until that is unloaded.

        Its slot is never replaced: a request that held the old one would load an uncounted engine.
        """
        slot = self.slots.setdefault(model.name, Slot(model, self._settings.idle_s))
        if slot.model != model and not (slot.engine or slot.loading):
            slot.model, slot.plan, slot.failure = model, None, None
        return slot

    async def plan(self, slot: Slot) -> Plan:
        """Made once, however many requests wait for it. It raises Failure."""
        async with slot.planning:
            while slot.plan is None:
                _repeat_failure(slot)
                model = slot.model
                try:
                    plan = await asyncio.to_thread(self._plan, model)
                except Exception as error:
                    failure = _load_failure(slot, error)
                    _fail(slot, failure)
                    raise failure from None
                if slot.model is model:  # Otherwise its files have changed meanwhile.
                    slot.plan = plan
                    for finding in plan.findings:
                        say(f"warning: {model.name}: {finding.message}. {finding.fix}")
            return slot.plan

    @asynccontextmanager
    async def using(self, slot: Slot, keep_s: float | None = None) -> AsyncIterator[Engine]:
        """The model's engine, which is not unloaded meanwhile. It raises Failure."""
        if slot.state == State.LOADED and slot.engine:
            engine = slot.engine
            engine.requests += 1
        else:
            engine = await self._wait_for(slot)
        if keep_s is not None:
            slot.keep_s = keep_s
        try:
            yield engine
        finally:
            engine.requests -= 1
            slot.last_used = time.monotonic()

    async def _wait_for(self, slot: Slot) -> Engine:
        _repeat_failure(slot)
        waiter: asyncio.Future[Engine] = asyncio.get_running_loop().create_future()
        slot.waiters.append(waiter)
        slot.loading = slot.loading or asyncio.create_task(self._load(slot))
        try:
            return await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled() and waiter.done() and not waiter.exception():
                waiter.result().requests -= 1  # Its client left just as it was given the engine.
            raise
        finally:
            slot.waiters.remove(waiter)

    async def _load(self, slot: Slot) -> None:
        """Once begun, a load goes on without its clients, so one that retries is served sooner."""
        try:
            if not os.path.exists(slot.model.profile.model):  # noqa: PTH110 (it never raises)
                slot.plan = None  # It was removed after it was planned.
            plan = await self.plan(slot)  # A model that cannot run is refused before any evicts.
            async with self._turn:
                if slot.leaving:
                    await asyncio.shield(slot.leaving)
                if all(waiter.done() for waiter in slot.waiters):
                    return
                engine = await self._woken(slot) or await self._started(slot, plan)
                slot.state, slot.failure, slot.last_used = State.LOADED, None, time.monotonic()
                for waiter in slot.waiters:
                    if not waiter.done():
                        engine.requests += 1
                        waiter.set_result(engine)
        except Failure as failure:
            _fail(slot, failure)
        except Exception as error:  # No fault of ours may leave its clients waiting.
            _fail(slot, _load_failure(slot, error))
        finally:
            slot.loading = None

    async def _woken(self, slot: Slot) -> Engine | None:
        if not (engine := slot.engine):
            return None
        slot.state = State.LOADING
        await self._make_room(slot, [engine.layout])
        started = time.monotonic()
        if await engine.wake():
            _announce(slot, engine, "woke", started)
            return engine
        say(f"warning: {slot.model.name} did not wake up right, so it is loaded again")
        slot.sleep_works = False
        await self._stop(slot)
        return None

    async def _started(self, slot: Slot, plan: Plan) -> Engine:
        slot.state = State.LOADING
        try:
            layout = await self._make_room(slot, plan.layouts)
            if layout.can_sleep and slot.sleep_works:
                try:
                    return await self._start(slot, layout)
                except Failure:
                    say(f"trying {slot.model.name} once more, without sleep")
                    slot.sleep_works, slot.state = False, State.LOADING
            return await self._start(slot, replace(layout, can_sleep=False))
        finally:
            if slot.engine is None:
                slot.state = State.UNLOADED

    async def _start(self, slot: Slot, layout: Layout) -> Engine:
        say(f"loading {slot.model.name}")
        started = time.monotonic()
        slot.engine = engine = self._new_engine(slot.model, layout)
        try:
            await engine.start()
        except BaseException as error:
            await self._stop(slot)
            if isinstance(error, AnycardError | OSError):
                raise _load_failure(slot, error) from None
            raise
        engine.ended.add_done_callback(lambda _: self.lose(slot, engine))
        _announce(slot, engine, "loaded", started)
        return engine

    async def _make_room(self, slot: Slot, layouts: Sequence[Layout]) -> Layout:
        others = (other.as_resident() for other in self.slots.values() if other is not slot)
        capacities, most = self.machine.shared_capacities, self._settings.most_models
        residents = list(filter(None, others))
        room = eviction.make_room(layouts, residents, capacities, most, self.machine.host_bytes)
        reason = f"to make room for {slot.model.name}"
        leaving = [self.unload(self.slots[one.name], reason) for one in room.stopped]
        leaving += [
            self.unload(self.slots[one.name], reason, may_sleep=True) for one in room.put_to_sleep
        ]
        await asyncio.shield(asyncio.gather(*leaving))
        return room.layout

    def unload(self, slot: Slot, reason: str, *, may_sleep: bool = False) -> "asyncio.Task[None]":
        """It takes no new request, and leaves when the running ones have finished."""
        if slot.leaving is None:
            slot.state = State.UNLOADING
            slot.leaving = asyncio.create_task(self._unload(slot, reason, may_sleep))
        return slot.leaving

    async def _unload(self, slot: Slot, reason: str, may_sleep: bool) -> None:
        engine = slot.engine
        assert engine
        try:
            while engine.requests and not engine.ended.done():
                await asyncio.sleep(POLL_S)
            has_room = psutil.virtual_memory().available > engine.layout.weights_bytes + SPARE_RAM
            if may_sleep and has_room and await engine.sleep():
                slot.state = State.ASLEEP
                say(f"put {slot.model.name} to sleep, {reason}")
            else:
                await self._stop(slot)
                say(f"unloaded {slot.model.name}, {reason}")
            metrics.UNLOADS.labels(slot.model.name).inc()
        finally:
            slot.leaving = None

    def lose(self, slot: Slot, engine: Engine) -> None:
        """Clear away an engine that has died. The next request for its model starts another."""
        if slot.engine is engine and slot.state in (State.LOADED, State.ASLEEP):
            slot.state = State.UNLOADING
            slot.leaving = asyncio.create_task(self._bury(slot, engine))

    async def _bury(self, slot: Slot, engine: Engine) -> None:
        try:
            metrics.RESTARTED.inc()
            say(f"the engine of {slot.model.name} has ended: {await engine.diagnosis()}")
        finally:
            await self._stop(slot)
            slot.leaving = None

    async def _stop(self, slot: Slot) -> None:
        if slot.engine:
            await slot.engine.stop()
        slot.engine, slot.state, slot.keep_s = None, State.UNLOADED, self._settings.idle_s

    async def unload_idle(self) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(TICK_S)
            for slot in self.slots.values():
                if slot.idle_s is not None and slot.idle_s >= slot.keep_s:
                    self.unload(slot, "which was idle")

    async def close(self) -> None:
        """Call it when no request is left."""
        loads = [slot.loading for slot in self.slots.values() if slot.loading]
        for load in loads:
            load.cancel()
        await asyncio.gather(*loads, return_exceptions=True)
        # A model that is on its way to sleep is still there afterwards.
        await asyncio.gather(*(slot.leaving for slot in self.slots.values() if slot.leaving))
        left = [slot for slot in self.slots.values() if slot.engine]
        await asyncio.gather(*(self.unload(slot, "as the router stops") for slot in left))


def _load_failure(slot: Slot, error: Exception) -> Failure:
    if not isinstance(error, AnycardError | OSError):
        logger.error("Loading %s met a fault in anycard.", slot.model.name, exc_info=error)
    if not isinstance(error, AnycardError):
        error = AnycardError(str(error) or type(error).__name__, "See the router's log.")
    named = AnycardError(f"{slot.model.name} did not load: {error.cause}", error.fix, error.code)
    return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, named)


def _repeat_failure(slot: Slot) -> None:
    if slot.failure and time.monotonic() - slot.failed_at < FAILURE_S:
        raise slot.failure.with_traceback(None)


def _fail(slot: Slot, failure: Failure) -> None:
    if failure is not slot.failure:
        say(failure.message)
        metrics.FAILED_LOADS.labels(slot.model.name).inc()
        # Its files may have been mended by the next try, so it is planned again then.
        slot.failure, slot.failed_at, slot.plan = failure, time.monotonic(), None
    for waiter in slot.waiters:
        if not waiter.done():
            waiter.set_exception(failure)


def _announce(slot: Slot, engine: Engine, verb: str, started: float) -> None:
    took_s = time.monotonic() - started
    metrics.LOAD_SECONDS.labels(slot.model.name).observe(took_s)
    context = f", with a context of {engine.context:,} tokens" if engine.context else ""
    say(f"{verb} {slot.model.name} in {took_s:.1f} s{context}")
