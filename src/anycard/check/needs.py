"""Options that a yes depends on. `Verdict.needs` holds them as text, with "true" for a switch."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

from anycard.findings import Finding
from anycard.profile import options as vllm_options
from anycard.profile.options import Value

SWITCHED_ON = "true"


@dataclass(frozen=True)
class Need(Finding):
    """An error that `options` mend. `judge` adds them, unless the user has settled one of them."""

    options: Mapping[str, str] = field(default_factory=dict, hash=False)


def as_args(needs: Mapping[str, str]) -> dict[str, Value]:
    """The options as a profile holds them."""
    return {name: _value(name, text) for name, text in needs.items()}


def as_words(args: Mapping[str, Value]) -> str:
    """Options as they are typed in a shell."""
    words = []
    for name, given in args.items():
        value = _value(name, given) if isinstance(given, str) else given
        if isinstance(value, str):
            words += [f"--{name}", value]
        else:
            words += vllm_options.command_line(name, value)
    return shlex.join(words)


def _value(name: str, text: str) -> Value:
    takes = vllm_options.known().get(name, {}).get("x-takes")
    if takes in ("switch", "toggle"):
        return text == SWITCHED_ON
    return (text,) if takes == "list" else text
