"""The servers that a client can talk to: `up`'s, routers, and any `serve` in the foreground."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from anycard.hardware import containers
from anycard.hardware.containers import ContainerRuntime
from anycard.secrets import credentials
from anycard.serve import clients
from anycard.serve.servers import foreground, running
from anycard.serve.servers.running import Server
from anycard.serve.smoke.client import base_url


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str  # Without /v1.
    server: Server | None = None  # If `up` or `router` started it.
    pid: int | None = None  # If it is a `serve` in the foreground.

    @property
    def is_router(self) -> bool:
        return bool(self.server and self.server.record.is_router)

    @property
    def key(self) -> str:
        if self.server or self.pid:  # Our own, even on an address that is not loopback.
            return os.environ.get(credentials.KEY) or os.environ.get(clients.THEIR_KEY, "")
        return clients.key_for(self.url, os.environ)


def at(typed: str) -> Endpoint:
    url = base_url(typed)
    return Endpoint(urlsplit(url).netloc, url)


def here(runtime: ContainerRuntime | None) -> list[Endpoint]:
    found = [
        Endpoint(server.record.name, running.url(server.record), server)
        for server in running.existing(runtime)
        if server.status() not in ("stopped", "removed")
    ]
    recorded = {endpoint.url for endpoint in found}  # Each server of `up`'s is a `serve` too.
    return found + [
        Endpoint(f"serve-{urlsplit(one.url).port}", one.url, pid=one.pid)
        for one in foreground.existing()
        if one.url not in recorded
    ]


def runtime() -> ContainerRuntime | None:
    try:
        return containers.connect()
    except containers.NoContainerRuntime:
        return None
