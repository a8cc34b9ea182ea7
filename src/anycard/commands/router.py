"""`anycard router [MODEL…]`"""

import argparse
import math
import os
import re
import socket
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from anycard.build import installed
from anycard.build.images import manifest, preflight
from anycard.build.images.recipe import PLATFORMS
from anycard.check.memory import GIB
from anycard.check.settings import whole
from anycard.errors import AnycardError
from anycard.hardware import catalog, isa
from anycard.process import say
from anycard.profile import exposure, profiles
from anycard.serve import limits, signals
from anycard.serve.router import handover, machine, named, settings
from anycard.serve.router.handover import Handover
from anycard.serve.router.machine import Machine
from anycard.serve.router.settings import Settings
from anycard.serve.supervisor import restarts
from anycard.serve.up.request import Request

EPILOG = """MODEL is a profile, or anything that `up` takes. With none, clients may ask for every model
that `anycard list` shows. For vLLM's own flags, put them in a profile."""
BACKLOG = 2048
# A router in a container, or in the background, is given these as they were typed.
PASSED_ON = ("idle-timeout", "max-models", "memory", "max-model-len", "shutdown-timeout")


def main(parser: argparse.ArgumentParser, argv: list[str], root: Path = Path("/")) -> int:
    args = _parse(parser, argv)
    asked = _settings(args)
    limits.read(os.environ)
    exposure.require_safe(asked.host)
    if exposure.is_open(asked.host):
        say(f"warning: on {asked.host}, anyone who can reach this machine can use the models")
    try:
        with signals.as_interrupt():
            if image := manifest.read():
                preflight.require_card(image)
            if image or find_spec("docker") is None:  # The CPU's image has no Docker client.
                here = machine.find(image.platform if image else "cpu", asked, os.environ, root)
                _serve(args.models, replace(asked, port=_port(args.port, asked.host, ())), here)
            return _from_the_host(args, asked, root)
    except named.WillNotRun as refusal:
        say(str(refusal))
        return 1


def _from_the_host(args: argparse.Namespace, asked: Settings, root: Path) -> int:
    from anycard.serve.router import starting
    from anycard.serve.up import platforms

    cards = tuple(catalog.gpus_named(args.card))
    request = Request(profiles.DEFAULT, {}, args.target, cards, native=args.native)
    platform, runtime = platforms.choose(request, root)
    others = [] if starting.RECORDED in os.environ else starting.live(runtime)
    digest = starting.digest(args.models, asked, platform)
    for other in others:
        if args.detach and other.asked == digest and args.port in (None, str(other.port)):
            return starting.already_up(other)
    asked = replace(asked, port=_port(args.port, asked.host, [other.port for other in others]))
    here = starting.without_busy_cards(machine.find(platform, asked, os.environ, root), others)
    record = starting.record_for(asked, here, digest, others, is_native=runtime is None)
    if runtime is None and not args.detach:
        _serve(args.models, asked, here, partial(starting.adopt, record))
    models = named.models(args.models, here)
    if runtime is None:
        return starting.in_background(record, [*_options(args), *args.models])
    return starting.in_container(
        record,
        models,
        here,
        _options(args),
        runtime,
        target=args.target or platform,
        is_detached=args.detach,
        root=root,
    )


def _serve(
    names: Sequence[str],
    asked: Settings,
    here: Machine,
    adopt: Callable[[], str | None] = lambda: None,
) -> NoReturn:
    if here.platform == "cpu":
        isa.current()  # Raises if this CPU is not supported.
    models = named.models(names, here)
    installed.current()
    restarts.free_address(asked.host, str(asked.port))  # Again, after a download or a build.
    family = socket.AF_INET6 if ":" in asked.host else socket.AF_INET
    listener = socket.create_server((asked.host, asked.port), family=family, backlog=BACKLOG)
    handover.become_the_server(Handover(asked, here, models, listener.detach(), adopt()))


def _port(given: str | None, host: str, held: Collection[int]) -> int:
    return (restarts.free_address(host, given) if given else restarts.first_free(host, held)).port


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.epilog, parser.allow_abbrev = EPILOG, False
    add = parser.add_argument
    add(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a model to offer (default: $ROUTER_MODELS, else all that you have)",
    )
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", help="the port to listen on (default: the first free one from 8000)")
    add("-d", "--detach", action="store_true", help="leave it running; `anycard down` stops it")
    add("--native", action="store_true", help="serve on the CPU, without a container")
    add("--target", type=str.lower, choices=PLATFORMS, help="the image to run, as for `up`")
    add("--card", action="append", default=[], metavar="ID", help="use only cards of this kind")
    add("-v", "--verbose", action="store_true", help="show vLLM's log on a terminal too")
    add = parser.add_argument_group("loading").add_argument
    add(
        "--idle-timeout",
        "--keep-alive",
        metavar="TIME",
        default=os.environ.get("ROUTER_IDLE_TIMEOUT") or None,
        help="unload a model after this long with no request, such as 90s, 2h or never "
        "(default: $ROUTER_IDLE_TIMEOUT, else 5m)",
    )
    add("--max-models", metavar="N", help="the most loaded at once (default: as many as fit)")
    add("--memory", metavar="GIB", help="the RAM for all models on the CPU (default: what is free)")
    add(
        "--max-model-len",
        metavar="TOKENS",
        help="the context of models that have no profile or whose profile sets none, "
        "up to their own limit (default: 32K on a GPU, 8K on a CPU)",
    )
    add("--no-sleep", action="store_true", help="stop an evicted model, not move it to the RAM")
    add = parser.add_argument_group("serving").add_argument
    add(
        "--allowed-origins",
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let pages of this origin call the router from a browser; repeat it for more",
    )
    add(
        "--shutdown-timeout",
        metavar="S",
        help=f"on a stop, wait this long for running requests (default: {limits.DRAIN_S})",
    )
    args = parser.parse_intermixed_args(argv)
    args.models = args.models or os.environ.get("ROUTER_MODELS", "").replace(",", " ").split()
    return args


def _settings(args: argparse.Namespace) -> Settings:
    given = {name: text for name in PASSED_ON if (text := _typed(args, name)) is not None}
    drain_s = whole(given, "shutdown-timeout", least=0)
    return Settings(
        host=exposure.address(args.host),
        idle_s=settings.seconds(given.get("idle-timeout", settings.IDLE_S), "--idle-timeout"),
        most_models=whole(given, "max-models"),
        memory_bytes=_bytes(given["memory"]) if "memory" in given else None,
        context=whole(given, "max-model-len"),
        cards=args.card,
        may_sleep=not args.no_sleep,
        drain_s=limits.DRAIN_S if drain_s is None else drain_s,
        origins=[origin.strip().rstrip("/").lower() for origin in args.allowed_origins],
        is_verbose=args.verbose,
    )


def _bytes(gibibytes: str) -> int:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?(g|gb|gib)?", gibibytes.strip().lower())
    if not (found and float(found[1])):
        raise AnycardError(f"--memory cannot be '{gibibytes}'", "Give it in GiB, such as 12.")
    return math.ceil(float(found[1]) * GIB)


def _typed(args: argparse.Namespace, name: str) -> str | None:
    text: str | None = getattr(args, name.replace("-", "_"))
    return text


def _options(args: argparse.Namespace) -> list[str]:
    return [
        *(f"--{name}={text}" for name in PASSED_ON if (text := _typed(args, name)) is not None),
        *(f"--card={card}" for card in args.card),
        *(f"--allowed-origins={origin}" for origin in args.allowed_origins),
        *(["--no-sleep"] if args.no_sleep else []),
    ]
