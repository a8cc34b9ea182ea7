"""Finds the server and the model that a name means, and starts a server if none has it."""

import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from anycard import terminal
from anycard.chat.client import Client, Failed, Model, WrongKey
from anycard.checkpoint import library
from anycard.checkpoint.gguf import naming
from anycard.errors import AnycardError, suggest
from anycard.process import say
from anycard.profile import profiles
from anycard.serve.servers import endpoints, foreground, records, remembered, running
from anycard.serve.servers.endpoints import Endpoint
from anycard.serve.up import recall, waiting

SILENCE_S = 1200
MOST_LISTED = 8
Found = tuple[Client, Model]


class NotStarted(Exception):
    """A command that we ran has failed, and has said why."""

    def __init__(self, status: int) -> None:
        self.status = status


def at(url: str, name: str | None) -> Found:
    client = Client(endpoints.at(url))
    models = client.models()
    if not name:
        return client, _only(models, client.endpoint.url)
    if model := _named(client, models, name):
        return client, model
    names = [terminal.one_line(model.name) for model in models]
    fix = suggest(name, names, f"It has {_listed(names)}." if names else "It has none.")
    raise AnycardError(f"{client.endpoint.url} has no model '{name}'", fix)


def here(name: str | None) -> Found:
    servers = _servers()
    if not name:
        return _unnamed(servers)
    if found := _running(name, servers):
        return found
    return _started(name, servers)


def _servers() -> list[Endpoint]:
    """Routers come last, so that a model which is being served is not loaded a second time."""
    return sorted(endpoints.here(endpoints.runtime()), key=lambda endpoint: endpoint.is_router)


def _unnamed(servers: Sequence[Endpoint]) -> Found:
    chatting = [one for one in servers if not one.server or one.server.record.chats]
    if len(chatting) > 1:
        names = [endpoint.name for endpoint in chatting]
        raise AnycardError("several servers are up", f"Name one, or a model: {_listed(names)}.")
    if chatting:
        return _of_server(chatting[0])
    if entries := library.entries():
        return _started(_only([Model(entry.name) for entry in entries], "this machine").name, [])
    raise AnycardError(
        "no server is up, and no model is here",
        "Name one, as in `anycard chat HuggingFaceTB/SmolLM2-360M-Instruct`, or give --url.",
    )


def _running(name: str, servers: Sequence[Endpoint]) -> Found | None:
    for endpoint in servers:
        if "/" not in name and endpoint.name == records.name_for(name):
            return _of_server(endpoint)
    for endpoint in servers:
        if _was_started_with(endpoint, name):
            return _of_server(endpoint)
    return next(_offering(name, servers), None)


def _was_started_with(endpoint: Endpoint, name: str) -> bool:
    """The record answers even while the server is loading."""
    if not endpoint.server or endpoint.is_router:
        return False
    record = endpoint.server.record
    if Path(record.model).is_absolute() and Path(record.model) == Path(name).absolute():
        return True
    return bool(library.matching(name, [Model(record.model), Model(record.served_as)]))


def _offering(name: str, servers: Sequence[Endpoint]) -> Iterator[Found]:
    for endpoint in servers:
        client = Client(endpoint)
        # Such a server's record names another model, so only an alias or an adapter can match.
        is_other = endpoint.server and not endpoint.is_router
        try:
            models = client.models() if is_other else _when_ready(client)
        except WrongKey:
            if is_other:
                continue
            raise
        except AnycardError:  # It is still loading, or has just stopped.
            continue
        if model := _named(client, models, name):
            yield client, model


def _of_server(endpoint: Endpoint) -> Found:
    client = Client(endpoint)
    models = _when_ready(client)
    if endpoint.is_router:
        return client, _only(models, "the router")
    return client, _only(models[:1], endpoint.name)  # Any others are aliases and adapters.


def _when_ready(client: Client) -> list[Model]:
    server = client.endpoint.server
    if server and not running.answers(server.record):
        name = server.record.name
        if fault := waiting.until_ready(server, SILENCE_S):
            raise Failed(f"{name} does not answer: {fault}", f"See `anycard logs {name}`.")
    if _is_loading_in_foreground(client.endpoint):
        say(f"waiting for the `anycard serve` at {client.endpoint.url}, which is starting")
        while _is_loading_in_foreground(client.endpoint):
            time.sleep(waiting.POLL_S)
    return client.models()


def _is_loading_in_foreground(endpoint: Endpoint) -> bool:
    is_there = any(one.pid == endpoint.pid for one in foreground.existing())
    return is_there and running.status_at(f"{endpoint.url}/health") is None


def _named(client: Client, models: Sequence[Model], name: str) -> Model | None:
    found = library.matching(name, models)
    found = found or [one for one in models if records.name_for(naming.short(one.name)) == name]
    if len(found) > 1:
        raise _ambiguous(name, [model.name for model in found])
    return found[0] if found else client.model(name)


def _started(name: str, servers: Sequence[Endpoint]) -> Found:
    """A model of the library's goes to a router. Anything else that `up` takes goes to `up`."""
    if not recall.has_another_meaning(name) and remembered.find(name):
        return _through_up(name)
    if profiles.unless_a_model(name) or _is_a_path(name):
        return _through_up(name)
    entries = library.matching(name, library.entries())
    if not entries:
        _require_downloadable(name, servers)
        say(f"{name} is not on this machine, so it is downloaded first")
        before = library.entries()
        _run("pull", name)
        after = library.entries()
        entries = library.matching(name, after) or [one for one in after if one not in before]
    if len(entries) > 1:
        raise _ambiguous(name, [entry.name for entry in entries])
    full_name = entries[0].name if entries else name
    if not any(endpoint.is_router for endpoint in servers):
        say("no server has that model, so this starts `anycard router --detach`")
        _run("router", "--detach")
    # A router that was started with a list of models offers no others.
    return _running(full_name, _servers()) or _through_up(full_name)


def _through_up(name: str) -> Found:
    say(f"no server has that model, so this starts `anycard up {name}`")
    before = {endpoint.url for endpoint in _servers()}
    _run("up", name)
    new = [endpoint for endpoint in _servers() if endpoint.url not in before]
    if found := _of_server(new[0]) if len(new) == 1 else _running(name, _servers()):
        return found
    raise Failed(f"no server has {name}", "`anycard status` lists them.")


def _is_a_path(name: str) -> bool:
    with suppress(OSError):  # It may be too long for one.
        return Path(name).exists() or name.startswith(("/", "./", "../", "~"))
    return False


def _require_downloadable(name: str, servers: Sequence[Endpoint]) -> None:
    if "/" not in name:
        known = [endpoint.name for endpoint in servers] + remembered.names()
        known += [entry.name for entry in library.entries()]
        fix = "Write a model as org/name. `anycard list` shows those that are here."
        fix = suggest(name.lower(), [one.rpartition("/")[2].lower() for one in known], fix)
        raise AnycardError(f"no server and no model here is called '{name}'", fix)


def _run(*words: str) -> None:
    """What it prints goes to stderr, since stdout is for the answer."""
    command = [sys.executable, "-P", "-m", "anycard", *words]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2) as child:
        try:
            child.wait()
        except KeyboardInterrupt:  # It got the signal too, and is removing what it had begun.
            child.wait()
            raise
    if child.returncode:
        raise NotStarted(child.returncode)


def _only(models: Sequence[Model], where: str) -> Model:
    if not models:
        raise AnycardError(f"{where} has no model", "`anycard pull MODEL` downloads one.")
    if len(models) > 1:
        names = [model.name for model in models]
        raise AnycardError(f"{where} has several models", f"Name one: {_listed(names)}.")
    return models[0]


def _ambiguous(name: str, names: Sequence[str]) -> AnycardError:
    return AnycardError(f"'{name}' could mean several models", f"Name one: {_listed(names)}.")


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return terminal.one_line(", ".join(names[:MOST_LISTED])) + more
