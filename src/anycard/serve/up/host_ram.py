"""The RAM that a server may fill with experts, and what its container needs for them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from anycard.check.memory import GIB
from anycard.check.offload import SYSTEM_RESERVE
from anycard.check.settings import this_host_bytes
from anycard.check.verdict import Verdict
from anycard.findings import Finding
from anycard.hardware import machine
from anycard.hardware.containers import ContainerRuntime
from anycard.serve.servers.records import Record


def available(given: int | None, engine: ContainerRuntime | None, others: Sequence[Record]) -> int:
    """`given` is --ram. What other servers' experts hold is taken off."""
    total = given or (engine and engine.memory_bytes) or this_host_bytes()
    # Each record counts the system's reserve, which is needed only once.
    held = sum(other.host_bytes - SYSTEM_RESERVE for other in others if other.host_bytes)
    return max(total - held, 1)


def findings(
    verdict: Verdict, engine: ContainerRuntime | None, others: Sequence[Record], root: Path
) -> Iterator[Finding]:
    """Where more RAM can be had, if the model is short of it or will squeeze other programs."""
    if verdict.lacks_ram:
        if holders := ", ".join(other.name for other in others if other.host_bytes):
            message = f"the experts of {holders} hold some of the RAM"
            yield Finding("oom", message, "Run `anycard down NAME` to free it.", "note")
        if machine.is_wsl(root):
            fix = "Raise `memory` in Windows' .wslconfig, then run `wsl --shutdown`."
            yield Finding("oom", "WSL2 gets half of the machine's RAM by default", fix, "note")
        elif engine and engine.desktop:
            fix = "Raise its memory limit, under Settings and Resources."
            yield Finding("oom", "Docker Desktop's VM has only part of the RAM", fix, "note")
        return
    free = machine.memory_bytes(root, "MemAvailable")
    if verdict.ok and verdict.is_split and free is not None and free < verdict.host_bytes:
        sizes = f"{verdict.host_bytes / GIB:.1f} GiB of RAM, and {free / GIB:.1f} are free now"
        fix = "Close other programs, or the system may swap them out or end one."
        yield Finding("oom", f"the weights take {sizes}", fix, "warning")


def may_lock(engine: ContainerRuntime | None, root: Path = Path("/")) -> bool:
    """Whether the limit on locked memory can be lifted. Asking in vain stops the container."""
    return not (engine and engine.rootless) and not machine.in_user_namespace(root)


def reservation(size: int, engine: ContainerRuntime | None) -> dict[str, Any]:
    """Compose's setting with which the kernel reclaims others' memory before this container's.

    It is no limit, which could only end a load early.
    """
    if not size or (engine and engine.info.get("MemoryLimit") is False):
        return {}
    # Compose refuses `mem_reservation` beside the reservation of NVIDIA's cards.
    return {"deploy": {"resources": {"reservations": {"memory": f"{(size >> 20) + 1}m"}}}}
