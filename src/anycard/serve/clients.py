"""The key that a client sends, and the errors of vLLM's own clients, such as `vllm chat`."""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from urllib.parse import urlsplit

from anycard.errors import AnycardError
from anycard.secrets import credentials

COMMANDS = ("chat", "complete", "bench")
THEIR_KEY = "OPENAI_API_KEY"  # The only variable that they read.
_ADDRESS_FLAG = re.compile(r"--(?:url|base[-_]url|host)[= ](\S+)")


def key_setting(arguments: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """The variable that gives such a client our key. A flag would show it in `ps`."""
    key = env.get(credentials.KEY)
    if not (key and arguments and arguments[0] in COMMANDS):
        return {}
    addresses = _ADDRESS_FLAG.findall(" ".join(arguments))
    if env.get(THEIR_KEY) and not all(map(_is_this_machine, addresses)):
        return {}  # That server may be another provider's, which must not be given our key.
    credentials.require_sendable(key)
    return {THEIR_KEY: key}


def key_for(url: str, env: Mapping[str, str]) -> str:
    """The key that our own clients send to `url`, by the same rule as vLLM's."""
    ours, theirs = env.get(credentials.KEY, ""), env.get(THEIR_KEY, "")
    return (ours or theirs) if _is_this_machine(url) else (theirs or ours)


def _is_this_machine(address: str) -> bool:
    try:
        host = urlsplit(address if "//" in address else f"//{address}").hostname or ""
        return host in ("localhost", "0.0.0.0") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def unreachable(server: str) -> AnycardError:
    return AnycardError(
        f"no server answers at {server}", "Name one with --url. `anycard status` lists them."
    )


def refused(server: str, status: int | None, message: str) -> AnycardError:
    """An error inside a stream has no status."""
    if status == HTTPStatus.UNAUTHORIZED:
        return AnycardError(
            f"the server at {server} needs its key", f"Set {credentials.KEY} to that key."
        )
    return AnycardError(
        f"the server at {server} refused the request: {message[:400].rstrip('.')}",
        "Check --url, --model-name and the prompt.",
    )
