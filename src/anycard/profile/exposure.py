"""Refuses to put a server with no key on a network."""

import ipaddress
import os

from anycard.errors import AnycardError
from anycard.secrets.credentials import KEY

CONSENT = "ANYCARD_ALLOW_UNAUTHENTICATED"
# In a container the server listens on every address. Whoever starts the container sets this to
# the host address that the port is published on.
PUBLISHED_ON = "ANYCARD_PUBLISHED_ON"
RESTART_POLICY = "ANYCARD_RESTART_POLICY"
FROM_THE_STARTER = (PUBLISHED_ON, RESTART_POLICY)  # These describe a container, not a profile.


def address(host: str) -> str:
    """--host as an address, which is what a container's port is published on."""
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise AnycardError(
            f"--host cannot be '{host}'", "Use an address, such as 0.0.0.0."
        ) from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip().strip("[]")).is_loopback
    except ValueError:
        return host.strip().lower() == "localhost"


def has_consent() -> bool:
    return os.environ.get(CONSENT, "").strip().lower() in ("1", "yes", "true")


def is_open(host: str) -> bool:
    """Whether other machines could use a server on `host` without a key."""
    return not (
        os.environ.get(KEY) or is_loopback(host) or is_loopback(os.environ.get(PUBLISHED_ON, ""))
    )


def require_safe(host: str) -> None:
    if is_open(host) and not has_consent():
        raise AnycardError(
            f"on {os.environ.get(PUBLISHED_ON) or host} with no key, anyone who can reach this machine "
            "could use the model",
            f"Set {KEY} or {KEY}_FILE, stay on 127.0.0.1, or if you mean it set {CONSENT}=yes.",
        )
