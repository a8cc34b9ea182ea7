"""The files, variables and command that start a decided server."""

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import constants

from anycard import cache, resources
from anycard.build.images import dotenv
from anycard.hardware import containers
from anycard.hardware.containers import ContainerRuntime
from anycard.importing import secrets
from anycard.profile import flags
from anycard.profile.profiles import Profile
from anycard.profile.writer import to_yaml
from anycard.secrets import credentials
from anycard.serve import devices
from anycard.serve.servers import container, records
from anycard.serve.up import mounts
from anycard.serve.up.decision import Decision

PROFILE_NAME = "up"
HUB_MOUNT = "/hub"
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


def hub_cache() -> Path:
    return Path(constants.HF_HUB_CACHE).absolute()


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
    record, profile = decision.record, _to_run(decision, commit)
    folder = records.folder(record.name)
    home, caches = Path(constants.HF_HOME).absolute(), container_caches(image)
    variables = dotenv.host_values(image) | {
        "CONTAINER_ENGINE": engine.name.lower() if engine else "docker",
        "PROFILE": PROFILE_NAME,
        "PROFILES": str(folder / "profiles"),
        "PORT": str(record.port),
        "BIND": f"[{record.host}]" if ":" in record.host else record.host,
        "MODELS": str(home),
        "RESTART": "unless-stopped",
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
        folder / "profiles" / f"{PROFILE_NAME}.yaml": profile_text(profile, record.target),
        folder / "compose.yaml": _override(decision, profile, home, caches, engine),
    }
    hidden = secrets_of(profile)
    for name in credentials.NAMES:
        if file := os.environ.get(variable := credentials.file_variable(name)):
            # Mounted as a secret, so that `docker inspect` does not show it.
            variables[variable], hidden[name] = str(Path(file).expanduser().absolute()), ""
    if offline := _offline(profile):
        hidden["HF_TOKEN"] = ""  # It has no use there, and `docker inspect` would show it.
    return Invocation(files, variables | offline, command, hidden, (home, hub_cache(), caches))


def _override(
    decision: Decision, profile: Profile, home: Path, caches: Path, engine: ContainerRuntime | None
) -> str:
    record = decision.record
    environment: dict[str, str | None] = {**decision.mask, **dict.fromkeys(secrets_of(profile))}
    volumes = [_bind(caches, "/cache")]
    if hub_cache().resolve() != home.resolve() / "hub":
        volumes.append(_bind(hub_cache(), HUB_MOUNT))
        environment["HF_HUB_CACHE"] = HUB_MOUNT
    for inside, outside in mounts.needed(profile).items():
        volumes.append(_bind(outside, str(inside)) | {"read_only": True})
    service = {
        "labels": {container.LABEL: record.to_json()},
        "environment": environment,
        "volumes": volumes,
    }
    service = {key: value for key, value in service.items() if value}
    if record.target == "xpu" and len(decision.seats) > 1:
        service |= _addition("several-arcs")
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
    return {} if mounts.needs_hub(profile) else {"HF_HUB_OFFLINE": "1"}


def secrets_of(profile: Profile) -> dict[str, str]:
    return secrets.variables_of(profile)
