"""What `up` keeps of each server: a folder that outlives a reboot, and a failed start's log."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO

from anycard.errors import AnycardError
from anycard.profile import profiles
from anycard.serve import limits

LONGEST_NAME = 60
STOP_MARGIN_S = 30


@dataclass(frozen=True)
class Record:
    name: str
    model: str
    served_as: str
    chats: bool  # It has a chat template.
    host: str
    port: int
    target: str
    cards: list[int]  # Their indices, as CUDA, HIP or Level Zero numbers them.
    share: float  # The fraction of each card's memory that it takes.
    asked: str  # A hash of the settings, by which a repeated `up` is recognized.
    folder: str
    tasks: list[str] = field(default_factory=list)  # What the smoke test must find it able to do.
    is_router: bool = False  # A router has many models, so its `model` and `served_as` are empty.
    host_bytes: int = 0  # The RAM that it needs, if it keeps experts there.

    def to_json(self) -> str:
        fields = asdict(self)
        if not self.host_bytes:  # An older anycard reads no record with a field that it lacks.
            del fields["host_bytes"]
        return json.dumps(fields)


def from_json(text: str) -> Record | None:
    try:
        return Record(**json.loads(text))
    except (ValueError, TypeError):
        return None


def root() -> Path:
    home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(home).absolute() / "anycard"


def folder(name: str) -> Path:
    return root() / "servers" / name_for(name)


def stop_s(record: Record) -> int:
    """How long a stop may take: the profile's time for requests in flight, and a margin."""
    try:
        [file] = Path(record.folder).rglob("up.yaml")
        return limits.drain_s(profiles.load(file, record.target)) + STOP_MARGIN_S
    except (AnycardError, OSError, ValueError):  # The profile is another user's, or is gone.
        return limits.DRAIN_S + STOP_MARGIN_S


def failed_log(name: str) -> Path:
    return root() / "failed" / f"{name}.log"


def name_for(text: str) -> str:
    """`text` as a name that suits both a folder and a compose project."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:LONGEST_NAME].strip("-") or "model"


def forget(name: str) -> None:
    shutil.rmtree(folder(name), ignore_errors=True)


@contextmanager
def claim(record: Record) -> Iterator[None]:
    """Reserve a name, port and cards during the download. The lock ends with this process."""
    path = root() / "claims" / record.name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise being_started(record.name) from None
        file.truncate(0)
        file.write(record.to_json())
        file.flush()
        try:
            yield
        finally:
            file.truncate(0)


def claims() -> list[Record]:
    """What other runs of `up` are preparing now."""
    held = []
    for path in sorted(root().glob("claims/*")):
        with suppress(OSError), path.open(encoding="utf-8") as file:
            if (record := from_json(file.read())) and is_locked(file):
                held.append(record)
    return held


def is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def being_started(name: str) -> AnycardError:
    return AnycardError(
        f"another `anycard up` is starting {name}", "Wait for it, or give this one a --name."
    )
