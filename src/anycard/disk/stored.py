"""Everything in the hub's cache and Ollama's store, by model: whole, partly downloaded or other."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from anycard.checkpoint import documents, hub, hub_cache, library, shards
from anycard.checkpoint.gguf import quants
from anycard.checkpoint.headers import INDEX_FILE
from anycard.checkpoint.hub_cache import CachedRepository
from anycard.checkpoint.library import Entry
from anycard.checkpoint.storage import Folder
from anycard.errors import AnycardError

DTYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


@dataclass(frozen=True)
class StoredModel:
    name: str
    # "other" is a repository that holds no model that we could serve, such as an adapter.
    state: Literal["complete", "partial", "other"]
    entry: Entry | None  # If it is complete.
    repository: CachedRepository | None  # None in Ollama's store.
    files: frozenset[Path]  # Its names in every snapshot.
    unfinished: frozenset[Path] = frozenset()  # Blobs that no snapshot links to.

    @property
    def real_files(self) -> set[Path]:
        return {Path(os.path.realpath(file)) for file in self.files | self.unfinished}

    @property
    def size_bytes(self) -> int:
        return size_of(self.real_files)

    @property
    def modified(self) -> float:
        return max(map(hub_cache.modified, self.files | self.unfinished), default=0.0)

    @property
    def format(self) -> str | None:
        if self.repository is None:
            return "GGUF"
        if tag := self.name.partition(":")[2]:
            return "GGUF" if quants.has_suffix(tag) else f"GGUF {tag}"
        return _format_in_config(self.entry.path) if self.entry else None


def everything() -> list[StoredModel]:
    in_ollama = [
        StoredModel(entry.name, "complete", entry, None, frozenset([entry.path]))
        for entry in library.in_ollama()
    ]
    return sorted([*in_hub_cache(), *in_ollama], key=lambda model: model.name.lower())


def in_hub_cache() -> list[StoredModel]:
    return [model for one in hub_cache.repositories() for model in in_repository(one)]


def in_repository(repository: CachedRepository) -> Iterator[StoredModel]:
    """A model for each quant, and one for the rest unless it only accompanies the quants."""
    entries = {entry.name: entry for entry in library.in_repository(repository)}
    links, pending = links_in(repository), repository.pending()
    name_of = _quant_names(repository, {*links.values(), *pending.values()}, entries)
    files: dict[str, set[Path]] = defaultdict(set)
    unfinished: dict[str, set[Path]] = defaultdict(set)
    for link, file in links.items():
        if file in name_of:
            files[name_of[file]].add(link)
        elif not (name_of and quants.has_suffix(file)):  # A projector, say, is for the quants.
            files[repository.name].add(link)
    linked = {blob_of(link) for link in links}
    for blob in set(repository.folder.glob("blobs/*")) - linked:
        file = pending.get(hub_cache.digest_of(blob), "")
        unfinished[name_of.get(file, repository.name)].add(blob)

    names = {*files, *unfinished}
    if repository.name not in {*entries, *unfinished} and names - {repository.name}:
        names.discard(repository.name)
    for name in sorted(names or [repository.name]):
        is_partial = unfinished[name] or name != repository.name or _lacks_shards(repository)
        yield StoredModel(
            name=name,
            state="complete" if name in entries else "partial" if is_partial else "other",
            entry=entries.get(name),
            repository=repository,
            files=frozenset(files[name]),
            unfinished=frozenset(unfinished[name]),
        )


def links_in(repository: CachedRepository) -> dict[Path, str]:
    """Every file of every snapshot, even if its blob is gone, with its name in the repository."""
    return {
        Path(parent, name): str(Path(parent, name).relative_to(snapshot))
        for snapshot in repository.snapshots()
        for parent, _, names in os.walk(snapshot)
        for name in names
    }


def blob_of(link: Path) -> Path:
    """Only one link is followed: a blob may itself link to a file that repositories share."""
    try:
        return Path(os.path.normpath(link.parent / link.readlink()))
    except OSError:  # On a disk without symlinks, the snapshot holds the file itself.
        return link


def size_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):
            total += file.stat().st_size
    return total


def _quant_names(
    repository: CachedRepository, files: Iterable[str], entries: Mapping[str, Entry]
) -> dict[str, str]:
    """The name of the quant that each GGUF file belongs to."""
    sizes = dict.fromkeys(files, 0)
    found = {
        file: f"{repository.name}:{quant.tag}"
        for quant in quants.among(sizes)
        for file in quant.files
    }
    # A tag depends on the files beside it, so that of a complete quant comes from its snapshot.
    for name, entry in entries.items():
        if name != repository.name:
            first = entry.path.relative_to(repository.folder / "snapshots" / str(entry.revision))
            found |= dict.fromkeys(quants.of_file(str(first), sizes).files, name)
    return found


def _lacks_shards(repository: CachedRepository) -> bool:
    for snapshot in repository.snapshots():
        sizes = hub_cache.sizes(snapshot)
        if any(file.is_symlink() and not file.exists() for file in snapshot.glob("*")):
            return True
        if INDEX_FILE in sizes or any(map(shards.SHARD_OF.fullmatch, sizes)):
            try:
                return not library.has_all_weights(snapshot, sizes)
            except AnycardError:
                return True
    return False


def _format_in_config(snapshot: Path) -> str | None:
    """The quantization method, or else the dtype. A multimodal model may state it for its text."""
    try:
        folder = Folder(snapshot)
        name = next((name for name in hub.CONFIG_FILES if name in folder.files), "config.json")
        config = documents.read_object(folder, name)
    except AnycardError:
        return None
    parts = [part for part in (config, config.get("text_config")) if isinstance(part, dict)]
    for part in parts:
        if isinstance(method := part.get("quantization_config"), dict):
            return _word(method.get("quant_method")) or "quantized"
    if "hf_quant_config.json" in folder.files:
        return "modelopt"
    dtypes = (str(part.get("dtype") or part.get("torch_dtype")) for part in parts)
    container = "safetensors" if shards.candidates(folder.files) else "pickle"
    return next((DTYPES[dtype] for dtype in dtypes if dtype in DTYPES), container)


def _word(value: object) -> str | None:
    """A config's text goes to the terminal only if it is a plain word."""
    is_plain = isinstance(value, str) and value.replace("-", "_").isidentifier()
    return str(value)[:24] if is_plain else None
