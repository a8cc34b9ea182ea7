"""Starts a router from the host: in this process or in the background, natively or in a container.

It gets a record like any server of `up`'s, by which `status`, `logs`, `down` and `chat` find it.
"""

import hashlib
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anycard.build import installed
from anycard.build.images import build
from anycard.checkpoint import hub_cache
from anycard.checkpoint.gguf import ollama
from anycard.errors import AnycardError
from anycard.hardware import detect, doctor
from anycard.hardware.containers import ContainerRuntime
from anycard.process import say
from anycard.secrets import credentials
from anycard.serve import devices, signals
from anycard.serve.router import named
from anycard.serve.router.machine import Machine
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings
from anycard.serve.servers import container, records, running
from anycard.serve.servers.container import Container
from anycard.serve.servers.native import Native
from anycard.serve.servers.records import Record
from anycard.serve.servers.running import Server
from anycard.serve.supervisor.restarts import Address
from anycard.serve.up import image, invocation, mounts, waiting

NAME = "router"
RECORDED = "ANYCARD_ROUTER_RECORDED"  # Tells a router in the background that it has a record.
SILENCE_S = 1200
SHOWN_LINES = 20


def live(engine: ContainerRuntime | None) -> list[Record]:
    servers = running.existing(engine)
    return [*records.claims(), *(one.record for one in servers if one.status() != "stopped")]


def digest(names: Sequence[str], settings: Settings, platform: str) -> str:
    asked = (
        list(names),
        replace(settings, port=0),
        platform,
        bool(os.environ.get(credentials.KEY)),
    )
    return hashlib.sha256(repr(asked).encode()).hexdigest()[:16]


def record_for(
    settings: Settings,
    machine: Machine,
    asked: str,
    others: Sequence[Record],
    *,
    is_native: bool = False,
) -> Record:
    # With --native, Docker is not asked, so a router in a container shows only by its files.
    is_in_a_container = is_native and (records.folder(NAME) / "compose.yaml").exists()
    is_taken = is_in_a_container or any(other.name == NAME for other in others)
    name = f"{NAME}-{settings.port}" if is_taken else NAME
    numbers = map(machine.number, range(len(machine.devices)))
    return Record(
        name=name,
        model="",
        served_as="",
        chats=True,
        host=settings.host,
        port=settings.port,
        target=machine.platform,
        cards=[number for number in numbers if number is not None],
        share=1,
        asked=asked,
        folder=str(records.folder(name)),
        is_router=True,
    )


def without_busy_cards(machine: Machine, others: Sequence[Record]) -> Machine:
    """A router takes every card that no other server has, and keeps it while it runs."""
    free = devices.free(machine.devices, others, 1)
    if not free:
        holders = ", ".join(other.name for other in others if other.target == machine.platform)
        raise AnycardError(f"every card serves {holders}", "Run `anycard down NAME` first.")
    places = [place for place, device in enumerate(machine.devices) if device in free]
    return replace(machine, devices=free, capacities=[machine.capacities[at] for at in places])


def adopt(record: Record) -> str | None:
    """Record this process as the router. Returns the name that it must forget when it ends."""
    if os.environ.pop(RECORDED, None):
        return None
    try:
        Native(record).adopt()
    except OSError as error:
        say(f"warning: `anycard status` will not find this router: {error}")
        return None
    return record.name


def in_background(record: Record, arguments: Sequence[str]) -> int:
    installed.current()
    server = Native(record)
    server.stop()  # What is left of one that was stopped by other means.
    place = ["--native", "--host", record.host, "--port", str(record.port)]
    command = [sys.executable, "-P", "-m", "anycard", "router", *place, *arguments]
    server.start(command, {**os.environ, RECORDED: "1"})
    return _wait(server, is_detached=True)


def in_container(
    record: Record,
    models: Sequence[Model],
    machine: Machine,
    options: Sequence[str],
    engine: ContainerRuntime,
    *,
    target: str,
    is_detached: bool,
    root: Path,
) -> int:
    cards = [device.card for device in machine.devices if device.card]
    chosen = image.choose(target, machine.devices if cards else (), engine)
    if not (chosen.to_build or chosen.source):
        cause = f"the image anycard:{chosen.name} is older than the router"
        raise AnycardError(cause, f"Run `anycard image {chosen.name}` first.")
    findings = doctor.before_launch(cards, engine, root)
    findings += image.findings(chosen, machine.devices if cards else (), root)
    for finding in findings:
        say(f"{finding.severity}: {finding.message}. {finding.fix}")
    if any(finding.severity == "error" for finding in findings):
        return 1
    with records.claim(record):
        if chosen.to_build:
            say(f"building anycard:{chosen.name}, which is needed only once")
            build.build_recipe(chosen.to_build)
        given = service(record, models, machine, options, root)
        if not is_detached:
            given = replace(given, restart="no")
        how = invocation.of_service(given, chosen.name, engine)
        server = Container(record, engine)
        try:
            with signals.postponed():
                server.stop()
                how.write()
                container.compose_up(how.command, how.environment())
        except BaseException:
            server.stop()
            raise
    return _wait(server, is_detached)


def service(
    record: Record, models: Sequence[Model], machine: Machine, options: Sequence[str], root: Path
) -> invocation.Service:
    """Each model becomes a profile with its names, and its files are mounted at their own paths."""
    profiles = {
        f"routed-{number}": replace(
            model.profile, args=model.profile.args | {named.NAMES: (model.name, *model.aliases)}
        )
        for number, model in enumerate(models)
    }
    environment = dict(devices.mask(machine.devices, machine.platform, detect.adapters(root)))
    cache = hub_cache.root()
    needed = {at: real for one in profiles.values() for at, real in mounts.needed(one).items()}
    mounted = {at: real for at, real in needed.items() if not at.is_relative_to(cache)}
    if len(mounted) < len(needed):
        mounted[cache] = cache.resolve()
    stores = [store for store in ollama.stores() if os.access(store, os.R_OK | os.X_OK)]
    if stores and not models:
        mounted[stores[0]] = stores[0].resolve()
        environment[ollama.VARIABLE] = str(stores[0])
    return invocation.Service(
        record=record,
        profiles=profiles,
        mounts=mounted,
        environment=environment,
        cards=len(record.cards),
        command=["router", *profiles, "--host", "0.0.0.0", "--port", "8000", *options],
    )


def _wait(server: Server, is_detached: bool) -> int:
    """Until it answers, and unless it `is_detached`, until it or this command is stopped."""
    name = server.record.name
    stays = False
    try:
        if fault := waiting.until_ready(server, SILENCE_S):
            print(server.log(SHOWN_LINES), file=sys.stderr)
            say(f"the router did not start: {fault}")
            return 1
        announce(server.record)
        if stays := is_detached:
            print(f"`anycard logs {name}` shows its log, and `anycard down {name}` stops it.")
            return 0
        with suppress(KeyboardInterrupt):
            for text in server.follow(None):
                print(text, end="", file=sys.stderr, flush=True)
            return 1
        return 0
    finally:
        if not stays:
            with suppress(KeyboardInterrupt), signals.postponed():
                server.stop()


def already_up(record: Record) -> int:
    if running.refuses(record, os.environ.get(credentials.KEY)):
        fix = f"To change it, run `anycard down {record.name}` and then this command again."
        raise AnycardError(f"{record.name} is up already, with another key", fix)
    announce(record)
    return 0


def announce(record: Record) -> None:
    print(f"The router is up at {Address(record.host, record.port).url}", flush=True)
