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

import anycard
from anycard.errors import AnycardError, suggest
from anycard.process import say
from anycard.secrets import credentials, streams

DESCRIPTION = "vLLM that loads quantized checkpoints right."
# Only the chosen command is imported, which keeps `--help` instant.
TASKS = {
    "Run models": {
        "up": "check, download and start a model, and test its answers",
        "router": "serve many models on one port, loading each when it is asked for",
        "chat": "talk to a model in the terminal",
        "serve": "serve in the foreground: on the CPU, or on the GPU inside an image",
        "down": "stop servers and routers",
    },
    "Watch servers": {
        "status": "list the servers and routers that are up",
        "top": "watch models, memory, tokens a second and the queue",
        "logs": "show a server's log",
        "bench": "measure a server's latency, throughput and use of memory bandwidth",
    },
    "Choose and keep models": {
        "pick": "say which models to run on a card, with a command for each",
        "check": "say whether a model will run on a card, before downloading it",
        "pull": "check and download a model, without starting it",
        "list": "list the models on this machine",
        "rm": "remove downloaded models",
    },
    "Fix a problem": {
        "doctor": "check this machine's drivers, devices and container engine",
        "explain": "find the cause of a failed start in any vLLM log",
        "verify": "test each kernel's output on this machine's cards",
        "cards": "list the known cards, and the ones in this machine",
    },
    "Deploy": {
        "import": "turn a launch command, script or compose file into a profile",
        "profiles": "list the profiles, or validate some and print their commands",
        "render": "print a profile's Kubernetes manifests, or an HAProxy config",
        "image": "build a container image",
    },
    "Maintain anycard": {
        "build": "build the patched vLLM for this machine's CPU",
        "prune": "free the disk of old builds and images",
        "completion": "print the script that completes commands in bash, zsh or fish",
    },
    "Work on the engine": {
        "vllm": "run the `vllm` command of the patched engine",
        "python": "run the engine's Python, which has torch and vLLM",
        "audit": "list the GPU architectures in a vLLM wheel, or check this image",
        "patches": "check or edit our patches to vLLM, or try them on another version",
    },
}
COMMANDS = {name: summary for group in TASKS.values() for name, summary in group.items()}
# What Ollama, Docker and the hub's tool call them.
_KNOWN_ELSEWHERE_AS = {
    "ls": "list",
    "ps": "status",
    "run": "chat",
    "start": "up",
    "stop": "down",
    "show": "check",
    "download": "pull",
    "remove": "rm",
    "delete": "rm",
    "version": "--version",
    "help": "--help",
}

# The output of these is saved as a file, which a mask would corrupt. So their standard output is
# not masked, and they leave out any setting that holds a secret.
# `chat` prints a model's words, which may well look like a password.
_UNMASKED = ("chat", "completion", "import", "profiles", "render")
# These import the hub's library even for a model in a folder, or start an engine that does.
_NEED_THE_HUB = ("up", "router", "serve", "pull", "list", "rm", "vllm", "verify", "bench")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise AnycardError(message, f"See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        _use_utf8()
        if "_ARGCOMPLETE" in os.environ:  # The user has pressed Tab.
            from anycard import completion

            completion.answer(COMMANDS)
    words = list(sys.argv[1:] if argv is None else argv)
    with streams.masked(stdout=not words or words[0] not in _UNMASKED):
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
    name = _command(argv[:1] or ["--help"])
    credentials.load()  # huggingface_hub reads its variables when it is imported.
    if name in _NEED_THE_HUB:
        from anycard.checkpoint import hub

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


def _command(words: list[str]) -> str:
    """The command that the first word names. `--help` and `--version` print and exit."""
    parser = _Parser(
        prog="anycard",
        usage="%(prog)s COMMAND [options]",
        description=f"{DESCRIPTION}\n\n{_commands_by_task()}",
        epilog="`anycard COMMAND --help` describes a command and its options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", nargs="?", default="", help=argparse.SUPPRESS)
    parser.add_argument(
        "-V", "-v", "--version", action="store_true", help="print anycard's version and vLLM's"
    )
    args = parser.parse_args(words)
    if args.version:
        from anycard.build import pins

        print(f"anycard {anycard.__version__} (vLLM {pins.load().vllm_version})")
        parser.exit()
    name: str = args.command
    if name not in COMMANDS:
        ours = _KNOWN_ELSEWHERE_AS.get(name.lower())
        hint = f"Did you mean '{ours}'?" if ours else suggest(name.lower(), COMMANDS, "")
        raise AnycardError(f"there is no command '{name}'", f"{hint} See `anycard --help`.".strip())
    return name


def _commands_by_task() -> str:
    width = max(map(len, COMMANDS))
    return "\n\n".join(
        "\n".join([f"{task}:", *(f"  {name:{width}}  {text}" for name, text in group.items())])
        for task, group in TASKS.items()
    )
