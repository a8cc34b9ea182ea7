"""Accepts connections for a uvicorn server, so that each has limits from its first moment.

uvicorn learns of a connection only after its TLS handshake, and sets no limit on a silent one.
The router uses this too, so nothing here imports vLLM.
"""

import asyncio
import logging
import socket
from typing import Any

from anycard.serve import limits
from anycard_engine.middleware.connections import Connection, Connections
from anycard_engine.middleware.protocol import Protocol

logger = logging.getLogger("vllm.anycard")
RETRY_S = 0.05
SWEEPS = 50  # How often we look for overdue connections within one request timeout.


class Acceptor:
    def __init__(self, server: Any, request_timeout_s: float = limits.REQUEST_TIMEOUT_S) -> None:
        self._server = server
        self._connections = Connections(server.config.timeout_keep_alive, request_timeout_s)
        self._has_warned = False

    async def sweep(self) -> None:
        """Close overdue connections, until it is cancelled."""
        while True:
            await asyncio.sleep(self._connections.request_timeout_s / SWEEPS)
            self._connections.sweep()

    def add(self, sock: socket.socket, address: tuple[str, int] | str) -> Connection:
        peer = address[0] if isinstance(address, tuple) else ""  # A Unix socket has no address.
        return self._connections.add(sock, peer)

    async def open(self, connection: Connection) -> None:
        server = self._server

        def protocol() -> Protocol:
            state = server.lifespan.state
            return Protocol(
                connection, state, config=server.config, server_state=server.server_state
            )

        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(protocol, connection.socket, ssl=server.config.ssl)
        except (Exception, asyncio.CancelledError):  # Its TLS handshake failed, or we are stopping.
            connection.abort()
            connection.socket.close()

    async def recover(self, error: OSError) -> None:
        """Make room after `accept` has failed, which it does when no descriptor is left."""
        if not self._has_warned:
            self._has_warned = True
            logger.warning("New connections have had to wait: %s.", error.strerror)
        self._connections.evict_one()
        await asyncio.sleep(RETRY_S)
