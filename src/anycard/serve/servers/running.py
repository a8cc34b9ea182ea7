"""The servers that `up` started, in containers and as background processes."""

from collections.abc import Sequence
from http import HTTPStatus

import httpx2

from anycard import http_client
from anycard.errors import AnycardError, suggest
from anycard.hardware import containers
from anycard.process import say
from anycard.serve.servers import container, native, records
from anycard.serve.servers.records import Record
from anycard.serve.supervisor.restarts import Address

Server = container.Container | native.Native


def existing(engine: containers.ContainerRuntime | None) -> list[Server]:
    found = [*(container.existing(engine) if engine else ()), *native.existing()]
    return sorted(found, key=lambda server: server.record.name)


def look() -> list[Server]:
    """Every server, for `status`, `logs` and `down`. It says so if Docker cannot be asked."""
    try:
        return existing(containers.connect())
    except containers.NoContainerRuntime as absent:
        found = existing(None)
        if any(records.root().glob("servers/*/compose.yaml")):
            if not found:
                raise
            say(f"containers are left out: {absent}")
        return found


def named(servers: Sequence[Server], name: str) -> Server:
    """The server with that name, or else with that model or profile."""
    plain = records.name_for(name.rstrip("/").rpartition("/")[2].removesuffix(".yaml"))
    matches = (
        [server for server in servers if server.record.name == records.name_for(name)]
        or [server for server in servers if server.record.model.lower() == name.lower()]
        or [server for server in servers if server.record.served_as.lower() == name.lower()]
        or [server for server in servers if server.record.name == plain]
    )
    if len(matches) > 1:
        raise which(matches)
    if not matches:
        names = [server.record.name for server in servers]
        fix = suggest(plain, names, "`anycard status` lists what is.")
        raise AnycardError(f"nothing called '{name}' is up", fix)
    return matches[0]


def which(servers: Sequence[Server]) -> AnycardError:
    names = ", ".join(server.record.name for server in servers)
    return AnycardError("several servers are up", f"Name one: {names}.")


def url(record: Record) -> str:
    return Address(record.host, record.port).url


def answers(record: Record) -> bool:
    """/health needs no key, and is served only once the model has loaded."""
    return status_of(record, "/health") == HTTPStatus.OK


def refuses(record: Record, key: str | None) -> bool:
    """Whether the server refuses `key`. We must ask, since we store no key and no hash of one."""
    return status_of(record, "/v1/models", key) == HTTPStatus.UNAUTHORIZED


def is_open(record: Record) -> bool:
    return status_of(record, "/v1/models") == HTTPStatus.OK


def status_of(record: Record, path: str, key: str | None = None) -> int | None:
    return status_at(url(record) + path, key)


def status_at(address: str, key: str | None = None) -> int | None:
    """The status of a GET, or None if the server does not answer."""
    try:
        with http_client.direct(key) as http:
            return http.get(address).status_code
    except httpx2.HTTPError:
        return None
