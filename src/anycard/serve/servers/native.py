"""A server that is a background process, for a machine with no container engine."""

import os
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from anycard.hardware.machine import read
from anycard.serve.servers import records
from anycard.serve.servers.records import Record
from anycard.serve.supervisor import ending, log_file

BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


@dataclass(frozen=True)
class Native:
    record: Record

    @property
    def _folder(self) -> Path:
        return records.folder(self.record.name)

    @property
    def _log(self) -> Path:
        return self._folder / "log"

    def start(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._write_record()
        # `serve` takes the file over, and rotates it, once it starts the engine.
        with open(self._log, "ab", opener=log_file.private) as log:
            child = subprocess.Popen(
                command,
                env={**env, log_file.VARIABLE: str(self._log)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._write_identity(child.pid)

    def adopt(self) -> None:
        """Record this very process, which runs in the foreground, as the server."""
        self._write_record()
        self._write_identity(os.getpid())
        self._log.write_text("It runs in the foreground, and logs there.\n", encoding="utf-8")

    def _write_record(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "native.json").write_text(self.record.to_json(), encoding="utf-8")

    def _write_identity(self, pid: int) -> None:
        (self._folder / "process").write_text(_identity(pid) or "", encoding="utf-8")

    def pid(self) -> int | None:
        process = self._process()
        return int(process.pid) if process else None

    def fault(self) -> str | None:
        return None if self._process() else "it ended"

    def status(self) -> str:
        return "stopped" if self.fault() else "running"

    def log(self, lines: int | None = None) -> str:
        with closing(log_file.Reader(self._log)) as reader:
            return "".join(deque(reader.new_lines(), lines))

    def follow(self, lines: int | None) -> Iterator[str]:
        with closing(log_file.Reader(self._log)) as reader:
            yield "".join(deque(reader.new_lines(), lines))
            while not self.fault():
                time.sleep(0.2)
                yield "".join(reader.new_lines())

    def stop(self) -> None:
        """Ask the server to stop, then kill what is left of it and of its workers."""
        if server := self._process():
            family = [server]
            with suppress(psutil.NoSuchProcess):
                family += server.children(recursive=True)
                server.terminate()
            deadline = time.monotonic() + records.stop_s(self.record)
            while ending.is_alive(server) and time.monotonic() < deadline:
                time.sleep(0.1)
            ending.end(member.pid for member in family if ending.is_alive(member))
            while any(map(ending.is_alive, family)):  # A killed process frees its card slowly.
                time.sleep(0.1)
        records.forget(self.record.name)

    def _process(self) -> psutil.Process | None:
        """The process that `start` began, if it is still running."""
        stored = read(self._folder / "process")
        pid = stored.partition(" ")[0]
        with suppress(psutil.Error):
            if pid.isdecimal() and _identity(int(pid)) == stored:
                return psutil.Process(int(pid))
        return None


def existing() -> list[Native]:
    files = sorted(records.root().glob("servers/*/native.json"))
    return [Native(record) for file in files if (record := records.from_json(read(file)))]


def _identity(pid: int) -> str | None:
    """The pid, the clock tick of its start and the boot's id, or None if it has ended.

    A pid alone is reused. We count from the boot, since the time of day can be set.
    """
    with suppress(psutil.Error):
        booted, process = psutil.boot_time(), psutil.Process(pid)
        ticks = round((process.create_time() - booted) * os.sysconf("SC_CLK_TCK"))
        if ending.is_alive(process):
            return f"{pid} {ticks} {read(BOOT_ID)}"
    return None
