"""Remembers what `up` was asked, and lays a new request over what it remembers."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anycard.check import draft_options
from anycard.checkpoint.gguf import naming
from anycard.errors import AnycardError, suggest
from anycard.importing import secrets
from anycard.process import say
from anycard.profile import flags, profiles
from anycard.profile.options import Value
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve.servers import records, remembered
from anycard.serve.servers.remembered import Settings
from anycard.serve.up import mounts
from anycard.serve.up.request import Request

DRAFTING = (draft_options.OPTION, *draft_options.SHORT_FLAGS)


def settings_for(name: str, *, is_demanded: bool) -> Settings | None:
    """The settings that `up NAME` means. A profile or a model of that name comes first."""
    if not is_demanded and has_another_meaning(name):
        return None
    settings = remembered.find(name)
    if is_demanded and not settings:
        fix = suggest(name, remembered.names(), "`anycard status --all` lists those that are.")
        raise AnycardError(f"no server called '{name}' is remembered", fix)
    return settings


def has_another_meaning(name: str) -> bool:
    return bool(
        not re.fullmatch(r"\w[\w. -]*", name)
        or os.path.lexists(name)
        or name.lower().endswith(profiles.SUFFIXES)
        or profiles.unless_a_model(name)
        or naming.OWNERLESS_ON_HUB.fullmatch(name)
        or naming.is_evident(name)
    )


def command_for(name: str) -> str:
    """What starts the remembered server `name` from this folder."""
    return f"anycard up {name} --recall" if has_another_meaning(name) else f"anycard up {name}"


def laid_over(old: Request, new: Request, settings: Settings) -> Request:
    """`new` wins. Options that could contradict each other are replaced as a group."""
    is_elsewhere = Path(settings.folder) != Path.cwd() and Path(settings.folder).is_dir()
    added = mounts.absolute(Profile("", None, dict(new.flags), {})).args
    return replace(
        new if new.target or new.cards or new.native else old,
        source=old.source,
        flags=_without_replaced(old.flags, new.flags) | (added if is_elsewhere else {**new.flags}),
        name=new.name or settings.name,
        dry_run=new.dry_run,
        host_bytes=new.host_bytes or old.host_bytes,
        folder=Path(settings.folder) if is_elsewhere else None,
    )


def _without_replaced(old: Mapping[str, Value], new: Mapping[str, Value]) -> dict[str, Value]:
    is_turned_off = "None" in (old.get(draft_options.OPTION), new.get(draft_options.OPTION))
    if is_turned_off and any(name in new for name in DRAFTING):
        return {name: value for name, value in old.items() if name not in DRAFTING}
    return dict(old)


def announce(settings: Settings, request: Request) -> None:
    say(
        f"recalled {settings.name}: `{settings.command}`. "
        f"`anycard down {settings.name} --forget` forgets it."
    )
    for option in settings.left_out:
        if option not in request.flags:
            say(f"warning: --{option} held a secret, so it was not remembered. Give it again.")
    if settings.had_key and not os.environ.get(credentials.KEY):
        say(f"warning: {settings.name} had a key, which is not remembered. Set {credentials.KEY}.")


def remember(name: str, request: Request, profile: Profile, options: Sequence[str]) -> None:
    """`options` are our own, as words. The server is up by now, so a failure is only a warning."""
    hidden = secrets.options_of(replace(profile, model=request.source, args=dict(request.flags)))
    try:
        if "model" in hidden:
            say(f"{name} is not remembered: its model's name holds a secret")
            remembered.forget(name)
            return
        public = {option: value for option, value in request.flags.items() if option not in hidden}
        remembered.keep(
            Settings(
                name=name,
                source=request.source,
                arguments=[*options, *flags.as_words(public)],
                folder=str(request.folder or Path.cwd()),
                had_key=bool(os.environ.get(credentials.KEY)),
                left_out=[option for option in hidden if option in request.flags],
            )
        )
    except OSError as error:
        say(f"warning: cannot remember {name} in {records.root()}: {error.strerror}")


def mention_unused(name: str, request: Request) -> None:
    """The user may have expected a recall, where the server's name also names what it served."""
    is_only_named = request.name and request.source == profiles.DEFAULT
    if request.flags or not (is_only_named or records.name_for(request.source) == name):
        return
    with suppress(AnycardError):
        if (settings := remembered.find(name)) and settings.arguments:
            say(
                f"note: {name} last ran as `{settings.command}`. This starts it afresh. "
                f"To keep a server's last settings, write `anycard up {name} --recall`."
            )
