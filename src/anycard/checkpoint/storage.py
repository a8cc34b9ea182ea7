"""Reads byte ranges of a checkpoint's files, from a folder or from the hub."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from anycard.checkpoint import headers, hub
from anycard.checkpoint.faults import Unreadable
from anycard.errors import AnycardError

HUB_URL = re.compile(r"(https?|hf)://|(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)


class Storage(Protocol):
    files: dict[str, int | None]  # Sizes, where they are known.
    at_once: int  # How many files to read in parallel.
    is_remote: bool

    def has(self, name: str) -> bool: ...

    def path(self, name: str) -> str: ...

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """Up to `length` bytes, and the size of the whole file."""


class Folder:
    at_once = 1
    is_remote = False

    def __init__(self, root: Path) -> None:
        self.root = root
        with self._explained(""):
            self.files: dict[str, int | None] = {
                path.name: path.stat().st_size for path in root.iterdir() if path.is_file()
            }

    def has(self, name: str) -> bool:
        """An index may name shards in a subfolder, which `files` does not list at first."""
        if name not in self.files and os.path.isfile(self.root / name):  # noqa: PTH113
            self.files[name] = (self.root / name).stat().st_size
        return name in self.files

    def path(self, name: str) -> str:
        return str(self.root / name)

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        with self._explained(name):
            return headers.read_part(self.root / name, start, length)

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"cannot read {self.path(name)}: {error.strerror}"
            raise Unreadable("bad-shard", cause, "Check its permissions and its disk.") from None


class Repository:
    at_once = 16
    is_remote = True

    def __init__(self, model: str, revision: str | None) -> None:
        hub.require_valid_endpoint()
        import huggingface_hub as hf

        self.model, self.revision = model, revision
        with self._explained():
            info = hf.model_info(
                model, revision=revision, files_metadata=True, timeout=hub.TIMEOUT_S
            )
            self.files: dict[str, int | None] = {
                str(file.rfilename): None if file.size is None else int(file.size)
                for file in info.siblings or ()
            }

    def has(self, name: str) -> bool:
        return name in self.files

    def path(self, name: str) -> str:
        return f"{self.model}/{name}"

    def read(self, name: str, start: int, length: int) -> tuple[bytes, int]:
        """The library's own header reader would fetch weights too, and hides the file's size."""
        import huggingface_hub as hf
        from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

        url = hf.hf_hub_url(self.model, name, revision=self.revision)
        wanted = {"range": f"bytes={start}-{start + length - 1}", "accept-encoding": "identity"}
        request = hf.get_session().stream(
            "GET", url, headers=build_hf_headers() | wanted, timeout=hub.TIMEOUT_S
        )
        with self._explained(name), request as reply:
            if reply.status_code == 416:  # The file is empty.
                return b"", 0
            hf.hf_raise_for_status(reply)
            is_range = reply.status_code == 206  # A mirror may send the whole file instead.
            skip = 0 if is_range else start
            # A range is read to its end, so that the connection can be used again.
            enough = length + 1 if is_range else skip + length
            data = bytearray()
            for chunk in reply.iter_bytes():
                data += chunk
                if len(data) >= enough:
                    break
            size_header = reply.headers.get("content-range") or reply.headers.get(
                "content-length", ""
            )
        total = size_header.rpartition("/")[2]
        size = int(total) if total.isdecimal() else self.files.get(name) or len(data)
        self.files[name] = size
        return bytes(data[skip : skip + length]), size

    @contextmanager
    def _explained(self, name: str = "") -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.EntryNotFoundError:
            cause = f"{self.path(name)} is missing"
            raise Unreadable("bad-shard", cause, "Use another upload of this model.") from None
        except hub.failures() as error:
            raise Unreadable.wrapping(hub.error_for(error, self.model, self.revision)) from None


def locate(name: str, revision: str | None) -> tuple[Path | str, str | None]:
    """A folder or a hub id, and the revision, which a URL may hold."""
    name = name.strip()
    if HUB_URL.match(name):
        return parse_url(name, revision)[:2]
    path = Path(name).expanduser() if name.startswith("~/") else Path(name)
    if path.is_file() and (path.name == "config.json" or path.suffix == ".safetensors"):
        return path.parent, None
    if name and path.is_dir():
        return snapshot(path, revision), None
    if path.exists() or name.startswith(("/", ".", "~")) or name.rstrip("/").count("/") > 1:
        raise AnycardError(
            f"there is no model folder at {name}",
            "Name a folder, a GGUF file, a hub name such as org/name, or its URL.",
        )
    return name.rstrip("/"), revision


def gguf(name: str) -> Unreadable:
    """The error for a GGUF model, from a caller that reads only safetensors."""
    return Unreadable(
        "unknown-quantization",
        f"{name} has its weights only as GGUF",
        "Read it with anycard.checkpoint.reader.load.",
    )


def snapshot(folder: Path, revision: str | None) -> Path:
    """A model's folder in the hub's cache holds its files one level down."""
    ref = folder / "refs" / (revision or "main")
    if ref.is_file():
        found = folder / "snapshots" / ref.read_text(errors="replace").strip()
    else:  # A download by commit leaves no ref.
        snapshots = sorted(folder.glob("snapshots/*"))
        matching = [path for path in snapshots if path.name.startswith(revision or "")]
        if not snapshots or (folder / "config.json").exists():
            return folder
        found = matching[0] if len(matching) == 1 else folder / "snapshots" / (revision or "main")
    if not found.is_dir():
        raise AnycardError(
            f"{folder} holds no snapshot of the revision '{revision or 'main'}'",
            "Name one of the folders in its snapshots/, or download the model again.",
        )
    return found


def parse_url(url: str, revision: str | None) -> tuple[str, str | None, str]:
    """The hub id, the revision, and the path in the repository."""
    hub.require_valid_endpoint()
    import huggingface_hub as hf

    try:
        found = hf.parse_hf_uri(re.split(r"[?#]", url)[0].rstrip("/"))
    except ValueError:
        found = None
    if found is None or found.type != "model":
        raise AnycardError(
            "that URL is not a model's page on the hub", "Write the model as org/name."
        )
    return found.id, revision or found.revision, found.path_in_repo
