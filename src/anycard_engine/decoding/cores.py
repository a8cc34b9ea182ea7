"""Which cores compute, and in what order. The first also runs the Python between two steps."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

CPUS = Path("/sys/devices/system/cpu")


def fastest_first(cores: Sequence[Any], root: Path = CPUS) -> list[Any]:
    """Orders vLLM's list of cores, from whose end it takes those that it leaves to the server.

    Efficiency cores stay, since a faster thread takes over the work that a slower one has left.
    A laptop's low-power cores go: they lie outside the shared cache, and every barrier would wait.
    """
    cached = [core for core in cores if (root / f"cpu{core.id}/cache/index3").is_dir()]

    def rank(core: Any) -> tuple[int, int]:
        file = root / f"cpu{core.id}/cpufreq/cpuinfo_max_freq"
        top = file.read_text().strip() if file.is_file() else ""
        return -int(top) if top.isdecimal() else 0, core.id

    return sorted(cached or cores, key=rank)


def leave_the_first_to_the_engine() -> None:
    """Moves this server's threads off that core, where each token would hold up the next step.

    Linux tends to wake the server on the core that sent it the token. On any other, its work
    overlaps with the engine's Python.
    """
    server = psutil.Process()
    others = os.sched_getaffinity(0)
    for child in server.children(recursive=True):
        with suppress(OSError):
            if len(bound := os.sched_getaffinity(child.pid)) == 1:
                others -= bound
    if not others or others == os.sched_getaffinity(0):
        return
    for thread in server.threads():
        with suppress(OSError):  # It has ended meanwhile.
            os.sched_setaffinity(thread.id, others)
