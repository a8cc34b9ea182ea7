"""Replaces this process with the router's server, which needs the engine's Python."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from anycard.build import installed
from anycard.serve import signals
from anycard.serve.router.machine import Machine
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings


@dataclass(frozen=True)
class Handover:
    settings: Settings
    machine: Machine
    models: Sequence[Model]
    listener: int  # The descriptor of the socket, which is bound already.
    record: str | None = None  # The name of the server's record, if it must remove that at its end.


def become_the_server(given: Handover) -> NoReturn:
    """A profile may hold a secret, so it travels in a file with no name, and not as an argument."""
    built = installed.current()
    env = built.environment({**os.environ, "HF_HUB_OFFLINE": "1"})
    with tempfile.TemporaryFile() as file:
        pickle.dump(given, file)
        file.seek(0)
        for descriptor in (file.fileno(), given.listener):
            os.set_inheritable(descriptor, True)
        sys.stdout.flush()
        command = [str(built.python), "-P", "-m", "anycard_engine.router", str(file.fileno())]
        # A stop waits until the server can handle it, and so clean up after itself.
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOPS)
        os.execve(command[0], command, env)


def receive(descriptor: int) -> Handover:
    with open(descriptor, "rb") as file:
        given: Handover = pickle.load(file)
    return given
