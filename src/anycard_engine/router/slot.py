"""What the router knows of one model."""

import asyncio
import time
from dataclasses import dataclass, field
from enum import StrEnum

from anycard.serve.router.eviction import Resident
from anycard.serve.router.layouts import Plan
from anycard.serve.router.offer import Model
from anycard_engine.router.engine import Engine
from anycard_engine.router.failures import Failure


class State(StrEnum):
    UNLOADED = "unloaded"
    LOADING = "loading"
    LOADED = "loaded"  # Only in this state does it take new requests.
    ASLEEP = "asleep"
    UNLOADING = "unloading"


@dataclass(eq=False)
class Slot:
    model: Model
    keep_s: float  # How long it stays once it is idle.
    state: State = State.UNLOADED
    engine: Engine | None = None
    plan: Plan | None = None
    planning: asyncio.Lock = field(default_factory=asyncio.Lock)
    last_used: float = field(default_factory=time.monotonic)
    waiters: list["asyncio.Future[Engine]"] = field(default_factory=list)
    loading: "asyncio.Task[None] | None" = None
    leaving: "asyncio.Task[None] | None" = None
    failure: Failure | None = None  # Of its last load.
    failed_at: float = 0
    sleep_works: bool = True

    @property
    def requests(self) -> int:
        return self.engine.requests if self.engine else 0

    @property
    def idle_s(self) -> float | None:
        is_idle = self.state in (State.LOADED, State.ASLEEP) and not (self.requests or self.loading)
        return time.monotonic() - self.last_used if is_idle else None

    def as_resident(self) -> Resident | None:
        if self.engine is None:
            return None
        return Resident(
            name=self.model.name,
            layout=self.engine.layout,
            last_used=self.last_used,
            is_busy=self.requests > 0,
            is_asleep=self.state == State.ASLEEP,
            is_leaving=self.state == State.UNLOADING,
        )
