"""Reads every server, and works out rates from the reading before."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from multiprocessing.pool import ThreadPool

import psutil

from anycard.errors import AnycardError
from anycard.hardware.containers import ContainerRuntime
from anycard.serve.servers import endpoints
from anycard.serve.servers.endpoints import Endpoint
from anycard.top import readings
from anycard.top.readings import Model, Reading


@dataclass(frozen=True)
class Ram:
    used_bytes: int
    total_bytes: int


@dataclass(frozen=True)
class Snapshot:
    servers: Sequence[Reading]
    ram: Ram | None  # This machine's, unless the servers were named by their URLs.


class Watch:
    def __init__(self, named: Sequence[Endpoint]) -> None:
        """With none `named`, it watches whichever servers this machine has at the moment."""
        self._named = named
        self._runtime: ContainerRuntime | None = None
        self._before: dict[str, Reading] = {}

    def look(self) -> Snapshot:
        found = self._named or self._here()
        # These threads are daemons, so quitting does not wait for a server that hangs.
        with ThreadPool(max(len(found), 1)) as pool:
            taken = pool.map(readings.read, found)
        servers = [with_rates(now, self._before.get(now.url)) for now in taken]
        self._before = {now.url: now for now in taken}
        ram = psutil.virtual_memory()
        return Snapshot(servers, None if self._named else Ram(ram.total - ram.available, ram.total))

    def _here(self) -> list[Endpoint]:
        self._runtime = self._runtime or endpoints.runtime()
        try:
            return endpoints.here(self._runtime)
        except AnycardError:  # The container engine has stopped.
            self._runtime = None
            return endpoints.here(None)


def with_rates(now: Reading, before: Reading | None) -> Reading:
    if before is None or now.taken_at <= before.taken_at:
        return now
    seconds, earlier = now.taken_at - before.taken_at, {one.name: one for one in before.models}

    def rate(new: float | None, old: float | None) -> float | None:
        # A counter that has gone back is that of an engine that was started again.
        return None if new is None or old is None or new < old else (new - old) / seconds

    def rated(model: Model) -> Model:
        old = earlier.get(model.name, Model(model.name, "unloaded"))
        return replace(
            model,
            tokens_per_s=rate(model.generated_tokens, old.generated_tokens),
            prompt_tokens_per_s=rate(model.prompt_tokens, old.prompt_tokens),
        )

    return replace(now, models=list(map(rated, now.models)))
