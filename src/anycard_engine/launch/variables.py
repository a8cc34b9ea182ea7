"""Which environment variables can still be set after the imports.

Libraries read theirs as they load, so engines share a parent only if they agree on all the others.
"""

from collections.abc import Mapping


def is_late(name: str) -> bool:
    """Our own variables are read when they are needed, except by the C++ that detects the CPU."""
    if name.startswith("ANYCARD_"):
        return name != "ANYCARD_HIDDEN_CPU_FEATURES"
    return name in ("VLLM_API_KEY", "TMPDIR")


def early(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not is_late(name)}


def late(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if is_late(name)}
