"""vLLM's HTTP server, made to accept each connection through `accepting`."""

import asyncio
import socket
from collections.abc import MutableSequence
from typing import Any

from vllm.entrypoints.launchers import launcher

from anycard.serve import limits
from anycard_engine import compat
from anycard_engine.middleware.accepting import Acceptor
from anycard_engine.middleware.connections import Connection

BATCH = 8  # Accepted in one turn of the loop. A client needs a few turns to show its key.


class Server(compat.ServerHooks, launcher.NoSignalServer):  # type: ignore[misc]
    def __init__(
        self,
        config: Any,
        peer_loads: tuple[MutableSequence[int], int] | None = None,
        request_timeout_s: float = limits.REQUEST_TIMEOUT_S,
    ) -> None:
        # vLLM lets only one of several servers accept for itself, so a lone one is a group of one.
        super().__init__(config, peer_loads or ([0], 0))
        self._acceptor = Acceptor(self, request_timeout_s)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # Not among the tasks that a stop cancels, since it then waits for every connection.
        self._sweeping = asyncio.create_task(self._acceptor.sweep())

    async def accept_connections(self, listener: socket.socket) -> None:
        while True:
            await self.wait_for_a_connection(listener)
            try:
                for _ in range(BATCH):
                    await self.defer_to_peers()
                    self.start_opening(self._open(self._acceptor.add(*listener.accept())))
            except (BlockingIOError, ConnectionAbortedError):
                continue
            except OSError as error:
                await self._acceptor.recover(error)

    async def _open(self, connection: Connection) -> None:
        try:
            await self._acceptor.open(connection)
        finally:
            self.finish_opening()
