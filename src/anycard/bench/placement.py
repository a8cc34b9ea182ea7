"""Finds out what a server runs on, as far as this machine shows it."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from anycard.errors import AnycardError
from anycard.hardware import catalog, detect
from anycard.serve.servers import records, running

TUNNELS = ("ssh", "autossh", "sshd", "sshd-session", "kubectl", "socat", "cloudflared", "code")
QUANTIZATION = re.compile(r"(?: serve|api_server) (?:.* )?(?:-q|--quantization)[ =](\S+)")
SPLIT = re.compile(r"--host[-_]experts[ =]0*[1-9]")
CPU_ENGINE_VARIABLE = "ANYCARD_HIDDEN_CPU_FEATURES"


@dataclass(frozen=True)
class Placement:
    is_local: bool
    card: catalog.Gpu | None = None
    gpus: int = 1
    doubt: str = ""  # Why the card is not known.
    checkpoint: str | None = None  # By its path on this machine, where a container has another.
    quantization: str | None = None  # From its command line.
    is_split: bool = False  # It keeps experts in the host's RAM.


def of(host: str, port: int) -> Placement:
    if not _is_loopback(host):
        return Placement(False, doubt="the server may be on another machine")
    program, arguments, is_cpu_engine = _listener(port)
    if program in TUNNELS:
        return Placement(False, doubt=f"{program} forwards this port")
    method = QUANTIZATION.search(" ".join(arguments))
    cards, record = detect.cards(), _started_by_up(port)
    is_split = bool(SPLIT.search(" ".join(arguments)) or (record and record.host_bytes))
    found = Placement(True, quantization=method[1] if method else None, is_split=is_split)
    if record:
        found = replace(found, checkpoint=record.model)
    if is_cpu_engine or (record.target == "cpu" if record else not cards):
        return replace(found, card=catalog.gpu_named("cpu"))
    if record and not (record.is_router and len(record.cards) > 1):  # A router's models move.
        used = [c.product for c in cards if c.target == record.target and c.index in record.cards]
        if used and used[0] and used == [used[0]] * len(record.cards):
            return replace(found, card=used[0], gpus=len(used))
    return replace(found, doubt="the server does not say which of this machine's devices it uses")


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _listener(port: int) -> tuple[str, list[str], bool]:
    """The name and arguments of the process on `port`, and whether it is our CPU engine.

    They are empty for another user's process, which we may not inspect.
    """
    with suppress(psutil.Error):
        for socket in psutil.net_connections("tcp"):
            if socket.status == psutil.CONN_LISTEN and socket.laddr.port == port and socket.pid:
                process = psutil.Process(socket.pid)
                return process.name(), process.cmdline(), CPU_ENGINE_VARIABLE in process.environ()
    return "", [], False


def _started_by_up(port: int) -> records.Record | None:
    if any(records.root().glob("servers/*")):
        with suppress(AnycardError):
            live = (server.record for server in running.look() if not server.fault())
            return next((record for record in live if record.port == port), None)
    return None
