"""Answers the shell when the user presses Tab. argcomplete speaks to bash, zsh and fish."""

import argparse
import os
from collections.abc import Mapping, Sequence

import argcomplete

from anycard.completion import arguments, names
from anycard.completion.arguments import Argument

# Every word after these belongs to another program.
PASS_THROUGH = ("python", "vllm")
TAKE_VLLM_FLAGS = ("check", "pull", "serve", "up")


def answer(commands: Mapping[str, str]) -> None:
    """Writes the completions for $COMP_LINE, and ends the process."""
    words = os.environ.get("COMP_LINE", "").split()
    parser = argparse.ArgumentParser(prog="anycard")
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers()
    for command, summary in commands.items():
        subparser = subparsers.add_parser(command, help=summary, allow_abbrev=False)
        if command in PASS_THROUGH:
            subparser.add_argument("words", nargs="*")
        elif command in words[1:2]:
            own = arguments.of(command)
            _add(subparser, command, own)
            if command in TAKE_VLLM_FLAGS:
                _add(subparser, command, [*arguments.of_vllm(besides=own), arguments.MODELS])
    argcomplete.autocomplete(parser, always_complete_options=False, validator=_starts_with)


def _add(parser: argparse.ArgumentParser, command: str, listed: Sequence[Argument]) -> None:
    for argument in listed:
        if argument.subcommands:
            subparsers = parser.add_subparsers()
            for name, own in argument.subcommands.items():
                _add(subparsers.add_parser(name, allow_abbrev=False), command, own)
        elif argument.nargs == 0:
            parser.add_argument(*argument.names, action="store_true", help=argument.help)
        else:
            action = parser.add_argument(*argument.names, nargs=argument.nargs, help=argument.help)
            action.completer = names.completer(command, argument)  # type: ignore[attr-defined]


def _starts_with(candidate: str, typed: str) -> bool:
    return candidate.lower().startswith(typed.lower())
