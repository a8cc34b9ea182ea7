"""The files, variables and command that start a decided server."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import constants

from anycard import cache, resources
from anycard.build.images import dotenv
from anycard.checkpoint.hub_cache import root as hub_cache
from anycard.hardware import containers
from anycard.hardware.containers import ContainerRuntime
from anycard.importing import secrets
from anycard.profile import flags
from anycard.profile.profiles import Profile
from anycard.profile.writer import to_yaml
from anycard.secrets import credentials
from anycard.serve import devices
from anycard.serve.servers import container, records
from anycard.serve.servers.records import Record
from anycard.serve.up import host_ram, mounts
from anycard.serve.up.decision import Decision

PROFILE_NAME = "up"
HUB_MOUNT = "/hub"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
# `up` applies these itself, on the host. Passed on, they would mean something else in a container.
SETTLED_OPTIONS = ("host", "port", "device-ids", "download-dir")
SETTLED_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", *(n for m in devices.MASKS.values() for n in m))
SETTLED_VARIABLES += tuple(map(credentials.file_variable, credentials.NAMES))


@dataclass(frozen=True)
class Invocation:
    files: Mapping[Path, str]
    variables: Mapping[str, str]
    command: list[str]
    secrets: Mapping[str, str]  # Passed in the environment, and never written or shown.
    folders: tuple[Path, ...] = ()  # We make these, since Docker would make them owned by root.

    def write(self) -> None:
        for folder in (*self.folders, *(path.parent for path in self.files)):
            folder.mkdir(parents=True, exist_ok=True)
        for path, text in self.files.items():
            if secrets.is_in(text, ()):  # A secret in an option has to stay in the file.
                path.touch(0o600)
                path.chmod(0o600)
            path.write_text(text, encoding="utf-8")

    def environment(self) -> dict[str, str]:
        return {**os.environ, **self.variables, **self.secrets}

    def __str__(self) -> str:
        words = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        files = [f"# {path}\n{text}" for path, text in self.files.items()]
        return "\n".join([*files, " ".join([*words, shlex.join(self.command)])])


@dataclass(frozen=True)
class Service:
    """What a container is to run."""

    record: Record
    profiles: Mapping[str, Profile]  # By name.
    mounts: Mapping[Path, Path]  # Each path in the container, with the host's. They are read-only.
    environment: Mapping[str, str] = field(default_factory=dict)
    cards: int = 0
    is_offline: bool = True
    command: Sequence[str] = ()  # In place of the image's own.
    restart: str = "unless-stopped"

    @property
    def secrets(self) -> dict[str, str]:
        return {n: text for one in self.profiles.values() for n, text in secrets_of(one).items()}


def profile_text(profile: Profile, target: str) -> str:
    hidden = secrets_of(profile)
    fields = {
        "model": profile.model,
        "revision": profile.revision,
        "target": target,
        "args": flags.natural(profile.args),
        "env": {name: value for name, value in profile.env.items() if name not in hidden},
    }
    return to_yaml({key: value for key, value in fields.items() if value})


def container_caches(image: str) -> Path:
    return cache.root() / "containers" / image


def native(decision: Decision, commit: str | None) -> Invocation:
    record, profile = decision.record, _to_run(decision, commit)
    file = records.folder(record.name) / f"{PROFILE_NAME}.yaml"
    place = ["--host", record.host, "--port", str(record.port)]
    return Invocation(
        {file: profile_text(profile, record.target)},
        _offline(profile),
        [sys.executable, "-P", "-m", "anycard", "serve", str(file), *place],
        secrets_of(profile),
    )


def composed(
    decision: Decision, commit: str | None, image: str, engine: ContainerRuntime | None
) -> Invocation:
    profile = _to_run(decision, commit)
    service = Service(
        record=decision.record,
        profiles={PROFILE_NAME: profile},
        mounts=mounts.needed(profile),
        environment=decision.mask,
        cards=len(decision.seats),
        is_offline=not mounts.needs_hub(profile),
    )
    return of_service(service, image, engine)


def of_service(service: Service, image: str, engine: ContainerRuntime | None) -> Invocation:
    record = service.record
    folder = records.folder(record.name)
    home, caches = Path(constants.HF_HOME).absolute(), container_caches(image)
    variables = dotenv.host_values(image) | {
        "CONTAINER_ENGINE": engine.name.lower() if engine else "docker",
        "PROFILE": PROFILE_NAME,
        "PROFILES": str(folder / "profiles"),
        "PORT": str(record.port),
        "BIND": f"[{record.host}]" if ":" in record.host else record.host,
        "MODELS": str(home),
        "RESTART": service.restart,
        # Run as the user who owns the cache. In a rootless container, that user is root.
        "RUN_AS": "0:0" if engine and engine.rootless else f"{os.getuid()}:{os.getgid()}",
    }
    command = [
        *containers.compose_command(),
        *("--project-name", container.project(record.name), "--env-file", os.devnull),
        *("--file", str(resources.COMPOSE_FILE), "--file", str(folder / "compose.yaml")),
        *("up", "--detach"),
    ]
    files = {
        folder / "profiles" / f"{name}.yaml": profile_text(profile, record.target)
        for name, profile in service.profiles.items()
    }
    files[folder / "compose.yaml"] = _override(service, home, caches, engine)
    hidden = service.secrets
    for name in credentials.NAMES:
        if file := os.environ.get(variable := credentials.file_variable(name)):
            # Mounted as a secret, so that `docker inspect` does not show it.
            variables[variable], hidden[name] = str(Path(file).expanduser().absolute()), ""
    if service.is_offline:
        variables |= OFFLINE
        hidden["HF_TOKEN"] = ""  # It has no use there, and `docker inspect` would show it.
    folders = (home, hub_cache(), caches, folder / "profiles")
    return Invocation(files, variables, command, hidden, folders)


def _override(given: Service, home: Path, caches: Path, engine: ContainerRuntime | None) -> str:
    record = given.record
    environment: dict[str, str | None] = {**given.environment, **dict.fromkeys(given.secrets)}
    volumes = [_bind(caches, "/cache")]
    if hub_cache().resolve() != home.resolve() / "hub":
        volumes.append(_bind(hub_cache(), HUB_MOUNT))
        environment["HF_HUB_CACHE"] = HUB_MOUNT
    for inside, outside in given.mounts.items():
        volumes.append(_bind(outside, str(inside)) | {"read_only": True})
    service = {
        "labels": {container.LABEL: record.to_json()},
        "command": list(given.command),
        "environment": environment,
        "volumes": volumes,
    }
    service = {key: value for key, value in service.items() if value}
    if record.target == "xpu" and given.cards > 1:
        service |= _addition("several-arcs")
    # A router plans its models as they are asked for, and any of them may be split.
    may_split = record.host_bytes or (record.is_router and record.target != "cpu")
    if may_split and host_ram.may_lock(engine):
        service |= _addition("host-experts")
    service |= host_ram.reservation(record.host_bytes, engine)
    if engine and engine.selinux:
        service |= _addition("selinux")
    text = to_yaml({"services": {"server": service}})
    return text.replace("$", "$$")  # Compose would expand it.


def _addition(name: str) -> dict[str, Any]:
    """The settings of a file that users of plain compose add with -f."""
    file = resources.COMPOSE_FILE.parent / "compose" / f"{name}.yaml"
    return dict(yaml.safe_load(file.read_bytes())["services"]["server"])


def _bind(source: Path, target: str) -> dict[str, Any]:
    """A bind mount. Without create_host_path, compose uses an API that allows a colon in paths."""
    bind = {"create_host_path": False}
    return {"type": "bind", "source": str(source), "target": target, "bind": bind}


def _to_run(decision: Decision, commit: str | None) -> Profile:
    """The profile, pinned to the downloaded commit so that a restart serves the same weights."""
    # Offline, vLLM would label its metrics with the snapshot's path.
    name = decision.profile.args.get("served-model-name", (decision.record.served_as,))
    profile = replace(decision.profile, args=decision.profile.args | {"served-model-name": name})
    subject = decision.subject
    if subject.is_gguf and subject.folder and not subject.repository:
        # A container has no Ollama store, and gets only this file and its parts.
        profile = replace(profile, model=os.path.abspath(subject.folder / subject.shards[0]))  # noqa: PTH100
    return replace(
        profile,
        revision=commit or profile.revision,
        args={name: value for name, value in profile.args.items() if name not in SETTLED_OPTIONS},
        env={name: value for name, value in profile.env.items() if name not in SETTLED_VARIABLES},
    )


def _offline(profile: Profile) -> dict[str, str]:
    """The model is downloaded already, and a start after a reboot must not wait for the network."""
    return {} if mounts.needs_hub(profile) else OFFLINE


def secrets_of(profile: Profile) -> dict[str, str]:
    return secrets.variables_of(profile)
