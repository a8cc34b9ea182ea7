"""What the user asked of `up` for each server, which outlives `down` so that `up NAME` works."""

import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from anycard.errors import AnycardError
from anycard.serve.servers import records
from anycard.serve.supervisor import log_file

VERSION = 1
MOST_BYTES = 4 << 20  # More than a command line can hold.


@dataclass(frozen=True)
class Settings:
    name: str
    source: str  # The model or the profile, as it was typed.
    arguments: Sequence[str]  # Our options and vLLM's flags. What `up` chose is chosen afresh.
    folder: str  # The working folder, from which relative paths start.
    had_key: bool
    left_out: Sequence[str]  # The flags that held a secret.

    @property
    def command(self) -> str:
        return shlex.join(["anycard", "up", self.source, *self.arguments])


def names() -> list[str]:
    return sorted(file.stem for file in records.root().glob("settings/*.json"))


def find(name: str) -> Settings | None:
    file = _file(name)
    try:
        with file.open("rb") as opened:
            stored = json.loads(opened.read(MOST_BYTES))
        version = stored.pop("version")
        if version > VERSION:
            raise unusable(name, "a newer anycard wrote them")
        settings = Settings(name=file.stem, **stored)
        texts = [settings.source, settings.folder, *settings.arguments, *settings.left_out]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unusable(name, f"{file}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise unusable(name, f"{file} is damaged") from None
    if not isinstance(settings.arguments, list) or not all(isinstance(t, str) for t in texts):
        raise unusable(name, f"{file} is damaged")
    return settings


def keep(settings: Settings) -> None:
    file = _file(settings.name)
    stored = {"version": VERSION, **asdict(settings)}
    del stored["name"]
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_suffix(f".{os.getpid()}.partial")
    try:
        with open(partial, "w", encoding="utf-8", opener=log_file.private) as opened:
            json.dump(stored, opened, indent=2)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def forget(name: str) -> None:
    _file(name).unlink(missing_ok=True)


def unusable(name: str, reason: str) -> AnycardError:
    return AnycardError(
        f"cannot use the settings that {name} had: {reason}",
        f"Start it by its model's name, or run `anycard down {name} --forget`.",
    )


def _file(name: str) -> Path:
    return records.root() / "settings" / f"{records.name_for(name)}.json"
