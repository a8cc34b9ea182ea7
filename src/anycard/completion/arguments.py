"""Each command's arguments as plain data. They are cached, since a command is slow to import."""

import argparse
import importlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from anycard import cache, resources


@dataclass(frozen=True)
class Argument:
    names: Sequence[str]  # An option's spellings, or a positional argument's name.
    nargs: int | str | None = None
    help: str = ""
    metavar: str = ""
    choices: Sequence[str] = field(default_factory=list)
    subcommands: Mapping[str, Sequence["Argument"]] = field(default_factory=dict)


# A command that takes vLLM's flags finds its model among them, and does not declare it.
MODELS = Argument(["model"], nargs="*")


class _Declared(Exception):
    """The command has declared its arguments, and is about to read them."""


class _Recorder(argparse.ArgumentParser):
    def parse_known_args(self, *_: Any, **__: Any) -> NoReturn:
        raise _Declared

    # From Python 3.12 on, this no longer calls the method above.
    parse_known_intermixed_args = parse_known_args


def of(command: str) -> list[Argument]:
    file = location() / f"{command}.json"
    with suppress(OSError, ValueError, TypeError, LookupError):
        return [_from_json(one) for one in json.loads(file.read_bytes())]
    parser = _Recorder()
    with suppress(_Declared):
        importlib.import_module(f"anycard.commands.{command}").main(parser, [])
    found = list(_declared(parser))
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([asdict(one) for one in found]))
    return found


def location() -> Path:
    """An upgrade or an edit of any command gives another folder."""
    sources = sorted(resources.PACKAGE.glob("commands/*.py"))
    return cache.entry("completion", [(file, file.stat().st_mtime_ns) for file in sources])


def of_vllm(besides: Sequence[Argument]) -> Iterator[Argument]:
    from anycard.profile import flags, options

    taken = {"--help", *(name for argument in besides for name in argument.names)}
    for name, spec in options.known().items():
        if f"--{name}" not in taken:
            nargs = 0 if flags.is_switch(name) else None
            yield Argument([f"--{name}"], nargs, choices=list(map(str, spec.get("choices", ()))))


def _declared(parser: argparse.ArgumentParser) -> Iterator[Argument]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            nested = {name: list(_declared(one)) for name, one in action.choices.items()}
            yield Argument([action.dest], subcommands=nested)
        elif action.dest != "help" and action.help != argparse.SUPPRESS:
            yield Argument(
                names=list(action.option_strings) or [action.dest],
                nargs=action.nargs,
                help=(action.help or "").partition(" (default")[0],
                metavar=str(action.metavar or ""),
                choices=list(map(str, action.choices or ())),
            )


def _from_json(data: dict[str, Any]) -> Argument:
    nested = {name: list(map(_from_json, own)) for name, own in data["subcommands"].items()}
    return replace(Argument(**data), subcommands=nested)
