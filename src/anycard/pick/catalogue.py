"""The releases in `configs/catalogue.json`, each of which can be judged with no network."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal

from anycard.checkpoint import storage
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.headers import Headers, Tensor
from anycard.checkpoint.reader import Checkpoint
from anycard.findings import Finding
from anycard.plan import names
from anycard.resources import CONFIGS

FILE = CONFIGS / "catalogue.json"
USES = ("chat", "coding", "vision")
RANGES = re.compile(r"\{([\d,-]+)\}")  # As in layers.{0-2,4}.mlp
LISTED_MODULES = "modules_to_not_convert"  # A config's long list, which is stored as patterns too.
WEIGHTS_FILE = "model.safetensors"
SHAPES_NOTES = {
    "read": "read from the release when anycard was made",
    "reconstructed": "reconstructed from its config and its format, not read from the release",
}


@dataclass(frozen=True, eq=False)
class Release:
    name: str  # On the hub.
    model: str  # What it is a release of. A model's releases differ only in their format.
    format: str
    shapes: Literal["read", "reconstructed"]
    seen_at: str  # A public page that names it.
    uses: tuple[str, ...]
    config: Mapping[str, Any] = field(repr=False)
    tensors: Mapping[str, Tensor] = field(repr=False)  # By pattern.

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes * _count(name) for name, tensor in self.tensors.items())

    @property
    def least_bytes(self) -> int:
        """The decoder and its head, which must fit in memory. It rules a release out cheaply."""
        config = Config(self.config)
        return 2 * config.vocabulary * config.hidden + sum(
            tensor.bytes * _count(name)
            for name, tensor in self.tensors.items()
            if ".layers." in name and not (names.TOWER.search(name) or names.DRAFT.search(name))
        )

    def checkpoint(self) -> Checkpoint:
        headers: Headers = {}
        for pattern, tensor in self.tensors.items():
            headers |= dict.fromkeys(unfolded(pattern), tensor)
        config = dict(self.config)
        if listed := config.get("quantization_config", {}).get(LISTED_MODULES):
            modules = [name for pattern in listed for name in unfolded(pattern)]
            config["quantization_config"] = config["quantization_config"] | {
                LISTED_MODULES: modules
            }
        message = (
            f"this is judged from the catalogue's shapes, which were {SHAPES_NOTES[self.shapes]}"
        )
        fix = "With the hub in reach, `check` and `up` read the release's own headers."
        return Checkpoint(
            name=self.name,
            config=config,
            headers=headers,
            # Every release here has a tokenizer and a chat template. Their text changes no verdict.
            files={WEIGHTS_FILE: self.bytes, "tokenizer.json": None},
            shards=(WEIGHTS_FILE,),
            chat_template="{{ messages }}",
            warnings=(Finding("catalogue-shapes", message, fix, "note"),),
        )


def unfolded(pattern: str) -> Iterator[str]:
    start, *rest = RANGES.split(pattern, maxsplit=1)
    if not rest:
        yield start
        return
    ends = list(unfolded(rest[1]))
    yield from (f"{start}{number}{end}" for number in _numbers(rest[0]) for end in ends)


def _numbers(ranges: str) -> list[int]:
    spans = (span.split("-") for span in ranges.split(","))
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def _count(pattern: str) -> int:
    return math.prod(len(_numbers(ranges)) for ranges in RANGES.findall(pattern))


@cache
def _table() -> Any:
    return json.loads(FILE.read_bytes())


@cache
def releases() -> Sequence[Release]:
    """Each model's releases are in order of preference."""
    order = _table()["order"]
    return [
        Release(
            name=name,
            model=model,
            format=own["format"],
            shapes=own["shapes"],
            seen_at=own["seen_at"],
            uses=tuple(use for use in USES if model in order[use]),
            config=shared["config"] | own["config"],
            tensors=_tensors(shared["tensors"]) | _tensors(own["tensors"]),
        )
        for model, shared in _table()["models"].items()
        for name, own in shared["releases"].items()
    ]


def _tensors(groups: Mapping[str, Mapping[str, str]]) -> dict[str, Tensor]:
    found = {}
    for start, ends in groups.items():
        for end, text in ends.items():
            dtype, *shape = text.split()
            found[start + end] = Tensor(dtype, tuple(map(int, shape)))
    return found


def ranked(use: str) -> list[Release]:
    """The releases for one use, the best model's first."""
    return [one for model in _table()["order"][use] for one in releases() if one.model == model]


def in_place_of_hub(name: str, revision: str | None, error: Unreadable) -> Release | None:
    """The release to judge when the hub gave no answer. Any answer that it gave stands."""
    if error.code != "hub-unreachable":
        return None
    place, revision = storage.locate(name, revision)
    return named(str(place)) if revision in (None, "main") else None


def named(name: str) -> Release | None:
    """The hub ignores case in names."""
    return next((one for one in releases() if one.name.lower() == name.lower()), None)
