"""The requests in flight: how many there may be, and letting them finish at a stop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

logger = logging.getLogger("vllm.anycard")


class InFlight:
    def __init__(self, most: int) -> None:
        self.most = most
        self.is_draining = False
        self.has_lost_engine = False
        self._deadlines: set[asyncio.Timeout] = set()

    @property
    def is_closed(self) -> bool:
        return self.is_draining or self.has_lost_engine

    @property
    def is_full(self) -> bool:
        return len(self._deadlines) >= self.most

    @property
    def is_idle(self) -> bool:
        return not self._deadlines

    @asynccontextmanager
    async def admitted(self) -> AsyncIterator[asyncio.Timeout]:
        """Count a request as in flight. Its deadline expires only if a drain runs out of time."""
        try:
            async with asyncio.timeout(None) as deadline:
                self._deadlines.add(deadline)
                yield deadline
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            self._deadlines.discard(deadline)

    async def drain(self, limit_s: int) -> int:
        """Refuses new requests, and cuts off those left at the limit. Returns the time to spare."""
        self.is_draining, end = True, time.monotonic() + limit_s
        if self._deadlines and limit_s:
            logger.info("Waiting up to %d s for %d requests.", limit_s, len(self._deadlines))
        while self._deadlines and time.monotonic() < end:
            await asyncio.sleep(0.05)
        self.cut_off()
        return max(int(end - time.monotonic()), 0)

    def cut_off(self) -> None:
        running = [deadline for deadline in self._deadlines if not deadline.expired()]
        if running:
            logger.warning("Cutting off %d requests: see shutdown-timeout.", len(running))
        for deadline in running:
            deadline.reschedule(0)
