"""The `anycard` command."""

import argparse
import errno
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from anycard.checkpoint import hub
from anycard.errors import AnycardError
from anycard.process import say
from anycard.secrets import credentials, streams

# Only the chosen command is imported, which keeps `--help` instant.
COMMANDS = {
    "pick": "say which models to run on a card, with a command for each",
    "check": "say whether a model will run on a card, before downloading it",
    "up": "check, download and start a model, and test its answers",
    "router": "serve many models from one port, loading each when it is asked for",
    "down": "stop the servers that `up` started",
    "status": "list the servers that `up` started",
    "logs": "show the log of a server that `up` started",
    "explain": "find the cause of a failed start in any vLLM log",
    "import": "turn a launch command, script or compose file into a profile",
    "cards": "list the known cards, and the ones in this machine",
    "doctor": "check this machine's drivers, devices and container engine",
    "verify": "test each kernel's output on this machine's cards",
    "bench": "measure a running server's latency, throughput and use of memory bandwidth",
    "serve": "serve a profile in the foreground: on the CPU, or on the GPU inside an image",
    "render": "print Kubernetes manifests for a profile, or an HAProxy config for replicas",
    "profiles": "list the profiles, or validate the named ones and print their commands",
    "vllm": "run the `vllm` command of the patched engine",
    "python": "run the engine's Python, which has torch and vLLM",
    "build": "build the patched vLLM for this machine's CPU",
    "image": "build a container image",
    "audit": "list the GPU architectures that a vLLM wheel has kernels for, or check this image",
    "patches": "check or edit our patches to vLLM, or try them on another version",
}

# The output of these is saved as a file, which a mask would corrupt. So their standard output is
# not masked, and they leave out any setting that holds a secret.
_PRINT_A_FILE = ("import", "profiles", "render")
# These import the hub's library even for a model in a folder, or start an engine that does.
_NEED_THE_HUB = ("up", "router", "serve", "vllm", "verify", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnycardError(message, f"See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _use_utf8()
    words = list(sys.argv[1:] if argv is None else argv)
    with streams.masked(stdout=not words or words[0] not in _PRINT_A_FILE):
        return _run(words)


def _use_utf8() -> None:
    """Print UTF-8 in any locale, and escape the bytes of a file name that is not valid text."""
    if sys.getfilesystemencoding() == "ascii":
        # Non-ASCII paths and arguments would fail too. Only restarting Python changes that.
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def _run(argv: list[str]) -> int:
    try:
        status = _dispatch(argv)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has gone, as in `anycard logs | head`. Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except AnycardError as error:
        say(str(error))
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some disk space" if full else "Check that path"
        say(f"{error}. {fix}, or set ANYCARD_CACHE to another folder.")
    except KeyboardInterrupt:
        return 130
    return 2


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(prog="anycard", description="vLLM that loads quantized checkpoints right.")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        choices.add_parser(name, help=summary)
    name = parser.parse_args(argv[:1] or ["--help"]).command
    credentials.load()  # huggingface_hub reads its variables when it is imported.
    if name in _NEED_THE_HUB:
        hub.require_valid_endpoint()
    try:
        command = importlib.import_module(f"anycard.commands.{name}")
    except ModuleNotFoundError as error:  # An image has only the packages that serving needs.
        raise AnycardError(
            f"`anycard {name}` needs the package {error.name}, which this Python lacks",
            "Run it on the host, not inside an image, or install anycard again with pip.",
        ) from None
    status: int = command.main(
        _Parser(prog=f"anycard {name}", description=COMMANDS[name]), argv[1:]
    )
    return status
