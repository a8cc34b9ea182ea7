"""Which of a checkpoint's files hold its weights. `check`, `up` and the engine all ask here."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anycard.checkpoint import documents, headers
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.headers import DOWNLOAD_AGAIN, INDEX_FILE, Headers
from anycard.checkpoint.storage import Folder, Storage
from anycard.errors import AnycardError
from anycard.findings import Finding

MAX_INDEX_BYTES = 128 << 20
MAX_TENSORS = 2_000_000
MAX_SHARDS = 5_000
SINGLE_FILE = "model.safetensors"
SHARD_OF = re.compile(r"(.*-)(\d+)(-of-)(\d{1,9})(\.safetensors)")
# Mistral's repositories hold the same weights a second time, under its own names.
MISTRAL_PREFIX = "consolidated"
# What training leaves beside a model, and transformers' variants in another precision.
LEFTOVER = re.compile(r"(adapter_model|optimizer|scheduler)\b|\w+\.(fp32|fp16|bf16)\b")
FINISH = "Finish the download, or use another upload."
SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class Shards:
    files: tuple[str, ...]
    headers: Headers
    stale: tuple[str, ...]  # Other copies of the weights, and leftovers. None may be loaded.

    def warnings(self) -> tuple[Finding, ...]:
        if not self.stale:
            return ()
        more = f" and {len(self.stale) - 3} more" if len(self.stale) > 3 else ""
        message = f"not loaded, as stale or duplicate: {', '.join(self.stale[:3])}{more}"
        fix = f"If those are the weights that you want, remove {self.files[0]} and its like."
        return (Finding("stale-file", message, fix, "warning"),)


def candidates(names: Iterable[str]) -> list[str]:
    """The top folder's safetensors files. Hidden files, such as macOS's `._*`, are left out."""
    return sorted(
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(".")
    )


def by_name(names: Iterable[str], indexed: Collection[str]) -> list[str]:
    """The shards, judged by name alone: those in the index, or else all but LEFTOVER files."""
    if indexed:
        return sorted(indexed)
    present = [name for name in candidates(names) if not name.startswith(MISTRAL_PREFIX)]
    return [name for name in present if not LEFTOVER.match(name)] or present


def indexed_files(storage: Storage) -> set[str]:
    if INDEX_FILE not in storage.files:
        return set()
    index = documents.read_object(storage, INDEX_FILE, MAX_INDEX_BYTES, "bad-shard")
    file_of = index.get("weight_map")
    if not file_of or not isinstance(file_of, dict):
        raise Unreadable("bad-shard", f"{storage.path(INDEX_FILE)} is damaged", DOWNLOAD_AGAIN)
    return set(map(str, file_of.values()))


def find(storage: Storage) -> Shards:
    """Refuses a checkpoint that lacks a shard, or that has two versions of a tensor."""
    indexed = indexed_files(storage)
    names = by_name(storage.files, indexed)
    unlisted = [name for name in candidates(storage.files) if name not in names]
    if indexed and SINGLE_FILE in unlisted:
        # Transformers would load this file, and vLLM those in the index. Either may be the newer.
        names.append(SINGLE_FILE)
    elif not indexed:
        # Of two copies that are the same, the one with the usual name is kept.
        names.sort(key=lambda name: name != SINGLE_FILE and not SHARD_OF.fullmatch(name))
    _require_present(storage, names if indexed else [*names, *rest_of_set(names)])
    by_file = _read_headers(storage, names)
    copies = _copies(storage, by_file)
    if SINGLE_FILE in unlisted:
        copies.add(SINGLE_FILE)
    kept = tuple(name for name in names if name not in copies)
    tensors = {name: tensor for file in kept for name, tensor in by_file[file].items()}
    if kept and not tensors:
        raise Unreadable("bad-shard", f"{storage.path(kept[0])} holds no tensors", DOWNLOAD_AGAIN)
    # Any other file outside the index may be a draft model or a projector, which vLLM finds by name.
    stale = {name for name in unlisted if LEFTOVER.match(name) or SHARD_OF.fullmatch(name)}
    stale = {name for name in stale if not name.startswith(MISTRAL_PREFIX)}
    return Shards(kept, tensors, tuple(sorted(stale | copies)))


def read_folder(folder: Path) -> Headers:
    """The tensors of the shards that the engine would load."""
    return find(Folder(folder)).headers


def rest_of_set(names: Sequence[str]) -> list[str]:
    """Given model-00002-of-00003.safetensors, the names of all three shards."""
    found = next(filter(None, map(SHARD_OF.fullmatch, names)), None)
    if found is None:
        return []
    first, count = min(int(found[2]), 1), min(int(found[4]), MAX_SHARDS + 1)
    tail = "".join(found.groups()[2:])
    return [f"{found[1]}{n:0{len(found[2])}}{tail}" for n in range(first, first + count)]


def _require_present(storage: Storage, names: Iterable[str]) -> None:
    names = sorted(set(names))
    if len(names) > MAX_SHARDS:
        raise Unreadable("bad-shard", f"the model has over {MAX_SHARDS:,} shards", "Merge them.")
    if missing := [name for name in names if not storage.has(name)]:
        more = f", and {len(missing) - 1} more" if len(missing) > 1 else ""
        fix = FINISH
        if SINGLE_FILE in storage.files:
            fix += f" If {SINGLE_FILE} is the whole model, remove any old shards and {INDEX_FILE}."
        raise Unreadable("bad-shard", f"the shard {storage.path(missing[0])} is missing{more}", fix)


def _read_headers(storage: Storage, names: Sequence[str]) -> dict[str, Headers]:
    def read(name: str) -> Headers:
        return headers.parse_shard(storage.path(name), partial(storage.read, name))

    found, count = {}, 0
    pool = ThreadPoolExecutor(storage.at_once)
    try:
        each = pool.map(read, names) if storage.at_once > 1 else map(read, names)
        for name, tensors in zip(names, each, strict=True):
            found[name] = tensors
            count += len(tensors)
            if count > MAX_TENSORS:
                raise AnycardError(
                    f"the checkpoint has over {MAX_TENSORS:,} tensors", "That is past our limit."
                )
    except AnycardError as error:
        raise Unreadable.wrapping(error) from None
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return found


def _copies(storage: Storage, by_file: Mapping[str, Headers]) -> set[str]:
    """The files that only repeat earlier ones. Two versions of one tensor are an error."""
    file_of: dict[str, str] = {}
    copies = set()
    for file, tensors in by_file.items():
        repeated: dict[str, list[str]] = defaultdict(list)
        for name in sorted(tensors.keys() & file_of.keys()):
            repeated[file_of[name]].append(name)
        for earlier, names in repeated.items():
            different = next((n for n in names if tensors[n] != by_file[earlier][n]), None)
            if different := different or _first_difference(storage, earlier, file, names):
                raise _two_versions(storage, earlier, file, different)
        if tensors and sum(map(len, repeated.values())) == len(tensors):
            copies.add(file)
        file_of.update(dict.fromkeys(tensors.keys() - file_of.keys(), file))
    return copies


def _first_difference(storage: Storage, one: str, other: str, names: Sequence[str]) -> str | None:
    """Compares the start and the end of each tensor, or of a few if reads are slow."""
    spans = {file: headers.spans(partial(storage.read, file)) for file in (one, other)}

    def sample(file: str, name: str) -> list[bytes]:
        start, end = spans[file][name]
        length = min(end - start, SAMPLE_BYTES)
        return [storage.read(file, at, length)[0] for at in (start, end - length) if length]

    if storage.is_remote:
        names = sorted(names, key=lambda name: spans[one][name][0] - spans[one][name][1])[:3]
    return next((name for name in names if sample(one, name) != sample(other, name)), None)


def _two_versions(storage: Storage, one: str, other: str, tensor: str) -> Unreadable:
    listed = ""
    fix = "Move the stale file out of the folder."
    if INDEX_FILE in storage.files and other == SINGLE_FILE:
        listed = f", which {INDEX_FILE} names,"
        fix = f"Remove either {SINGLE_FILE}, or the index and its shards: whichever is stale."
    if storage.is_remote:
        fix = f"Download the model to a folder, and serve that. {fix}"
    cause = f"{storage.path(one)}{listed} and {other} hold different versions of {tensor}"
    return Unreadable("bad-shard", cause, fix)
