"""Turns the models that the command line names into files on this machine.

Everything is downloaded here, before the router starts, since its engines run offline.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import huggingface_hub as hf

from anycard.checkpoint import download, hub, hub_cache, library
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import naming, ollama
from anycard.errors import AnycardError
from anycard.profile import options, profiles
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve.router import layouts
from anycard.serve.router.machine import Machine
from anycard.serve.router.offer import Model
from anycard.serve.up import mounts, sources

NAMES = "served-model-name"
# The router has one address and one set of rules for all its models, and chooses their cards.
IGNORED_OPTIONS = (NAMES, "host", "port", "uds", "root-path", "allowed-origins", "device-ids")
IGNORED_VARIABLES = (*layouts.WITHHELD, "HF_HUB_OFFLINE")
REFUSED_OPTIONS = {
    "api-key": f"The router has one key for all its models: set {credentials.KEY}.",
    "allowed-local-media-path": "No request to the router may read a path. Send `data:` URLs.",
    "download-dir": "Set HF_HUB_CACHE for the router instead.",
    **dict.fromkeys(("ssl-certfile", "ssl-keyfile"), "Put a proxy in front of the router."),
    **dict.fromkeys(("grpc", "headless", "nnodes"), "Serve that profile with `anycard serve`."),
}
WITHOUT_WEIGHTS = ("tokenizer", "hf-config-path")  # These options need only a few small files.


class WillNotRun(AnycardError):
    """`check` says no, so the model is not worth its download."""


def models(names: Sequence[str], machine: Machine) -> list[Model]:
    found = [_model(name, machine) for name in dict.fromkeys(name.strip() for name in names)]
    counts = Counter(model.name for model in found)
    if twice := next((name for name, count in counts.items() if count > 1), None):
        fix = f"Give each profile its own {NAMES}."
        raise AnycardError(f"two of the models are called {twice}", fix)
    return found


def _model(typed: str, machine: Machine) -> Model:
    file = profiles.unless_a_model(typed)
    profile = profiles.load(file, machine.platform) if file else Profile(typed, None, {}, {})
    served = profile.args.get(NAMES, ())
    assert isinstance(served, tuple)
    cleaned = mounts.absolute(_cleaned(profile, typed))
    path, exact = _on_disk(cleaned, machine)
    for option, repository in mounts.on_hub(cleaned):
        _fetch_companion(option, repository)
    own = [file.stem] if file else naming.served_as(typed.removeprefix(ollama.SCHEME), exact)
    if path.is_file():
        own = [*own, naming.short(exact)]
    name, *aliases = dict.fromkeys((*served, *own, typed, profile.model, exact))
    files = [path] if path.is_file() else [one for one in path.glob("*") if one.is_file()]
    return Model(
        name=name,
        profile=replace(cleaned, model=str(path), revision=None),
        size_bytes=sum(one.stat().st_size for one in files),
        modified=max(map(hub_cache.modified, (path, *files))),
        aliases=tuple(aliases),
        adapters=tuple(map(_adapter_name, profile.args.get("lora-modules", ()))),  # type: ignore[arg-type]
    )


def _cleaned(profile: Profile, typed: str) -> Profile:
    for option, fix in REFUSED_OPTIONS.items():
        if profile.args.get(option) not in (None, False, "", "1"):
            raise AnycardError(f"{typed} sets {option}, which the router cannot honour", fix)
    # Serving without the key that a profile asks for would leave its model open.
    if profile.env.get(credentials.KEY) not in (None, os.environ.get(credentials.KEY)) or (
        credentials.file_variable(credentials.KEY) in profile.env
    ):
        raise AnycardError(f"{typed} has a key of its own", REFUSED_OPTIONS["api-key"])
    return replace(
        profile,
        args={name: value for name, value in profile.args.items() if name not in IGNORED_OPTIONS},
        env={name: value for name, value in profile.env.items() if name not in IGNORED_VARIABLES},
    )


def _on_disk(profile: Profile, machine: Machine) -> tuple[Path, str]:
    """The model's folder or first GGUF file, and its exact name. A copy at hand needs no network."""
    is_path = os.path.exists(profile.model)  # noqa: PTH110 (Path raises on a long name)
    at_hand = [] if is_path else library.matching(profile.model, library.entries())
    if len(at_hand) == 1 and profile.revision in (None, "main", at_hand[0].revision):
        return at_hand[0].path, at_hand[0].name
    gpus = [device.product for device in machine.devices if machine.platform != "cpu"]
    try:
        found, _ = sources.checkpoint(profile, gpus, False, machine.host_bytes)
    except Unreadable:
        if not is_path:
            raise
        return Path(profile.model), profile.model  # Its clients are told what is wrong with it.
    folder = found.folder
    if files := sources.to_download(profile, found):
        if files.missing_bytes:
            _require_runnable(replace(profile, model=found.name, revision=found.revision), machine)
        files.require_room()
        download.fetch(files)
        folder = files.snapshot
    assert folder
    return (folder / found.shards[0] if found.is_gguf else folder).absolute(), found.name


def _require_runnable(profile: Profile, machine: Machine) -> None:
    try:
        layouts.plan(Model(profile.model, profile, size_bytes=0, modified=0), machine)
    except AnycardError as error:
        cause = f"{profile.model} will not run here, so it was not downloaded: {error.cause}"
        raise WillNotRun(cause, error.fix, error.code) from None


def _fetch_companion(option: str, repository: str) -> None:
    """A drafter, an adapter or a tokenizer. With no network, an earlier download is used."""
    patterns = [f"*{suffix}" for suffix in download.SMALL] if option in WITHOUT_WEIGHTS else None
    try:
        hf.snapshot_download(repository, allow_patterns=patterns)
    except hub.failures() as error:
        raise hub.error_for(error, repository, None) from None


def _adapter_name(value: str) -> str:
    """vLLM takes NAME=PATH, or a JSON object."""
    given = options.from_json(value)
    return str(given.get("name")) if isinstance(given, dict) else value.partition("=")[0]
