"""Turns a request into everything that is to be run, without changing anything."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from anycard.check import purpose, verdict
from anycard.check.verdict import QuantFit
from anycard.checkpoint import storage
from anycard.checkpoint.gguf import naming
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import catalog, collectives, detect, doctor, drivers, sizes
from anycard.hardware.containers import ContainerRuntime
from anycard.profile import exposure
from anycard.profile.profiles import Profile
from anycard.serve import devices
from anycard.serve.devices import Device
from anycard.serve.servers import records
from anycard.serve.servers.records import Record
from anycard.serve.supervisor import restarts
from anycard.serve.up import drafting, host_ram, mounts, parsers, sizing, sources, tasks
from anycard.serve.up.request import Request

LOOPBACK = "127.0.0.1"


class Refused(Exception):
    """This machine cannot serve the model now. `up` exits with 1, and not with 2 for bad input."""

    def __init__(self, *findings: Finding) -> None:
        self.findings = findings


@dataclass(frozen=True)
class Decision:
    record: Record
    profile: Profile  # The user's, with what we chose.
    subject: Checkpoint
    verdict: verdict.Verdict
    seats: Sequence[Device]  # The devices that it runs on, one for each rank. Empty on the CPU.
    mask: Mapping[str, str]  # The variables that hide every other card.
    findings: Sequence[Finding]  # About the host, and about what we chose.


def decide(
    request: Request,
    profile: Profile,
    platform: str,
    engine: ContainerRuntime | None,
    others: Sequence[Record],
    root: Path,
) -> Decision:
    name = name_of(request, profile)
    address = _address(profile, others)
    adapters = detect.adapters(root)
    available, use_all = _available_devices(request, profile, platform, adapters, others, root)

    gpus = [device.product for device in available]
    ram = request.host_bytes
    if platform != "cpu":
        ram = host_ram.available(ram, engine, others)
    found, quants = sources.checkpoint(profile, gpus, use_all, ram)
    judge = partial(verdict.judge, found, host_bytes=ram)
    size: Callable[[sizing.Args], sizing.Sized]
    if platform == "cpu":
        is_set = bool(sizing.CPU_CACHE_SETTINGS & {*profile.args, *profile.env})
        size = partial(sizing.on_cpu, judge, cache_is_set=is_set)
    else:
        size = partial(sizing.on_cards, judge, gpus, use_all=use_all)
    sized, about_mtp = drafting.with_mtp(size, profile.args)
    used = available[: sized.count]
    cards = [device.card for device in used if device.card]

    args = profile.args | sized.added
    config = verdict.config_of(found, args)
    parser_warnings: list[Finding] = []
    # Some embedders keep the chat template of the model that they were made from.
    if purpose.of(config, args) == "text":
        args |= parsers.flags(config.model_type, found.chat_template or "", args)
        parser_warnings += parsers.warnings(tasks.template(found, args), args)
    is_path = Path(found.name).is_file() if found.is_gguf else Path(found.name).is_dir()
    if found.is_gguf:
        args.setdefault("served-model-name", naming.served_as(profile.model, found.name))
    elif is_path:
        args.setdefault("served-model-name", (profile.model.rstrip("/") or "/",))
    record = Record(
        name=name,
        model=os.path.abspath(found.name) if is_path else found.name,  # noqa: PTH100
        served_as=next(iter(args.get("served-model-name", ())), found.name),  # type: ignore[arg-type]
        chats=bool(found.chat_template or args.get("chat-template")),
        host=address.host,
        port=address.port,
        target=platform,
        cards=[card.index for card in cards if card.index is not None],
        share=devices.share(profile),
        asked=request.digest(profile, platform),
        folder=str(records.folder(name)),
        tasks=tasks.promised(found, args),
        host_bytes=sized.verdict.ram_for_split,
    )
    env = profile.env | collectives.environment(platform, len(used), {**os.environ, **profile.env})
    chosen = replace(profile, model=found.name, revision=found.revision, args=args, env=env)
    return Decision(
        record=record,
        profile=mounts.absolute(chosen),
        subject=found,
        verdict=replace(sized.verdict, quants=quants),
        seats=used,
        mask=devices.mask(used, platform, adapters),
        findings=[
            *(doctor.before_launch(cards, engine, root) if engine else []),
            *([] if request.cards else detect.unknown_memory(cards)),
            *host_ram.findings(sized.verdict, engine, others, root),
            *parser_warnings,
            *about_mtp,
            *_choice_note(quants, found),
        ],
    )


def _choice_note(quants: Sequence[QuantFit], found: Checkpoint) -> list[Finding]:
    if len(quants) < 2 or not any(one.chosen and one.fits for one in quants):
        return []
    message = f"taking {found.name}, the best of {len(quants)} quants that fits"
    return [Finding("quant-chosen", message, "For another, add :TAG to the name.", "note")]


def name_of(request: Request, profile: Profile) -> str:
    if request.name or request.file:
        return records.name_for(request.name or Path(str(request.file)).stem)
    if naming.is_evident(profile.model) and not Path(profile.model).expanduser().is_dir():
        return records.name_for(naming.short(profile.model))
    place, _ = storage.locate(profile.model, None)
    if isinstance(place, Path):
        place = place.absolute()
        in_cache = place.parent.name == "snapshots"
        place = place.parents[1].name.rpartition("--")[2] if in_cache else place.resolve().name
    return records.name_for(place.rpartition("/")[2])


def _available_devices(
    request: Request,
    profile: Profile,
    platform: str,
    adapters: Sequence[detect.Detected],
    others: Sequence[Record],
    root: Path,
) -> tuple[list[Device], bool]:
    """The devices to choose from, and whether the user asked for all of them."""
    needed = sizing.ranks(profile.args)
    if platform == "cpu":
        return [], True
    own = [card for card in adapters if card.target == platform]
    cards = detect.worth_serving(own)
    assumed = list(request.cards)
    if not assumed and not any(card.arch for card in cards):
        assumed = sorted(map(catalog.gpu_named, profile.cards), key=lambda c: c.memory or 0)[:1]
    if request.dry_run and not all(_is_here(card, cards) for card in assumed):
        if len(assumed) == 1:  # One --card stands for as many cards as the profile needs.
            assumed *= needed
        available = [Device(card) for card in assumed]
        chosen: list[Device] | None = available
    else:
        driven = list(filter(drivers.has_driver, cards))
        if cards and not any(card.arch for card in driven):
            raise Refused(*drivers.findings(cards, root))
        if not cards and (refusals := detect.unserved_cards(own)):
            raise Refused(*refusals)
        available = devices.usable(driven, platform, request.cards)
        chosen = devices.pinned(available, profile, platform)
    available = chosen or available
    if needed > len(available):
        raise AnycardError(
            f"the parallel sizes take {needed} cards, and there are {len(available)}",
            f"Set --gpus {len(available)} or fewer.",
        )
    free = devices.free(available, others, devices.share(profile))
    if chosen:
        needed = len(chosen)
    if len(free) < needed:
        holders = ", ".join(record.name for record in others if record.target == platform)
        raise Refused(
            Finding(
                "gpu-memory-not-free",
                f"{len(free)} of {len(available)} cards are free; the rest serve {holders}",
                "Run `anycard down NAME`, or start each with a share: --gpu-memory-utilization 0.45.",
            )
        )
    return free, chosen is not None


def _is_here(wanted: catalog.Gpu, cards: Sequence[detect.Detected]) -> bool:
    """Whether this machine has that card at that size, and not only one with more memory."""
    found = devices.matches(cards, wanted)
    return any(
        sizes.is_about(product.memory, wanted.memory) or product.id == wanted.id
        for _, product in found
    )


def _address(profile: Profile, others: Sequence[Record]) -> restarts.Address:
    host = exposure.address(profile.text("host") or LOOPBACK)
    exposure.require_safe(host)
    holders = {str(record.port): record.name for record in others}
    if port := profile.text("port"):
        if port in holders:
            fix = f"Pick another, or run `anycard down {holders[port]}`."
            raise AnycardError(f"port {port} belongs to {holders[port]}", fix)
        return restarts.free_address(host, port)
    return restarts.first_free(host, [record.port for record in others])
