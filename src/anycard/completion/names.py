"""The names that an argument can take. Only files are read: no server, engine or hub is asked.

Each function imports what it needs, so that a Tab pays only for the names that it shows.
"""

import re
from collections.abc import Callable, Iterable, Sequence

from argcomplete.completers import FilesCompleter

from anycard.completion.arguments import Argument

Source = Callable[[str], Iterable[str]]  # It is given what has been typed of the word.
NAMES_A_FILE = re.compile(r"file|dir|folder|path|template", re.IGNORECASE)


def files(typed: str) -> Iterable[str]:
    found: Iterable[str] = FilesCompleter()(prefix=typed)
    return found


def named_files(typed: str) -> Iterable[str]:
    """Beside other names, the whole working folder would be noise."""
    return files(typed) if typed else ()


def models(typed: str) -> Iterable[str]:
    from anycard.checkpoint import library

    return [entry.name for entry in library.entries()]


def downloads(typed: str) -> Iterable[str]:
    from anycard.disk import stored

    return [model.name for model in stored.in_hub_cache() if model.state != "other"]


def profiles(typed: str) -> Iterable[str]:
    from anycard.profile import profiles

    return profiles.available()


def servers(typed: str) -> Iterable[str]:
    from anycard.serve.servers import records

    return [folder.name for folder in records.root().glob("servers/*")]


def stopped_servers(typed: str) -> Iterable[str]:
    from anycard.serve.servers import remembered

    return remembered.names()


def cards(typed: str) -> Iterable[str]:
    from anycard.hardware import catalog

    return ["cpu", *catalog.gpus()]


def targets(typed: str) -> Iterable[str]:
    from anycard.build.images import recipe

    return recipe.PLATFORMS


OPTIONS: dict[str, Sequence[Source]] = {
    "--card": [cards],
    "--target": [targets],
    "--model": [models],
}
# By command. The positional arguments of the others are files.
POSITIONALS: dict[str, Sequence[Source]] = {
    "up": [stopped_servers, models, profiles, named_files],
    "check": [models, profiles, named_files],
    "router": [models, profiles, named_files],
    "serve": [models, profiles, named_files],
    "pull": [downloads, profiles, named_files],
    "profiles": [profiles, named_files],
    "render": [profiles, named_files],
    "chat": [servers, models, profiles],
    "list": [models],
    "rm": [downloads],
    "down": [servers],
    "logs": [servers],
    "image": [targets],
}


def completer(command: str, argument: Argument) -> Callable[..., list[str]]:
    def complete(prefix: str, **_: object) -> list[str]:
        named = (name for source in _sources(command, argument) for name in source(prefix))
        return list(argument.choices or named)

    return complete


def _sources(command: str, argument: Argument) -> Sequence[Source]:
    name = argument.names[-1]
    if name == "prompt":
        return []
    if not name.startswith("-"):
        return POSITIONALS.get(command, [files])
    return OPTIONS.get(name, [files] if NAMES_A_FILE.search(name + argument.metavar) else [])
