"""Options that a yes depends on. `Verdict.needs` holds them as text, with "true" for a switch."""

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
    return {name: True if _is_switch(name) else value for name, value in needs.items()}


def _is_switch(name: str) -> bool:
    return vllm_options.known().get(name, {}).get("x-takes") in ("switch", "toggle")
