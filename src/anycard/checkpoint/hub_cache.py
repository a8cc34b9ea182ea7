"""The layout of the hub's cache on disk.

Each repository has a folder, in which snapshots/COMMIT holds a link into blobs/ for each file that
has been downloaded, and refs/BRANCH names a commit. A download by commit writes no ref.
"""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anycard.hardware.machine import read

PREFIX = "models--"
PENDING = ".anycard-pending"


@dataclass(frozen=True)
class CachedRepository:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name.removeprefix(PREFIX).replace("--", "/")

    def snapshots(self) -> list[Path]:
        """That of the main branch, and then the others from the newest."""
        main = read(self.folder / "refs/main")
        found = subfolders(self.folder / "snapshots")
        return sorted(found, key=lambda path: (path.name != main, -modified(path)))

    def note_pending(self, blobs: Mapping[str, Path]) -> None:
        """Until a download ends and is linked, nothing else says which file a blob is."""
        (self.folder / PENDING).mkdir(parents=True, exist_ok=True)
        for name, blob in blobs.items():
            if not blob.exists():
                (self.folder / PENDING / blob.name).write_text(name, encoding="utf-8")

    def pending(self) -> dict[str, str]:
        """The names of the files that we began to download, by their digests."""
        return {note.name: read(note) for note in self.folder.glob(f"{PENDING}/*")}

    def forget_pending(self, blobs: Iterable[Path]) -> None:
        for blob in blobs:
            with suppress(OSError):
                (self.folder / PENDING / digest_of(blob)).unlink()


def digest_of(blob: Path) -> str:
    """The name of an unfinished blob goes on after its digest."""
    return blob.name.partition(".")[0]


def root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).absolute()


def repositories() -> list[CachedRepository]:
    """Those of models. Data sets and spaces have other prefixes."""
    return [CachedRepository(path) for path in subfolders(root()) if path.name.startswith(PREFIX)]


def subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(filter(os.path.isdir, folder.iterdir()))
    except OSError:
        return []


def sizes(snapshot: Path) -> dict[str, int]:
    """The files that have arrived, by their names in the repository."""
    found = {}
    for parent, _, names in os.walk(snapshot):
        inside = Path(parent).relative_to(snapshot)
        for name in names:
            with suppress(OSError):  # The link's blob is gone.
                found[str(inside / name)] = Path(parent, name).stat().st_size
    return found


def modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0
