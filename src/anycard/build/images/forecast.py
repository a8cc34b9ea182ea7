"""Before an image is built: whether this machine suits it, and how long it will take."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
from rich.console import Console
from rich.prompt import Confirm

from anycard.build.images import preflight
from anycard.build.images.recipe import Recipe
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import detect, drivers, space
from anycard.hardware.detect import GIB
from anycard.process import say

# The memory that one compiler may need, which limits how many run at once.
GIB_PER_JOB = {"cuda": 8, "rocm": 4, "xpu": 12}
# The hours that one compiler needs for one architecture. These are estimates from the number of
# source files. No such build has been timed, so users see a range of up to twice as long.
HOURS_PER_ARCH = {"cuda": 3.0, "rocm": 0.75, "xpu": 8.0}
HOPPER_HOURS = 10.0  # FlashAttention 3, Machete and the other kernels that only sm_90 runs.
DOWNLOAD_MINUTES_PER_GB = 1.33  # At 100 Mbit/s.


@dataclass(frozen=True)
class Cost:
    """What a build costs, apart from compiling GPU kernels."""

    download_gb: float
    install_minutes: int


# The cpu and cuda figures are measured (docs/reference/images.md), and the others are estimates.
# Each GPU image has a minute added, to compile our CPU kernels on two cores.
COSTS = {
    "cpu": Cost(download_gb=2, install_minutes=12),
    "cuda": Cost(download_gb=5, install_minutes=11),
    "rocm": Cost(download_gb=12, install_minutes=11),
    "xpu": Cost(download_gb=5, install_minutes=9),
}
OFFICIAL_IMAGE = Cost(download_gb=12, install_minutes=6)
OFFICIAL_IMAGE_DISK = 50 * GIB
COMPILE_DISK = 35 * GIB  # A toolchain's image, the object files and the compiler's cache.


@dataclass(frozen=True)
class Builder:
    """The machine that the container engine builds on."""

    cores: int
    memory_bytes: int
    storage: Path | None  # None if the images are not on a disk that we can see.


def builder() -> Builder:
    from anycard.hardware import containers  # Images import this module, and have no Docker client.

    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().available
    try:
        engine = containers.connect()
    except containers.NoContainerRuntime:  # Podman builds without its socket.
        rootless = Path.home() / ".local/share/containers"
        return Builder(cores, memory, rootless if os.geteuid() else Path("/var/lib/containers"))
    if engine.desktop:
        return Builder(engine.info["NCPU"], engine.info["MemTotal"], None)
    folder = engine.info.get("DockerRootDir")
    return Builder(cores, memory, Path(folder) if folder else None)


def announce(wanted: Recipe, machine: Builder, root: Path = Path("/")) -> None:
    """Says what the build will cost. If a check fails, a user at a terminal must confirm it.

    A script goes on after the warning, since it may be building for another machine.
    """
    found = [*_card_findings(wanted, root), *_disk_and_memory_findings(wanted, machine)]
    for finding in found:
        label = "note" if finding.severity == "note" else "warning"
        say(f"{label}: {finding.message}. {finding.fix}")
    say(summary(wanted, machine))
    has_errors = any(finding.severity == "error" for finding in found)
    if has_errors and sys.stdin.isatty() and not _agrees():
        raise AnycardError("nothing was built", "The warnings above say what to change.")


def summary(wanted: Recipe, machine: Builder) -> str:
    cost = _cost(wanted)
    minutes = round(cost.install_minutes + cost.download_gb * DOWNLOAD_MINUTES_PER_GB)
    first = f"a first build of anycard:{wanted.target}"
    download = f"downloads about {cost.download_gb:g} GB"
    if wanted.compiles:
        return (
            f"{first} {download} and compiles kernels for {' '.join(wanted.archs)}, which takes "
            f"{compile_time(wanted, machine)} here, {_jobs(wanted, machine)} at a time"
        )
    work = "compiles nothing for the GPU"
    if wanted.target == "cpu":
        work = "compiles the CPU's kernels"
    return f"{first} {download} and {work}, which takes about {minutes} minutes at 100 Mbit/s"


def compile_time(wanted: Recipe, machine: Builder) -> str:
    hours = HOURS_PER_ARCH[wanted.platform] * len(wanted.archs)
    if "sm_90" in wanted.archs:
        hours += HOPPER_HOURS
    hours /= _jobs(wanted, machine)
    if hours < 1:
        minutes = max(10, round(hours * 6) * 10)
        return f"roughly {minutes} to {2 * minutes} minutes"
    return f"roughly {round(hours)} to {round(2 * hours)} hours"


def chosen_jobs() -> int | None:
    text = os.environ.get("JOBS", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise AnycardError(
            f"JOBS cannot be '{text}'", "Set it to a number of compilers, such as 4."
        )
    return int(text) if text else None


def _jobs(wanted: Recipe, machine: Builder) -> int:
    """As `jobs_for` in images/build-env.sh will choose when the compile starts."""
    by_memory = machine.memory_bytes // (GIB_PER_JOB[wanted.platform] * GIB)
    return chosen_jobs() or max(1, min(machine.cores, by_memory))


def _cost(wanted: Recipe) -> Cost:
    return OFFICIAL_IMAGE if wanted.prebuilt else COSTS[wanted.platform]


def _card_findings(wanted: Recipe, root: Path) -> Iterator[Finding]:
    if wanted.target == "cpu":
        return
    refusals = preflight.card_findings(wanted.target, wanted.platform, wanted.archs, root)
    if refusals and not detect.adapters(root):
        message = "this machine has no GPU, so it can build the image and cannot serve with it"
        yield Finding("wrong-platform-build", message, "TARGET=cpu serves here.", "note")
        return
    yield from refusals
    cards = [c for c in detect.cards(root) if c.arch and c.arch.name in wanted.archs]
    yield from drivers.findings(cards, root)
    if wanted.has_stock_kernels:
        yield from drivers.ptx_findings(cards, root)
    own = sorted({card.arch.name for card in cards if card.arch})
    if wanted.compiles and own and len(own) < len(wanted.archs):
        message = f"this machine's cards need only {' '.join(own)}"
        yield Finding("slow-build", message, f"ARCHS={','.join(own)} compiles no more.", "note")


def _disk_and_memory_findings(wanted: Recipe, machine: Builder) -> Iterator[Finding]:
    needed = OFFICIAL_IMAGE_DISK if wanted.prebuilt else space.IMAGES[wanted.platform]
    if wanted.compiles:
        needed += COMPILE_DISK
    if machine.storage and (free := space.free_bytes(machine.storage)) < needed:
        yield Finding(
            "disk-full",
            f"{machine.storage} has {space.size(free)} free, "
            f"and a first build takes about {space.size(needed)}",
            "Free some space; `docker system df` shows what takes it.",
        )
    if wanted.compiles and machine.memory_bytes < GIB_PER_JOB[wanted.platform] * GIB:
        yield Finding(
            "oom",
            f"{space.size(machine.memory_bytes)} of memory is free, "
            f"and one compiler can take {GIB_PER_JOB[wanted.platform]} GiB",
            "Close other programs, or set PREBUILT=1, which compiles nothing for the GPU.",
        )


def _agrees() -> bool:
    try:
        return Confirm.ask("Build it all the same?", default=False, console=Console(stderr=True))
    except EOFError:
        return False
