"""Connects to Docker or Podman, and checks that it can give a container the GPUs."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import docker
from docker.errors import DockerException

from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import machine
from anycard.hardware.detect import Detected
from anycard.process import run

TIMEOUT_S = 20
ZSTD_LAYERS = (23,)  # The first Docker version that unpacks layers compressed with zstd.
NVIDIA_HOOKS = ("usr/bin", "usr/local/bin", "usr/local/nvidia/toolkit")
CDI_FOLDERS = ("etc/cdi", "var/run/cdi")


class NoContainerRuntime(AnycardError):
    """Neither Docker nor Podman is installed, running and accessible to this user."""


@dataclass(frozen=True)
class ContainerRuntime:
    client: docker.DockerClient
    info: dict[str, Any]
    name: str
    version: str

    @property
    def rootless(self) -> bool:
        return any("rootless" in option for option in self.info.get("SecurityOptions") or ())

    @property
    def selinux(self) -> bool:
        return any("name=selinux" in option for option in self.info.get("SecurityOptions") or ())

    @property
    def desktop(self) -> bool:
        return "Docker Desktop" in self.info.get("OperatingSystem", "")

    @property
    def memory_bytes(self) -> int | None:
        """Of the machine that runs the containers, which for Docker Desktop is a smaller VM."""
        return self.info.get("MemTotal") or None


def connect() -> ContainerRuntime:
    """The runtime that `docker` would use: DOCKER_HOST's, else the current context's."""
    try:
        client = docker.from_env(timeout=TIMEOUT_S)
        version, info = client.version(), client.info()
    except (DockerException, OSError) as error:  # The library's HTTP errors are OSErrors.
        raise _why_not(error) from None
    podman = any("Podman" in part["Name"] for part in version.get("Components") or ())
    return ContainerRuntime(client, info, "Podman" if podman else "Docker", version["Version"])


def _why_not(error: Exception) -> NoContainerRuntime:
    if "PermissionError" in str(error):  # The library passes on only the text of the cause.
        return NoContainerRuntime(
            "this user may not use the container engine",
            "Run `sudo usermod -aG docker $USER`, and log in again.",
        )
    if os.environ.get("DOCKER_HOST"):
        return NoContainerRuntime(
            "no container engine answers at DOCKER_HOST", "Start it, or unset that."
        )
    if shutil.which("podman"):
        return NoContainerRuntime(
            "Podman's socket is not in use",
            "Run `systemctl --user enable --now podman.socket` and "
            "`export DOCKER_HOST=unix://$XDG_RUNTIME_DIR/podman/podman.sock`.",
        )
    if shutil.which("docker"):
        return NoContainerRuntime(
            "Docker is not running", "Run `sudo systemctl enable --now docker`."
        )
    return NoContainerRuntime(
        "no container engine is installed",
        "Install Docker. Ubuntu: `sudo apt install docker.io docker-buildx docker-compose-v2`.",
    )


@contextmanager
def failures() -> Iterator[None]:
    """Turns an exception from the Docker client into an AnycardError."""
    try:
        yield
    except (DockerException, OSError) as error:
        reason = getattr(error, "explanation", None) or type(error).__name__
        raise AnycardError(
            f"the container engine failed: {reason}", "`anycard doctor` checks it."
        ) from None


def compose_command() -> tuple[str, ...]:
    return (
        "podman" if shutil.which("podman") and not shutil.which("docker") else "docker",
        "compose",
    )


def findings(
    engine: ContainerRuntime, cards: Sequence[Detected], root: Path = Path("/")
) -> list[Finding]:
    found = []
    try:
        run([*compose_command(), "version"], fix="")
    except AnycardError:
        fix = "Install the Compose plugin. Ubuntu: `sudo apt install docker-compose-v2`."
        found.append(Finding("container-engine", "`docker compose` does not run", fix))
    targets = {card.target for card in cards if card.arch}
    if targets and engine.desktop and not machine.is_wsl(root):
        message = "Docker Desktop runs in a virtual machine that has no cards"
        fix = "Install Docker Engine, and run `docker context use default`."
        found.append(Finding("container-engine", message, fix))
    elif "cuda" in targets and not engine.desktop:
        found += _nvidia_toolkit(engine, root)
    if (
        "rocm" in targets
        and engine.name == "Docker"
        and machine.version(engine.version) < ZSTD_LAYERS
    ):
        message = f"Docker {engine.version} cannot unpack the zstd layers of ROCm's base image"
        found.append(Finding("container-engine", message, "Install Docker 23 or later."))
    return found


def _nvidia_toolkit(engine: ContainerRuntime, root: Path) -> list[Finding]:
    hook = any(
        (root / folder / "nvidia-container-runtime-hook").exists() for folder in NVIDIA_HOOKS
    )
    specs = [file for folder in CDI_FOLDERS for file in (root / folder).glob("*")]
    cdi = any("nvidia.com/gpu" in machine.read(file) for file in specs)
    if engine.name == "Podman":
        works, then = cdi, "sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
    else:
        works = hook or "nvidia" in (engine.info.get("Runtimes") or {})
        then = "sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"
    message = f"{engine.name} has no NVIDIA Container Toolkit to hand over the cards"
    fix = f"Install nvidia-container-toolkit from NVIDIA's repository, then run `{then}`."
    return [] if works else [Finding("device-access", message, fix)]
