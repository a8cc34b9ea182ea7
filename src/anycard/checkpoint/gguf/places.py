"""Where a GGUF model's files are: in a folder, on the hub, or in the hub's cache."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from anycard.checkpoint import hub
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import header, quants
from anycard.checkpoint.gguf.quants import Quant
from anycard.checkpoint.storage import Folder, Repository, Storage
from anycard.errors import AnycardError
from anycard.findings import Finding

OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth")
NOT_WEIGHTS = ("imatrix", "training_args")
MOST_LEVELS = 2  # Of subfolders that are searched.
MOST_LINKS = 8


@dataclass(frozen=True)
class Source:
    storage: Storage
    quants: tuple[Quant, ...]  # The one that was named, or else all that there are.
    repository: str | None = None  # Its hub id, even if `storage` is the copy in the cache.
    revision: str | None = None
    is_choice: bool = False  # The name left the quant open.
    alias: str | None = None  # Its name in Ollama.
    findings: tuple[Finding, ...] = ()

    @property
    def folder(self) -> Path | None:
        return self.storage.root if isinstance(self.storage, Folder) else None

    @property
    def name(self) -> str:
        return self.alias or self.repository or str(self.folder)

    def name_of(self, quant: Quant) -> str:
        """A name that leads to `quant` and to no other."""
        if self.repository:
            return f"{self.repository}:{quant.tag}"
        return self.alias or self.storage.path(quant.files[0])

    def only(self) -> Quant:
        """For a command that does not choose among quants."""
        if len(self.quants) > 1:
            usual = next((one for one in self.quants if one.type == "Q4_K_M"), self.quants[-1])
            raise AnycardError(
                f"{self.name} holds {len(self.quants)} quants: {quants.tags(self.quants)}",
                f"Name one, as in {self.name}:{usual.tag}. `anycard check` says which fit.",
            )
        return self.quants[0]


def is_gguf(file: Path) -> bool:
    if not os.path.isfile(file):  # noqa: PTH113 (Path raises on a long name)
        return False
    if quants.has_suffix(file.name) or quants.PIECE.fullmatch(file.name):
        return True
    try:
        with file.open("rb") as opened:
            return opened.read(len(header.MAGIC)) == header.MAGIC
    except OSError:
        return False


def of_file(file: Path) -> Source:
    quants.refuse_piece(file.name, str(file.parent))
    file = _part_behind(file)
    storage = Folder(file.parent)
    return Source(storage, (quants.of_file(file.name, storage.files),))


def of_folder(folder: Path, tag: str | None) -> Source | None:
    """None if there is no tag, and the folder stands for other weights or holds no GGUF model."""
    if not tag and _has_other_weights(Folder(folder).files):
        return None
    if not (source := of_storage(_with_subfolders(folder), tag)):
        return None
    if len({one.model for one in source.quants}) > 1:
        files = quants.tags([replace(one, tag=one.files[0]) for one in source.quants])
        raise AnycardError(f"{folder} holds several models: {files}", "Name one of the files.")
    return replace(source, is_choice=len(source.quants) > 1)


def of_storage(
    storage: Storage, tag: str | None, repository: str | None = None, revision: str | None = None
) -> Source | None:
    if tag:
        found = quants.tagged(storage.files, tag, repository or storage.path(""))
        return Source(storage, (found,), repository, revision)
    if _has_other_weights(storage.files):
        return None
    if not (listed := quants.among(storage.files)):
        for file in storage.files:
            quants.refuse_piece(file, repository or storage.path(""))
        return None
    return Source(storage, tuple(listed), repository, revision, is_choice=True)


def on_hub(
    repository: str,
    tag: str | None,
    revision: str | None,
    cache_dir: str | None,
    on_note: Callable[[str], None],
) -> Source | None:
    try:
        storage = Repository(repository, revision)
    except Unreadable as error:
        if error.code not in hub.CODES or not (
            source := cached(repository, tag, revision, cache_dir)
        ):
            raise
        on_note(f"{error.cause}; using the copy downloaded before")
        return source
    return of_storage(storage, tag, repository, revision)


def cached(
    repository: str, tag: str | None, revision: str | None, cache_dir: str | None = None
) -> Source | None:
    """What was downloaded before, if it is whole."""
    for snapshot in _snapshots(repository, revision, cache_dir):
        try:
            source = of_storage(_with_subfolders(snapshot), tag, repository, revision)
        except Unreadable:
            continue
        if source and (whole := tuple(one for one in source.quants if one.is_whole)):
            return replace(source, quants=whole)
    return None


def _snapshots(repository: str, revision: str | None, cache_dir: str | None) -> Iterator[Path]:
    """A later download of another quant moves the branch, so older snapshots count too."""
    from huggingface_hub import constants

    cache = Path(cache_dir or constants.HF_HUB_CACHE).expanduser()
    folder = cache / "--".join(("models", *repository.split("/")))
    try:
        ref = folder / "refs" / (revision or "main")
        commit = ref.read_text(errors="replace").strip() if ref.is_file() else revision
        snapshots = sorted(folder.glob("snapshots/*"), key=os.path.getmtime, reverse=True)
    except OSError:
        return
    yield from (path for path in snapshots if commit and path.name.startswith(commit))
    if revision in (None, "main"):
        yield from snapshots


def _with_subfolders(folder: Path) -> Folder:
    """A large quant has a folder of its own, for its parts."""
    storage = Folder(folder)
    for parent, subfolders, files in os.walk(folder):
        inside = Path(parent).relative_to(folder)
        is_deepest = len(inside.parts) == MOST_LEVELS
        subfolders[:] = [] if is_deepest else [name for name in subfolders if name[0] != "."]
        for file in filter(quants.has_suffix, files):
            storage.has(str(inside / file))
    return storage


def _has_other_weights(files: Mapping[str, int | None]) -> bool:
    """Many GGUF repositories have a config.json and no other weights."""
    weights = (file for file in files if file.endswith(OTHER_WEIGHTS) and file[0] != ".")
    return any(file in files for file in hub.CONFIG_FILES) and any(
        not any(word in file for word in NOT_WEIGHTS) for file in weights
    )


def _part_behind(file: Path) -> Path:
    """For a link to one part of a split set, that part, since the others lie beside it."""
    target = file
    for _ in range(MOST_LINKS):
        parts = header.part_names(target.name)
        if len(parts) > 1 and all(os.path.exists(target.with_name(part)) for part in parts):  # noqa: PTH110
            return target
        if not target.is_symlink():
            break
        target = target.parent.resolve() / target.readlink()
    return file
