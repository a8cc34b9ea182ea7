"""What the user asked of the router."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from anycard.errors import AnycardError
from anycard.serve import limits

IDLE_S = 300  # As in Ollama.
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = r"(\d{1,18}(?:\.\d{1,18})?)(ns|us|ms|s|m|h)"
LONGEST_DURATION = 100
FOREVER_S = 100 * 365 * 86400  # A longer time has no date, and means "never" anyway.


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    idle_s: float = IDLE_S
    most_models: int | None = None  # Loaded at once. With None, only memory limits them.
    memory_bytes: int | None = None  # For all models together, on the CPU.
    context: int | None = None  # The longest, for the models whose profile sets none.
    cards: Sequence[str] = ()  # As --card names them.
    may_sleep: bool = True
    drain_s: int = limits.DRAIN_S
    origins: Sequence[str] = ()  # The web pages that may call it.
    is_verbose: bool = False


def seconds(duration: str | float, name: str) -> float:
    """A number of seconds, or a duration such as 1h30m. As in Ollama, a negative one is endless."""
    value = duration if isinstance(duration, int | float) else _parsed(duration.strip().lower())
    if value is None or value != value:  # NaN is the one number that differs from itself.
        raise AnycardError(
            f"{name} cannot be '{str(duration)[:LONGEST_DURATION]}'",
            "Write a time such as 90s, 10m or 1h30m, or -1 for no limit.",
        )
    return float(value) if 0 <= value < FOREVER_S else math.inf


def _parsed(text: str) -> float | None:
    if text == "never":
        return math.inf
    sign, digits = (-1 if text.startswith("-") else 1), text.removeprefix("-")
    if len(digits) > LONGEST_DURATION:
        return None
    if re.fullmatch(r"\d+(\.\d+)?", digits):
        return sign * float(digits)
    if not re.fullmatch(f"({_PART})+", digits):
        return None
    return sign * sum(float(number) * UNITS[unit] for number, unit in re.findall(_PART, digits))
