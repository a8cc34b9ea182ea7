"""The RAM that a server takes now."""

from contextlib import suppress

import psutil

from anycard.errors import AnycardError
from anycard.serve.servers.container import Container
from anycard.serve.servers.endpoints import Endpoint


def of_server(endpoint: Endpoint) -> int | None:
    server = endpoint.server
    if isinstance(server, Container):
        with suppress(AnycardError):
            return server.memory_bytes()
        return None
    return of_family(server.pid() if server else endpoint.pid)


def of_family(pid: int | None) -> int | None:
    """The PSS of a process and its descendants, which counts the pages that they share once."""
    if not pid:
        return None
    total = 0
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total or None
