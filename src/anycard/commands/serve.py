"""`anycard serve [PROFILE|MODEL] [vLLM's flags]`"""

import argparse
import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from anycard.build import installed
from anycard.build.images import manifest, preflight
from anycard.check.settings import whole
from anycard.checkpoint import hub, hub_cache, reader, storage
from anycard.checkpoint.gguf import naming
from anycard.checkpoint.gguf.places import Source
from anycard.hardware import collectives, isa
from anycard.process import say
from anycard.profile import exposure, flags, profiles
from anycard.secrets import credentials
from anycard.serve import limits, nodes, source, split, visibility
from anycard.serve.servers import foreground
from anycard.serve.supervisor import log_file, restarts
from anycard.serve.up import sizing
from anycard.serve.up.request import NOT_PLAIN_HTTP

USAGE = "%(prog)s [PROFILE|MODEL] [options] [vLLM's flags]"
EPILOG = f"""PROFILE is a profile's name or YAML file (default: $PROFILE, else {profiles.DEFAULT}).
MODEL is a hub name, a hub URL, a folder or a GGUF model. vLLM's own flags, such as
--max-model-len 8k, win over the profile. Unlike `up`, `serve` chooses none for you,
except that on a GPU it puts experts in RAM if a MoE model's weights cannot fit."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args = _parse(parser, argv)

    # Everything that can be refused is checked before the build and the download, which are slow.
    image = manifest.read()
    if image:
        preflight.require_card(image)
    else:
        isa.current()  # Raises if this CPU is not supported.
    platform = image.platform if image else "cpu"
    profile = source.load(args.profile, platform)
    revision = args.flags.pop("revision", profile.revision)
    profile = replace(profile, revision=revision, args=profile.args | args.flags)
    show_steps = args.steps or (not (args.verbose or image) and os.isatty(1) and os.isatty(2))
    if profile.target not in (None, platform):
        say(
            f"warning: this profile was written for TARGET={profile.target}, and this is {platform}"
        )
    if args.shutdown_timeout:
        profile = profile.with_args(**{"shutdown-timeout": args.shutdown_timeout})
    drain_s = limits.drain_s(profile)
    node = nodes.place(
        profile.with_args(**{"shutdown-timeout": str(drain_s)}), args.node_rank, args.head
    )
    os.environ.update(node.profile.env)
    if image:
        os.environ.update(card_settings(image, node.profile))
    credentials.load()  # Again, since the profile's `env` may name a secret's file.
    limits.read(os.environ)
    host = args.host or profile.text("host") or "127.0.0.1"
    address = restarts.Address(host, 0)
    if not node.head:
        if not profile.args.get("uds"):
            exposure.require_safe(host)
        address = restarts.free_address(host, args.port or profile.text("port") or "8000")
    profile = node.profile.with_args(host=address.host, port=str(address.port))
    if gguf := naming.find(profile.model, profile.revision, profile.text("download-dir")):
        profile = _with_local_file(split.added(profile, platform, gguf), gguf)
    else:
        profile = located(profile)
        is_online = hub.check_model(profile.model, profile.revision, profile.text("download-dir"))
        profile = split.added(profile, platform)
        if not is_online:
            os.environ["HF_HUB_OFFLINE"] = "1"
        elif show_steps:
            _download(profile)

    built = installed.current()
    command = built.vllm_command(profile.serve_arguments())
    env = built.environment(os.environ)
    if show_steps and not env.get(log_file.VARIABLE):
        env |= _log_setting(address.port)
    is_plain_http = not (node.head or any(map(profile.args.get, NOT_PLAIN_HTTP)))
    with foreground.listed(address.url) if is_plain_http and not image else nullcontext():
        return restarts.run(command, env, address, drain_s, node.head, show_steps=show_steps)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.usage, parser.epilog = USAGE, EPILOG
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", help="the port to listen on (default: 8000)")
    parser.add_argument(
        "--shutdown-timeout",
        metavar="S",
        help="on a stop, wait this many seconds for running requests to finish "
        f"(default: the profile's, else {limits.DRAIN_S})",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add(
        "-v",
        "--verbose",
        action="store_true",
        help="print vLLM's whole log, as is the default in a container, a pipe or a file",
    )
    add(
        "--steps",
        action="store_true",
        help="print only steps, warnings and errors, as is the default on a terminal",
    )
    add = parser.add_argument_group(
        "several machines (for a profile that sets nnodes)"
    ).add_argument
    add(
        "--node-rank",
        metavar="N",
        default=os.environ.get("NODE_RANK"),
        help="this machine's number, from 0 (default: $NODE_RANK)",
    )
    add(
        "--head",
        metavar="HOST",
        default=os.environ.get("HEAD"),
        help="the address of machine 0 (default: $HEAD)",
    )
    args, rest = parser.parse_known_args(argv)
    names, args.flags = flags.parse(rest)
    if "model" in args.flags:
        names.append(str(args.flags.pop("model")))
    if len(names) > 1:
        parser.error(f"name one profile or model, not {len(names)}")
    args.profile = names[0] if names else os.environ.get("PROFILE") or profiles.DEFAULT
    return args


def _log_setting(port: int) -> dict[str, str]:
    """Names a file for the log that is not shown. If none can be written, the log is shown."""
    file = foreground.log_file(port)
    try:
        log_file.begin_anew(file)
    except OSError as error:
        say(f"warning: cannot write {file} ({error.strerror}), so the log is printed here")
        return {}
    say(f"vLLM's log goes to {file}; --verbose, or VERBOSE=1 for make, prints it")
    return {log_file.VARIABLE: str(file)}


def _download(profile: profiles.Profile) -> None:
    """vLLM would download the weights itself, but it shows no progress."""
    folder = profile.text("download-dir")
    is_usual = profile.text("load-format") in (None, "auto", "safetensors")
    if is_usual and not Path(profile.model).is_dir():
        from anycard.checkpoint import download

        if not hub.cached_copy(profile.model, profile.revision, folder):
            cache = Path(folder).expanduser() if folder else hub_cache.root()
            download.fetch(download.plan(profile.model, profile.revision, cache))


def _with_local_file(profile: profiles.Profile, gguf: Source) -> profiles.Profile:
    """The quant is downloaded once, here, so that a restart of the engine needs no network."""
    if gguf.folder:
        reader.of_quant(gguf, gguf.only())  # Raises if it is damaged, or not one that we serve.
    file = naming.fetch(gguf, profile.text("download-dir"))
    named = {"served-model-name": naming.served_as(profile.model, gguf.name_of(gguf.only()))}
    return replace(profile, model=str(file), revision=None, args=named | profile.args)


def located(profile: profiles.Profile) -> profiles.Profile:
    """The profile with its model resolved to a folder or a hub name, as `check` resolves it.

    Clients can still ask for a folder by the name that the profile gave.
    """
    place, revision = storage.locate(profile.model, profile.revision)
    if isinstance(place, Path):
        if place == Path(profile.model):
            return profile
        named = {"served-model-name": (profile.model.rstrip("/"),)}
        profile = replace(profile, args=named | profile.args)
    return replace(profile, model=str(place), revision=revision)


def card_settings(
    image: manifest.Manifest, profile: profiles.Profile, root: Path = Path("/")
) -> dict[str, str]:
    """The GPU variables that `up` would set, for a container started by compose or Kubernetes."""
    cards = sizing.ranks(profile.args) // (whole(profile.args, "nnodes") or 1)
    for finding in collectives.findings(image.platform, cards, root):
        say(f"warning: {finding.message}. {finding.fix}")
    # --device-ids indexes the full list of cards, so none may be hidden when it is set.
    mask = {} if profile.text("device-ids") else visibility.mask(image, os.environ, root)
    return {**mask, **collectives.environment(image.platform, cards, os.environ)}
