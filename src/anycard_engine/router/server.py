"""Runs the router's application under uvicorn until a signal, and then lets requests finish."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from anycard.process import say
from anycard.serve import signals
from anycard_engine.middleware.accepting import Acceptor
from anycard_engine.middleware.in_flight import InFlight

KEEP_ALIVE_S = 5  # As vLLM's.
CLOSE_S = 5  # For the last answers to reach their clients.


class Server(uvicorn.Server):  # type: ignore[misc]
    def __init__(self, app: ASGIApp, logs_requests: bool) -> None:
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=logs_requests,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=CLOSE_S,
        )
        super().__init__(config)
        self._acceptor = Acceptor(self)
        self._tasks: set[asyncio.Task[None]] = set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers would close the port at once, with requests still running."""
        yield

    async def run_until_stopped(
        self, listener: socket.socket, in_flight: InFlight, drain_s: int
    ) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            # `make` repeats a SIGTERM; only a person repeats Ctrl-C.
            if stop.is_set() and number == signal.SIGINT:
                in_flight.cut_off()
            elif number == signal.SIGINT and not in_flight.is_idle:
                say("running requests may finish; press Ctrl-C again to cut them off")
            stop.set()

        for number in signals.caught():
            loop.add_signal_handler(number, on_signal, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOPS)  # The handover blocked them.
        serving = asyncio.create_task(self.serve(sockets=[]))
        while not (self.started or serving.done()):
            await asyncio.sleep(0.01)
        self._begin(self._take_connections(listener))
        self._begin(self._acceptor.sweep())
        await stop.wait()
        await in_flight.drain(drain_s)
        for task in self._tasks:
            task.cancel()
        self.should_exit = True
        await serving

    async def _take_connections(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                accepted = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionAbortedError:
                continue
            except OSError as error:
                await self._acceptor.recover(error)
            else:
                self._begin(self._acceptor.open(self._acceptor.add(*accepted)))

    def _begin(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
