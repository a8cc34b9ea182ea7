"""YAML as nodes, which keep their line numbers and each value's spelling."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import yaml

from anycard.errors import AnycardError

MAX_BYTES = 256 << 10
MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 2 * MAX_BYTES
CHECK_SYNTAX = "Check that line and the one above: indent with spaces, and start a title with #."
# Hard-to-see text that comes along when a profile is pasted from a web page, and the fix for it.
PASTED = {
    b"```": "Remove the Markdown fence lines.",
    "\N{NO-BREAK SPACE}".encode(): "Replace the no-break space on or above that line with a space.",
    b"\t": "Replace the tab with spaces.",
}
_TAG = "tag:yaml.org,2002:"


class Loader(yaml.SafeLoader):
    """Also takes `1e-5` for a number, as JSON does."""


Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d+$"), list("-0123456789")
)


def error_at(node: yaml.Node, cause: str, fix: str) -> AnycardError:
    return AnycardError(f"{node.start_mark.name}:{node.start_mark.line + 1}: {cause}", fix)


def read(path: Path) -> yaml.Node:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if data.startswith(b"GGUF") and b"\0" in data[:8]:
        cause = f"{path} is a GGUF model, not a profile"
        raise AnycardError(cause, "Name it after `model:` in a profile.")
    if len(data) > MAX_BYTES:
        raise AnycardError(f"{path} is over {MAX_BYTES >> 10} KiB", "Name a profile instead.")
    return compose(str(path), data)


def compose(path: str, source: bytes | str) -> yaml.Node:
    data = source.encode(errors="replace") if isinstance(source, str) else source
    try:
        _check_size(path, data)
        loader = Loader(data)
        loader.name = path
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        near = b"\n".join(data.splitlines()[max(0, line - 2) : line])
        fix = next((fix for mark, fix in PASTED.items() if mark in near), CHECK_SYNTAX)
        raise AnycardError(f"{path}:{line}: this is not YAML: {error.problem}", fix) from None
    except yaml.YAMLError:
        raise AnycardError(f"{path} is not UTF-8 text", "Save it as UTF-8.") from None
    if root is None:
        raise AnycardError(f"{path} is empty", "Give it at least a `model:` line.")
    return root


def _check_size(path: str, data: bytes) -> None:
    """Measures the document with its aliases expanded, since a few can expand to billions."""
    anchors: dict[str | None, tuple[int, int, int]] = {}  # Each one's values, characters and depth.
    stack: list[tuple[str | None, int, int]] = []
    heights = [0]
    count = characters = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event.anchor, count, characters))
            heights.append(0)
            anchors[event.anchor] = (MAX_VALUES + 1, 0, 0)  # Refuses a recursive alias.
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, count_before, characters_before = stack.pop()
            height = heights.pop() + 1
            anchors[anchor] = (count - count_before, characters - characters_before, height)
        elif isinstance(event, yaml.AliasEvent):
            size, length, height = anchors.get(event.anchor, (1, 0, 0))
            count += size
            characters += length
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = (1, len(event.value), 0)
            count += 1
            characters += len(event.value)
        if characters > MAX_CHARACTERS:
            raise AnycardError(
                f"{path} holds over {MAX_CHARACTERS >> 10} KiB of text once its aliases are expanded",
                "Use fewer aliases.",
            )
        heights[-1] = max(heights[-1], height)
        if len(stack) + height > MAX_DEPTH or count > MAX_VALUES:
            raise AnycardError(
                f"{path} nests deeper than {MAX_DEPTH} or holds over {MAX_VALUES} values",
                "Flatten it, or use fewer aliases.",
            )


def is_null(node: yaml.Node) -> bool:
    return bool(node.tag == f"{_TAG}null")


def boolean(node: yaml.Node) -> bool | None:
    word = node.value.lower() if isinstance(node, yaml.ScalarNode) else ""
    return yaml.SafeLoader.bool_values.get(word)


def text(node: yaml.Node, what: str) -> str:
    """A single value as it was typed: `0123` and `1e5` stay what they are."""
    if not isinstance(node, yaml.ScalarNode) or "\0" in node.value:
        raise error_at(node, f"{what} takes one value", "Write it as plain text.")
    return str(node.value)


def as_json(node: yaml.Node) -> str:
    try:
        return json.dumps(yaml.SafeLoader("").construct_document(node), default=str)
    except (yaml.YAMLError, TypeError, ValueError):
        raise error_at(node, "this value has no JSON form", "Use no tags or dates.") from None


def entries(
    node: yaml.Node, what: str, normalize: Callable[[str], str]
) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """A mapping's key and value nodes by normalized name, with `<<` merges applied."""
    if is_null(node):
        return {}
    if not isinstance(node, yaml.MappingNode):
        raise error_at(node, f"{what} is not a mapping", "Write `name: value` lines.")
    merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for key, value in node.value:
        if key.tag == f"{_TAG}merge":
            for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                merged = entries(base, what, normalize) | merged
            continue
        name = normalize(text(key, "a name").strip())
        if name in own:
            first = own[name][0].start_mark.line + 1
            raise error_at(key, f"'{name}' is already set on line {first}", "Keep one of them.")
        own[name] = key, value
    return merged | own
