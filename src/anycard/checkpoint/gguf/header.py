"""Reads the metadata and the list of tensors at the start of a GGUF file.

The `gguf` package maps a whole local file and trusts its counts. We must read from the hub in
ranges, without numpy, and refuse a damaged header quickly.
"""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import types
from anycard.checkpoint.gguf.types import GgmlType
from anycard.checkpoint.headers import DOWNLOAD_AGAIN, LFS_POINTER
from anycard.checkpoint.storage import Storage

MAGIC = b"GGUF"
VERSIONS = (2, 3)
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# Gemma's header is among the largest: 16 MB, with 262,144 tokens and 514,906 merges.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_ITEMS = 1 << 22  # In all of a file's arrays together.
MAX_PARTS = 1024
MAX_DIMENSIONS = 4
SMALLEST_READ = 1 << 16
USUAL_ALIGNMENT = 32

STRING, ARRAY = 8, 9
# The other types of value, as `struct` writes them.
SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
SCALARS |= {10: "Q", 11: "q", 12: "d"}
LENGTH = struct.Struct("<Q")


class TensorInfo(NamedTuple):
    name: str
    type: GgmlType
    shape: tuple[int, ...]  # In torch's order, with the columns last. The file has the reverse.
    file: str
    offset: int  # From the start of that file.

    @property
    def bytes(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    """Of one model, which may be split over several files. Arrays in `metadata` are lists."""

    metadata: Mapping[str, Any]
    tensors: Mapping[str, TensorInfo]
    files: tuple[str, ...]


def part_names(name: str) -> list[str]:
    """Every file of the split set that `name` belongs to, or else `name` alone."""
    if not (found := PART.fullmatch(name)) or not 0 < int(found[3]) <= MAX_PARTS:
        return [name]
    stem, _, count, suffix = found.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read(storage: Storage, name: str) -> Header:
    """The header of the file `name`, joined with those of the other parts if it is split."""
    names = part_names(name)
    for part in names:
        if not storage.has(part):
            which = f", one of the model's {len(names)} parts," if len(names) > 1 else ""
            fix = "Download every part into the same folder." if which else DOWNLOAD_AGAIN
            raise Unreadable("bad-shard", f"{storage.path(part)}{which} is missing", fix)
    with ThreadPool(min(storage.at_once, len(names))) as pool:
        parts = pool.map(lambda part: _Parser(storage, part).header(), names)
    first = parts[0].metadata
    if (count := first.get("split.count") or 1) != len(names):
        raise Unreadable(
            "bad-shard",
            f"{storage.path(names[0])} says that the model has {count!r:.20} parts, and its name "
            f"says {len(names)}",
            "Give the parts their own names again, which end as in -00001-of-00003.gguf.",
        )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    counts = {sum(len(part.tensors) for part in parts), len(tensors)}
    is_in_order = all(part.metadata.get("split.no", 0) == at for at, part in enumerate(parts))
    if len(parts) > 1 and not (is_in_order and [*counts] == [first.get("split.tensors.count")]):
        cause = f"the parts of {storage.path(names[0])} do not belong together"
        raise Unreadable("bad-shard", cause, "Download every part again.")
    return Header(first, tensors, tuple(names))


class _Parser:
    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._path = storage.path(name)
        self._data, self._size = storage.read(name, 0, SMALLEST_READ)
        self._at = 0
        self._items = 0

    def header(self) -> Header:
        self._check_start()
        tensor_count = self._count("tensors", MAX_TENSORS)
        metadata = {}
        for _ in range(self._count("metadata keys", MAX_KEYS)):
            key = self._string()
            metadata[key] = self._value(self._scalar("I"))
        listed = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", USUAL_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._damaged(f"its alignment is {alignment!r:.40}")
        start = self._at + -self._at % alignment
        tensors = {one.name: one._replace(offset=start + one.offset) for one in listed}
        if len(tensors) != len(listed):
            raise self._damaged("two tensors have the same name")
        self._check_places(sorted(tensors.values(), key=lambda one: one.offset), alignment)
        return Header(metadata, tensors, (self._name,))

    def _check_start(self) -> None:
        if self._data.startswith(LFS_POINTER):
            cause = f"{self._path} is a Git LFS pointer, not weights"
            raise Unreadable("bad-shard", cause, "Run `git lfs pull`.")
        if not MAGIC.startswith(self._data[:4]):
            raise Unreadable("bad-shard", f"{self._path} is not a GGUF file", DOWNLOAD_AGAIN)
        self._take(len(MAGIC))
        if (version := self._scalar("I")) not in VERSIONS:
            kind = "big-endian GGUF" if version >> 24 in VERSIONS else f"GGUF version {version}"
            cause = f"{self._path} is {kind}, and we read little-endian versions 2 and 3"
            raise Unreadable("bad-shard", cause, "Download a current conversion of the model.")

    def _check_places(self, in_order: list[TensorInfo], alignment: int) -> None:
        for before, after in pairwise(in_order):
            if before.offset + before.bytes > after.offset:
                raise self._damaged(
                    f"the tensors {before.name!r:.80} and {after.name!r:.80} overlap"
                )
        for one in in_order:
            if one.offset % alignment:
                raise self._damaged(f"the tensor {one.name!r:.80} is not aligned")
        if in_order and self._size < (end := in_order[-1].offset + in_order[-1].bytes):
            cause = f"{self._path} is cut short: {self._size:,} bytes, not {end:,}"
            raise Unreadable("bad-shard", cause, DOWNLOAD_AGAIN)

    def _tensor(self) -> TensorInfo:
        name = self._string()
        if not 0 < (dimensions := self._scalar("I")) <= MAX_DIMENSIONS:
            raise self._damaged(f"the tensor {name!r:.80} has {dimensions:,} dimensions")
        shape = struct.unpack(f"<{dimensions}Q", self._take(8 * dimensions))[::-1]
        if not all(0 < size < 1 << 31 for size in shape):
            raise self._damaged(f"the tensor {name!r:.80} has the shape {list(shape)}")
        number, offset = self._scalar("I"), self._scalar("Q")
        if (kind := types.BY_NUMBER.get(number)) is None:
            called = types.UNSUPPORTED.get(number, f"number {number}")
            raise Unreadable(
                "unknown-quantization",
                f"{self._path} stores {name!r:.80} in the type {called}, which this engine does "
                "not load",
                "Use another quant of the model, such as Q4_K_M or Q8_0.",
            )
        if shape[-1] % kind.block:
            raise self._damaged(f"the rows of {name!r:.80} are not whole blocks of {kind.name}")
        return TensorInfo(name, kind, shape, self._name, offset)

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind in SCALARS:
            return self._scalar(SCALARS[kind])
        if kind != ARRAY:
            raise self._damaged(f"a metadata value has the type {kind:,}")
        kind, count = self._scalar("I"), self._count("items in an array", MAX_ITEMS)
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"its arrays hold more than the limit of {MAX_ITEMS:,} items")
        if kind == STRING:
            return self._strings(count)
        if kind not in SCALARS:  # llama.cpp does not read nested arrays either.
            raise self._damaged(f"an array holds values of the type {kind:,}")
        layout = f"<{count}{SCALARS[kind]}"
        return list(struct.unpack(layout, self._take(struct.calcsize(layout))))

    def _strings(self, count: int) -> list[str]:
        self._fetch(count * LENGTH.size)
        return [self._string() for _ in range(count)]

    def _string(self) -> str:
        return self._take(LENGTH.unpack(self._take(LENGTH.size))[0]).decode(errors="replace")

    def _scalar(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _count(self, what: str, limit: int) -> int:
        count: int = self._scalar("Q")
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, where the limit is {limit:,}")
        return count

    def _take(self, length: int) -> bytes:
        start, end = self._at, self._at + length
        if end > len(self._data):
            self._fetch(length)
        self._at = end
        return self._data[start:end]

    def _fetch(self, length: int) -> None:
        """Has the next `length` bytes at hand. The header's length is not known until its end, so
        each read takes half as much again, which keeps the requests few."""
        end, have = self._at + length, len(self._data)
        if end > MAX_HEADER_BYTES:
            raise self._damaged(f"it claims {end:,} bytes, where the limit is {MAX_HEADER_BYTES:,}")
        if have < end <= self._size:
            wanted = min(end + max(SMALLEST_READ, end // 2), self._size)
            self._data += self._storage.read(self._name, have, wanted - have)[0]
        if end > len(self._data):
            cause = f"{self._path} is cut short or damaged in its header"
            raise Unreadable("bad-shard", cause, DOWNLOAD_AGAIN)

    def _damaged(self, how: str) -> Unreadable:
        return Unreadable(
            "bad-shard", f"the header of {self._path} is damaged: {how}", DOWNLOAD_AGAIN
        )
