"""Checks a profile's `args` against the pinned vLLM's parser, as the schema records it."""

import json
import re
from functools import cache
from typing import Any

import yaml

from anycard.errors import AnycardError, suggest
from anycard.profile import yaml_nodes
from anycard.profile.yaml_nodes import error_at
from anycard.resources import CONFIGS

SCHEMA_FILE = CONFIGS / "profile.schema.json"
REMOVED_FILE = CONFIGS / "removed.yaml"
Value = bool | str | tuple[str, ...]

# Options that vLLM has and a profile may not set, with what to do instead.
SET_ELSEWHERE = {
    "model": "Set `model` at the top of the profile.",
    "revision": "Set `revision` at the top of the profile.",
    "api-key": "Set VLLM_API_KEY in the environment: a command line is no place for a secret.",
    "hf-token": "Set HF_TOKEN in the environment: a command line is no place for a secret.",
    "config": "Put that file's options in `args`, where they are checked.",
    "help": "Run `anycard vllm serve --help`.",
}


@cache
def known() -> dict[str, dict[str, Any]]:
    """The schema of each option of `vllm serve`, by its long name."""
    return dict(_definitions()["args"]["properties"])


@cache
def variables() -> tuple[str, ...]:
    """The environment variables that vLLM itself reads."""
    return tuple(_definitions()["env"]["x-known"])


def _definitions() -> Any:
    return json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))["$defs"]


@cache
def removed(kind: str = "options") -> dict[str, dict[str, Any]]:
    """The options, or the variables, that older versions and forks of vLLM had."""
    rows = yaml.safe_load(REMOVED_FILE.read_bytes())[kind]
    return {name: row for row in rows for name in row["names"]}


def own_name(name: str) -> tuple[str, bool]:
    """The canonical name of an option, and whether `name` negates it, as `no-…` does."""
    spec = known().get(name, {})
    return spec.get("x-negates", spec.get("x-same-as", name)), "x-negates" in spec


def unknown(option: str) -> AnycardError:
    cause = f"vLLM has no option '{option}'"
    if gone := removed().get(option):
        fix = f"Did you mean '{gone['becomes']}'?" if "becomes" in gone else "Remove it."
        return AnycardError(f"{cause}: {gone['why']}", gone.get("fix", fix))
    shorts = {short: own_name(long)[0] for long in known() for short in known()[long]["x-aliases"]}
    fix = suggest(shorts.get(option, option), known(), "See `anycard vllm serve --help=all`.")
    return AnycardError(cause, fix)


def normalize(name: str) -> str:
    """In lower case and with dashes. What follows a dot is a JSON key, and keeps its spelling."""
    option, dot, json_path = name.lstrip("-").partition(".")
    return option.lower().replace("_", "-") + dot + json_path


def read(key: yaml.Node, node: yaml.Node) -> tuple[str, Value | None]:
    """An option's canonical name and its value. None means vLLM's default."""
    option, dot, json_path = normalize(key.value.strip()).partition(".")
    if option in SET_ELSEWHERE:
        raise error_at(key, f"'{option}' does not belong in `args`", SET_ELSEWHERE[option])
    if option not in known():
        error = unknown(option)
        raise error_at(key, error.cause, error.fix)
    takes = "value" if dot else known()[option]["x-takes"]
    own, negated = own_name(option)
    name = own + dot + json_path
    if yaml_nodes.is_null(node):
        return name, None
    if takes in ("switch", "toggle"):
        state = {"1": True, "0": False}.get(str(node.value), yaml_nodes.boolean(node))
        if state is None:
            raise error_at(node, f"'{option}' is a switch", "Set it to true or false.")
        return name, state != negated
    if takes in ("list", "repeated"):
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        values = tuple(_one_value(name, item) for item in items)
        if any(re.match(r"-\D", value) for value in values):
            raise error_at(node, f"a value of '{option}' starts with a dash", "Remove the dash.")
        return name, values or None
    return name, _one_value(name, node)


def _one_value(name: str, node: yaml.Node) -> str:
    spec = known().get(name, {})
    is_plain = isinstance(node, yaml.ScalarNode) and (spec or not node.tag.endswith(":bool"))
    if is_plain or "x-choices" in spec or "x-number" in spec:
        value = yaml_nodes.text(node, f"'{name}'")
    else:
        value = yaml_nodes.as_json(node)
    try:
        return checked(name, value)
    except AnycardError as error:
        raise error_at(node, error.cause, error.fix) from None


def checked(option: str, value: str) -> str:
    """One value of an option, in the spelling that vLLM's parser takes."""
    spec = known().get(option, {})
    choices, number = spec.get("x-choices"), spec.get("x-number")
    if choices and value not in choices:
        alike = [choice for choice in choices if normalize(choice) == normalize(value)]
        if len(alike) != 1:
            if all(choice.isdecimal() for choice in choices):  # Alike in spelling is not close.
                fix = f"Use one of: {', '.join(sorted(choices, key=int))}."
            else:
                fix = suggest(value, choices, f"Use one of: {', '.join(choices)}.")
            raise AnycardError(f"'{option}' cannot be '{value}'", fix)
        return str(alike[0])
    if number and not re.fullmatch(number, value):
        raise AnycardError(f"'{option}' cannot be '{value}'", "Give it a plain number.")
    if spec.get("x-json") == "only" and value != "None" and from_json(value) is None:
        raise AnycardError(f"'{option}' takes JSON", "Check its quotes, commas and braces.")
    if "x-keys" in spec and (strays := stray_keys(spec["x-keys"], from_json(value))):
        *_, (path, siblings) = strays
        fix = suggest(path[-1], siblings, "Remove it.")
        raise AnycardError(f"'{option}' has no key '{'.'.join(path)}'", fix)
    return value


def from_json(text: str, otherwise: Any = None) -> Any:
    """JSON as vLLM reads it, where a bare 2k is 2000 and 2K is 2048."""

    def expand(match: re.Match[str]) -> str:
        if not (unit := match["unit"]):
            return match[0]
        base = 1024 if unit.isupper() else 1000
        return str(int(float(match["size"]) * base ** ("kmgt".index(unit.lower()) + 1)))

    pattern = r'"(?:[^"\\]|\\.)*+"?|\b(?P<size>\d{1,18}(?:\.\d{1,18})?)(?P<unit>[kmgtKMGT])\b'
    try:
        value = json.loads(re.sub(pattern, expand, text))
        return value if _is_shallow(value, yaml_nodes.MAX_DEPTH // 2) else otherwise
    except (ValueError, RecursionError):
        return otherwise


def _is_shallow(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


def stray_keys(keys: dict[str, Any], value: Any) -> list[tuple[list[str], list[str]]]:
    """The path of each key that a JSON option lacks, with the keys that it has there."""
    strays: list[tuple[list[str], list[str]]] = []
    for key, inner in value.items() if keys and isinstance(value, dict) else ():
        if key in keys:
            strays += [([key, *path], others) for path, others in stray_keys(keys[key], inner)]
        else:
            strays.append(([key], list(keys)))
    return strays


def command_line(name: str, value: Value) -> list[str]:
    if isinstance(value, tuple) and known()[name]["x-takes"] == "repeated":
        return [f"--{name}={item}" for item in value]
    if isinstance(value, tuple):
        return [f"--{name}", *value]
    if isinstance(value, str):
        return [f"--{name}={value}"]  # Joined, so that no value is taken for an option.
    if value:
        return [f"--{name}"]
    return [f"--no-{name}"] if known()[name]["x-takes"] == "toggle" else []
