"""The outermost middleware of vLLM's server: admission, with the engine's health."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from anycard.serve import limits
from anycard_engine.middleware import batches
from anycard_engine.middleware.admission import Admission, Refusal
from anycard_engine.middleware.health import Health

__all__ = ["Gate", "Refusal"]


class Gate(Admission):
    def __init__(
        self,
        app: ASGIApp,
        state: Any,
        keys: Sequence[str],
        takes_browsers: bool,
        with_cors: Callable[[ASGIApp], ASGIApp] = lambda answer: answer,
    ) -> None:
        self._state = state
        self._health = Health(self._engine, state.traffic, limits.read(os.environ).hang_s)
        super().__init__(
            app,
            state.traffic,
            keys,
            is_well=self._health.is_well,
            takes_browsers=takes_browsers,
            with_cors=with_cors,
        )

    def _engine(self) -> Any:
        return getattr(self._state, "engine_client", None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await super().__call__(scope, receive, send)
            return
        if engine := self._engine():
            batches.guard_admission(engine, self._in_flight.most)
        async with self._health.watched():
            await self._app(scope, receive, send)
