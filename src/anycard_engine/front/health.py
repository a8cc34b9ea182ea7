"""Whether the engine can run the model, and the end of one that has hung.

vLLM's probe is answered between steps: by a forward pass if the engine is idle, and at once if it
has work. A step can take minutes, so silence alone is no hang while the engine is computing.
"""

import asyncio
import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.engine.exceptions import EngineDeadError, EngineUnhealthyError

from anycard.supervision.run import HEARTBEAT
from anycard_engine.front import metrics
from anycard_engine.front.traffic import Traffic
from anycard_engine.front.workers import Workers

logger = init_logger("vllm.anycard")
TICK_S = 1
FRESH_S = 5  # /health needs no key, so asking more often must not cause more work.
ANSWER_S = 3
IDLE_TICKS = 15  # Between probes that nobody asked for.
# How much longer an engine may be silent while it computes. A hung GPU also keeps a core busy.
BUSY_ON_GPU, BUSY_ON_CPU = 10, 80


class Health:
    def __init__(self, engine: Callable[[], Any], traffic: Traffic, hang_s: int) -> None:
        self._engine, self._traffic, self._hang_s = engine, traffic, hang_s
        self._workers = Workers()
        self._probe: asyncio.Task[None] | None = None
        self._fault: str | None = None
        self._answered_at = 0.0
        self._is_computing = False
        self._had_requests = False  # When the probe began.
        self._has_passed = False

    async def is_well(self) -> bool:
        if self._traffic.is_draining:
            return False
        if (engine := self._engine()) is None:  # It only renders prompts.
            return True
        if engine.errored:
            return False
        if time.monotonic() - self._answered_at > FRESH_S:
            _, unanswered = await asyncio.wait([self._started_probe()], timeout=ANSWER_S)
            if unanswered:
                return self._is_computing
        return self._fault is None

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        watching = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            watching.cancel()

    def _started_probe(self) -> "asyncio.Task[None]":
        if self._probe is None or self._probe.done():
            self._workers.are_computing()  # From now on.
            self._had_requests = not self._traffic.is_idle
            self._probe = asyncio.create_task(self._ask())
        return self._probe

    async def _ask(self) -> None:
        try:
            await self._engine().check_health_generate(None)
            self._fault = None
            self._has_passed |= not self._had_requests
        except EngineDeadError:
            self._fault = "dead"
        except EngineUnhealthyError as error:
            # A pass that has never worked says that this kind of model has none.
            is_unfit = error.reason == "probe_failed" and not self._has_passed
            self._fault = None if is_unfit else error.reason
        self._answered_at = time.monotonic()

    async def _watch(self) -> None:
        """It counts ticks, since a clock also counts the time that a machine sleeps."""
        ticks = silent = still = dead = 0
        while True:
            _beat()
            await asyncio.sleep(TICK_S)
            if (engine := self._engine()) is None or self._traffic.is_draining:
                continue
            if self._fault is None and self._probe and self._probe.done():
                silent = still = 0
            if ticks % IDLE_TICKS == 0:
                self._started_probe()
            ticks += 1
            is_waiting = not (self._probe and self._probe.done())
            has_failed = self._fault == "probe_failed"
            silent = silent + 1 if is_waiting or has_failed else 0
            self._is_computing = is_waiting and not has_failed and self._is_busy(engine)
            still = still + 1 if silent and not self._is_computing else 0
            is_ill = engine.errored or self._fault or still > ANSWER_S
            metrics.HEALTHY.set(not is_ill)
            patience = BUSY_ON_CPU if current_platform.is_cpu() else BUSY_ON_GPU
            if not engine.errored and (still > self._hang_s or silent > patience * self._hang_s):
                logger.error("The engine has run no step for %d s, so it is killed.", silent)
                self._workers.kill()
                silent = still = 0
            # vLLM tells each client and then stops, but waits for ever for one that stays.
            dead = dead + 1 if engine.errored and HEARTBEAT in os.environ else 0
            if dead > IDLE_TICKS:
                os.kill(os.getpid(), signal.SIGKILL)

    def _is_busy(self, engine: Any) -> bool:
        parallel = engine.vllm_config.parallel_config
        if not (self._had_requests or current_platform.is_cpu() or parallel._api_process_count > 1):
            return False  # With nothing to do, a GPU's busy core is only waiting for the card.
        is_elsewhere = parallel.nnodes > 1 or not self._workers.find()  # We cannot see that work.
        return not self._workers.are_stopped() and (self._workers.are_computing() or is_elsewhere)


def _beat() -> None:
    """Tells `anycard serve` that this server's loop still turns."""
    with suppress(KeyError, OSError):
        pipe = os.open(os.environ[HEARTBEAT], os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(pipe, b"%d\n" % os.getpid())
        finally:
            os.close(pipe)
