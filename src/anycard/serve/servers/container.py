"""A server in a container, started by compose and from then on reached through Docker or Podman."""

import codecs
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from docker.errors import InvalidVersion, NotFound

from anycard.errors import AnycardError
from anycard.hardware.containers import ContainerRuntime, failures
from anycard.serve.servers import records
from anycard.serve.servers.records import Record

LABEL = "anycard.server"
PROJECT_LABEL = "com.docker.compose.project"


def project(name: str) -> str:
    return f"anycard-{name}"


@dataclass(frozen=True)
class Container:
    record: Record
    engine: ContainerRuntime

    def fault(self) -> str | None:
        """Why it is not running, or None. A container that was restarted has crashed."""
        details = self._details()
        if details is None:
            return "its container was removed"
        state = details["State"]
        if state.get("OOMKilled"):
            return "it ran out of memory, and was killed"
        ended = state["Status"] != "running" or details.get("RestartCount")
        return "it ended" if ended else None

    def status(self) -> str:
        state = (self._details() or {}).get("State", {"Status": "removed"})
        if state["Status"] != "running":
            return {"exited": "stopped"}.get(state["Status"], str(state["Status"]))
        health = (state.get("Health") or {}).get("Status")
        return "unhealthy" if health == "unhealthy" else "running"

    def memory_bytes(self) -> int | None:
        """As `docker stats` counts it: without the cached files that the kernel can drop."""
        with failures(), suppress(NotFound, InvalidVersion):
            for found in self._ids():
                stats: Any = self.engine.client.api.stats(found, stream=False, one_shot=True)
                memory = stats.get("memory_stats") or {}
                details = memory.get("stats") or {}
                cached = details.get("total_inactive_file", details.get("inactive_file", 0))
                return int(memory.get("usage", 0) - cached) or None
        return None

    def log(self, lines: int | None = None) -> str:
        with failures(), suppress(NotFound):
            for found in self._ids():
                text = self.engine.client.api.logs(found, tail="all" if lines is None else lines)
                return text.decode(errors="replace")
        return ""

    def follow(self, lines: int | None) -> Iterator[str]:
        with failures():
            for found in self._ids():
                tail = "all" if lines is None else lines
                chunks = self.engine.client.api.logs(found, stream=True, tail=tail)  # type: ignore[call-overload]
                yield from codecs.iterdecode(chunks, "utf-8", errors="replace")

    def stop(self) -> None:
        """Remove the container and its network. The downloads and compile caches stay."""
        api = self.engine.client.api
        with failures():
            for found in self._ids():
                with suppress(NotFound):
                    api.stop(found, timeout=records.stop_s(self.record))
                    api.remove_container(found, v=True, force=True)
            for network in api.networks(filters=self._filter()):
                with suppress(NotFound):
                    api.remove_network(network["Id"])
        records.forget(self.record.name)

    def _filter(self) -> dict[str, Any]:
        return {"label": f"{PROJECT_LABEL}={project(self.record.name)}"}

    def _ids(self) -> list[str]:
        rows = self.engine.client.api.containers(all=True, filters=self._filter())
        return [row["Id"] for row in rows if LABEL in row["Labels"]]

    def _details(self) -> dict[str, Any] | None:
        with failures(), suppress(NotFound):
            for found in self._ids():
                return dict(self.engine.client.api.inspect_container(found))
        return None


def existing(engine: ContainerRuntime) -> list[Container]:
    with failures():
        rows = engine.client.api.containers(all=True, filters={"label": LABEL})
    found = [records.from_json(row["Labels"][LABEL]) for row in rows]
    return [Container(record, engine) for record in found if record]


def compose_up(command: list[str], env: dict[str, str]) -> None:
    """Run compose in its own session, since Ctrl-C could leave a container half made."""
    done = subprocess.run(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,
        check=False,
    )
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
        raise AnycardError(f"compose failed: {reason[:400]}", "`anycard doctor` checks this host.")
