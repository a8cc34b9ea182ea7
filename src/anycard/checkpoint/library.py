"""The models that the user has, in the hub's cache and in Ollama's store, and their names."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from anycard.checkpoint import documents, hub, hub_cache, shards, side_files
from anycard.checkpoint.gguf import header, naming, ollama, quants
from anycard.checkpoint.headers import INDEX_FILE
from anycard.checkpoint.hub_cache import CachedRepository
from anycard.checkpoint.storage import HUB_URL, Folder
from anycard.errors import AnycardError

PICKLED = re.compile(r"pytorch_model(-\d+-of-(?P<count>\d+))?\.bin")
OTHER_VOCABULARY = re.compile(r"tokenizer\.model.*|.*\.(tiktoken|model|spm|vocab)")
# llama.cpp's converter writes this key and value second, after the architecture.
GGUF_ADAPTER = re.compile(rb"general\.type.{12}adapter", re.DOTALL)
GGUF_START_BYTES = 512


@dataclass(frozen=True)
class Entry:
    name: str  # As `up` takes it: org/name, org/name-GGUF:Q4_K_M or ollama://qwen3:8b.
    path: Path  # The snapshot's folder, or the first GGUF file.
    size_bytes: int
    modified: float
    origin: Literal["hub", "ollama"]
    revision: str | None  # The snapshot's commit.


class HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=HasName)


def entries() -> list[Entry]:
    """The models that can be served with no network. Damaged and unfinished ones are left out."""
    found = [entry for one in hub_cache.repositories() for entry in in_repository(one)]
    return sorted([*found, *in_ollama()], key=lambda entry: entry.name.lower())


def in_repository(repository: CachedRepository) -> list[Entry]:
    """Each quant counts from the first snapshot that has it, since downloads move the branch."""
    found: dict[str, Entry] = {}
    for snapshot in repository.snapshots():
        for entry in _in_snapshot(repository.name, snapshot):
            found.setdefault(entry.name, entry)
    return list(found.values())


def in_ollama() -> Iterator[Entry]:
    for model in ollama.models():
        if _is_a_gguf_model(model.file):
            with suppress(OSError):
                stat = model.file.stat()
                name = f"{ollama.SCHEME}{model.name}"
                yield Entry(name, model.file, stat.st_size, stat.st_mtime, "ollama", None)


def matching(name: str, entries: Sequence[Named]) -> list[Named]:
    """The entries that `name` means most closely. More than one means that it is ambiguous."""
    if exact := [entry for entry in entries if entry.name == name]:
        return exact
    if same := [entry for entry in entries if entry.name.lower() == name.strip().lower()]:
        return same
    if naming.OLLAMA_PREFIX.match(name.strip()):
        entries = [entry for entry in entries if entry.name.startswith(ollama.SCHEME)]
    wanted = _plain(name)
    spellings = [_spellings(entry.name) for entry in entries]
    for level in zip(*spellings, strict=True):
        if found := [entry for entry, text in zip(entries, level, strict=True) if text == wanted]:
            return found
    return []


def _spellings(name: str) -> tuple[str, ...]:
    """From the fullest to the shortest."""
    full = _plain(name)
    path, slash, last = full.partition(":")[0].rpartition("/")
    untagged = path + slash + last
    return full, untagged, full.removeprefix(path + slash), last


def _plain(name: str) -> str:
    text = name.strip().rstrip("/").lower().replace("_", "-")
    if prefix := naming.OLLAMA_PREFIX.match(text):
        text = text[prefix.end() :]
    while prefix := HUB_URL.match(text):  # The scheme, and then the host.
        text = text[prefix.end() :]
    return text.removeprefix(f"{ollama.NAMESPACE}/").removesuffix(f":{ollama.TAG}")


def _in_snapshot(repository: str, snapshot: Path) -> Iterator[Entry]:
    sizes = {name: size for name, size in hub_cache.sizes(snapshot).items() if size}

    def entry(name: str, path: Path, files: Sequence[str]) -> Entry:
        newest = max(hub_cache.modified(snapshot / file) for file in files)
        return Entry(name, path, sum(sizes[file] for file in files), newest, "hub", snapshot.name)

    for quant in quants.among(sizes):
        if quant.is_whole and _is_a_gguf_model(snapshot / quant.files[0]):
            yield entry(f"{repository}:{quant.tag}", snapshot / quant.files[0], quant.files)
    if _is_whole(snapshot, sizes):
        yield entry(repository, snapshot, [name for name in sizes if not quants.has_suffix(name)])


def _is_a_gguf_model(file: Path) -> bool:
    try:
        with file.open("rb") as opened:
            start = opened.read(GGUF_START_BYTES)
    except OSError:
        return False
    return start.startswith(header.MAGIC) and not GGUF_ADAPTER.search(start)


def _is_whole(snapshot: Path, sizes: Mapping[str, int]) -> bool:
    config = next((name for name in hub.CONFIG_FILES if name in sizes), None)
    if not config or not _has_vocabulary(sizes):
        return False
    try:
        documents.read_object(Folder(snapshot), config)
        return has_all_weights(snapshot, sizes) and _has_modules(snapshot, sizes)
    except (AnycardError, OSError):
        return False


def _has_vocabulary(sizes: Mapping[str, int]) -> bool:
    is_usual = any(all(name in sizes for name in files) for files in side_files.VOCABULARIES)
    return is_usual or any(map(OTHER_VOCABULARY.fullmatch, sizes))


def has_all_weights(snapshot: Path, sizes: Mapping[str, int]) -> bool:
    if "params.json" in sizes:
        mistral = [n for n in shards.candidates(sizes) if n.startswith(shards.MISTRAL_PREFIX)]
        if mistral and sizes.keys() >= set(shards.rest_of_set(mistral)):
            return True
    if INDEX_FILE in sizes:
        return sizes.keys() >= _indexed(snapshot, hub_cache.modified(snapshot / INDEX_FILE))
    if names := [name for name in shards.by_name(sizes, ()) if not name.startswith("adapter_")]:
        return sizes.keys() >= set(shards.rest_of_set(names))
    pickled = [found for found in map(PICKLED.fullmatch, sizes) if found]
    return bool(pickled) and len(pickled) >= int(pickled[0]["count"] or 1)


@functools.lru_cache(maxsize=1024)
def _indexed(snapshot: Path, _modified: float) -> frozenset[str]:
    """The index of a large model takes tens of milliseconds to parse, and a router asks often."""
    return frozenset(shards.indexed_files(Folder(snapshot)))


def _has_modules(snapshot: Path, sizes: Mapping[str, int]) -> bool:
    """vLLM silently skips an embedder's projection if its weights are missing."""
    if "modules.json" not in sizes:
        return True
    listed = documents.read(Folder(snapshot), "modules.json").decode(errors="replace")
    return all(
        f"{folder}/model.safetensors" in sizes or f"{folder}/pytorch_model.bin" in sizes
        for folder in re.findall(r'"(\d+_Dense)"', listed)
    )
