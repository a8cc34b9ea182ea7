"""The models that a router's clients may ask for.

A request's `model` is only ever compared with these names. It is never opened as a path or sent to
the hub, which is why a request cannot make the router read or download anything else.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from anycard.checkpoint import library
from anycard.checkpoint.gguf import ollama
from anycard.errors import AnycardError, suggest
from anycard.profile.profiles import Profile

NOT_FOUND, AMBIGUOUS = "model-not-found", "bad-input"
LONGEST_NAME = 1024
MOST_LISTED = 8


@dataclass(frozen=True)
class Model:
    name: str
    profile: Profile  # Its model is a path on this machine.
    size_bytes: int
    modified: float
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # The names of its LoRA adapters, which the engine tells apart.

    @property
    def names(self) -> list["_Name"]:
        return [_Name(name, self) for name in (self.name, *self.aliases, *self.adapters)]

    def served_as(self, asked: str | None) -> str:
        """The engine's name for what `asked` means: one of the adapters, or else the model."""
        meant = [one.name for one in library.matching(asked or "", self.names)]
        if not set(meant) & set(self.adapters):
            return self.name
        if len(set(meant)) > 1:
            raise _ambiguous(asked, meant)
        return meant[0]


class _Name(NamedTuple):
    name: str
    model: Model


class Offer:
    """The models named, or with none, whatever the user has at the moment."""

    def __init__(self, named: Sequence[Model] = ()) -> None:
        self.is_fixed = bool(named)
        self.models = list(named)

    def refresh(self) -> None:
        if not self.is_fixed:
            self.models = [of_entry(entry) for entry in library.entries()]

    def find(self, asked: str | None) -> Model:
        if not asked and len(self.models) == 1:
            return self.models[0]
        if not asked:
            raise AnycardError("the request names no model", self._choices(), AMBIGUOUS)
        asked = asked[:LONGEST_NAME]
        found = self._matching(asked)
        if len(found) > 1:
            raise _ambiguous(asked, [model.name for model in found])
        if not found:
            fix = suggest(asked, [model.name for model in self.models], self._choices())
            raise AnycardError(f"model '{asked}' not found", fix, NOT_FOUND)
        found[0].served_as(asked)  # It may still mean several of that model's adapters.
        return found[0]

    def _matching(self, asked: str) -> list[Model]:
        # Two profiles of one checkpoint share an alias, so a model's own name comes first.
        if exact := [model for model in self.models if model.name == asked]:
            return exact
        names = [name for model in self.models for name in model.names]
        return list({one.model.name: one.model for one in library.matching(asked, names)}.values())

    def _choices(self) -> str:
        more = "" if self.is_fixed else " To add one, run `anycard pull MODEL` on its machine."
        if not self.models:
            return f"This router has no models yet.{more}"
        return f"This router has {_listed([model.name for model in self.models])}.{more}"


def of_entry(entry: library.Entry) -> Model:
    return Model(
        name=entry.name.removeprefix(ollama.SCHEME),
        profile=Profile(str(entry.path), None, {}, {}),
        size_bytes=entry.size_bytes,
        modified=entry.modified,
        aliases=(entry.name,),
    )


def _ambiguous(asked: str | None, names: Sequence[str]) -> AnycardError:
    fix = f"Name one of: {_listed(names)}."
    return AnycardError(f"'{asked}' could mean several models", fix, AMBIGUOUS)


def _listed(names: Sequence[str]) -> str:
    first = ", ".join(names[:MOST_LISTED])
    return first if len(names) <= MOST_LISTED else f"{first} and {len(names) - MOST_LISTED} more"
