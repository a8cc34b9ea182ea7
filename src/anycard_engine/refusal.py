"""Runs `vllm` so that a refusal in any of its processes ends them all with one line.

A refusal is an AnycardError. A worker writes its message to a file and sends SIGUSR2 to the main
process, which ends its children, prints the message and exits.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from anycard.errors import AnycardError
from anycard.process import say
from anycard.serve import clients
from anycard.serve.supervisor import ending

# The environment variables by which a worker finds the main process and the file.
MAIN_PID = "ANYCARD_MAIN_PID"
MESSAGE_FILE = "ANYCARD_REFUSAL_FILE"
GRACE_S = 30  # How long a worker waits to be ended, before it raises its error after all.


def run_vllm(prepare: Callable[[], None] | None = None) -> None:
    """`prepare` runs before anything imports vLLM."""
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as messages:
        os.environ |= {MAIN_PID: str(os.getpid()), MESSAGE_FILE: messages.name}
        signal.signal(signal.SIGUSR2, lambda *_: _end(messages.readline().strip()))
        if prepare:
            prepare()
        from openai import APIConnectionError, APIError
        from pydantic import ValidationError
        from vllm.entrypoints.cli.main import main

        try:
            main()
        except AnycardError as error:
            _end(str(error))
        except APIConnectionError as error:  # These two come from `chat` and `complete`.
            _end(str(clients.unreachable(error.request.url.netloc.decode())))
        except APIError as error:
            status = getattr(error, "status_code", None)
            _end(str(clients.refused(error.request.url.netloc.decode(), status, error.message)))
        except ValidationError as error:  # vLLM's own checks of its options and the model.
            cause = error.errors()[0]["msg"].removeprefix("Value error, ")
            _end(str(AnycardError(cause, "Change that option, or use another checkpoint.")))


@contextmanager
def reported() -> Iterator[None]:
    """Hands a refusal to the main process. It is simply raised unless `run_vllm` is an ancestor."""
    try:
        yield
    except AnycardError as error:
        ancestors = {str(parent.pid) for parent in psutil.Process().parents()}
        if os.environ.get(MAIN_PID) in ancestors:
            with Path(os.environ[MESSAGE_FILE]).open("a", encoding="utf-8") as messages:
                messages.write(f"{error}\n")
            # Exit at once on SIGTERM. While an engine starts, vLLM's handler would put that off.
            with suppress(ValueError):  # Only the main thread may set a handler.
                signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            os.kill(int(os.environ[MAIN_PID]), signal.SIGUSR2)
            time.sleep(GRACE_S)  # Raising now would start three processes' tracebacks.
        raise


def title(process: psutil.Process) -> str:
    """vLLM names each of its processes, as in VLLM::Worker_TP0."""
    return " ".join(process.cmdline()[:1])


def _end(message: str) -> NoReturn:
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    _end_children()
    sys.stdout.flush()
    say(message)
    Path(os.environ[MESSAGE_FILE]).unlink(missing_ok=True)
    os._exit(2)


def _end_children() -> None:
    children = psutil.Process().children(recursive=True)
    # An EngineCore would report its workers' ends as a crash, so it is suspended until they are
    # gone. It holds no card itself, so it can then be killed outright.
    engines = set()
    for child in children:
        with suppress(psutil.Error):
            parent = child.parent()
            if parent and "::Worker" in title(child) and "::EngineCore" in title(parent):
                parent.suspend()
                engines.add(parent)
    others = [child for child in children if child not in engines]
    ending.end(child.pid for child in others if not ending.is_resource_tracker(child))
    for engine in engines:
        with suppress(psutil.Error):
            engine.kill()
