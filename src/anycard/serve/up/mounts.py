"""Finds the host's files that a profile names, so that a container sees them at the same paths."""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from anycard.checkpoint.gguf import header
from anycard.profile import options
from anycard.profile.profiles import Profile

FILES = (
    "chat-template",
    "generation-config",
    "allowed-local-media-path",
    "tool-parser-plugin",
    "reasoning-parser-plugin",
    "mm-encoder-fp8-scale-path",
)
# The options whose value is a folder or a hub name.
MODELS = (
    "tokenizer",
    "hf-config-path",
    "spec-model",
    "speculative-config",
    "speculative-config.model",
    "lora-modules",
    "default-mm-loras",
)
JSON_KEYS = ("model", "path", "image", "audio", "video")  # These hold one in a JSON value.


def absolute(profile: Profile) -> Profile:
    """The profile with absolute paths, since the server runs in another working folder."""
    return _each(profile, lambda _, text: os.path.abspath(text) if _exists(text) else text)  # noqa: PTH100


def needs_hub(profile: Profile) -> bool:
    """Whether vLLM has more to fetch than the model: a drafter, an adapter, remote code."""
    return bool(on_hub(profile)) or profile.args.get("trust-remote-code") is True


def on_hub(profile: Profile) -> list[tuple[str, str]]:
    """The repositories that options name, each after its option."""
    named = ((option, text) for option, text in _named(profile) if option in MODELS)
    return [(option, text) for option, text in named if "/" in text and not _exists(text)]


def needed(profile: Profile) -> dict[Path, Path]:
    """Each path in the container, with the host's real path for it."""
    found = {}
    for path in (Path(text) for _, text in _named(profile) if _exists(text)):
        found[path] = path.resolve()
        found |= dict(_links_out_of(path))
        if path.is_file():  # It may be the first part of a split GGUF model.
            parts = map(path.with_name, header.part_names(path.name))
            found |= {part: part.resolve() for part in parts if part.exists()}
    return found


def _links_out_of(folder: Path) -> Iterator[tuple[Path, Path]]:
    """A snapshot in a hub cache is all links to blobs that lie beside it."""
    for link in (*folder.glob("*"), *folder.glob("*/*")):
        if link.is_symlink() and link.exists():
            target = Path(os.path.normpath(link.parent / link.readlink()))
            if not target.is_relative_to(folder):
                yield target, link.resolve()


def _exists(text: str) -> bool:
    return os.path.exists(text)  # noqa: PTH110 (Path raises on an inline template's length)


def _named(profile: Profile) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []

    def note(option: str, text: str) -> str:
        found.append((option, text))
        return text

    _each(profile, note)
    return found


def _each(profile: Profile, change: Callable[[str, str], str]) -> Profile:
    """The profile with `change(option, text)` applied to every text that may be a path."""

    def one(option: str, text: str) -> str:
        if isinstance(data := options.from_json(text), dict):
            keys = [key for key in JSON_KEYS if isinstance(data.get(key), str)]
            changed = data | {key: change(option, data[key]) for key in keys}
            return text if changed == data else json.dumps(changed)
        if option == "lora-modules":
            name, equals, path = text.partition("=")
            return name + equals + change(option, path)
        return change(option, text)

    args = dict(profile.args)
    for option in (*FILES, *MODELS):
        if isinstance(value := args.get(option), tuple):
            args[option] = tuple(one(option, item) for item in value)
        elif isinstance(value, str) and (option, value) != ("generation-config", "vllm"):
            args[option] = one(option, value)
    return replace(profile, model=change("model", profile.model), args=args)
