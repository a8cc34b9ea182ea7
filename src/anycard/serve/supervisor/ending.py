"""Ends processes that may hold a card, and gives them the chance to release it first."""

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

GRACE_S = 10
LEFTOVER_S = 30
SHARED_MEMORY = Path("/dev/shm")


def end(pids: Iterable[int]) -> None:
    """Send SIGTERM, and SIGKILL to those that are still running after GRACE_S.

    A killed worker leaves oneCCL's and Level Zero's resources behind, and the next start on that
    card can hang on them. No process is reaped here, so its parent still learns its status.
    """
    processes = []
    for pid in pids:
        with suppress(psutil.Error):
            processes.append(psutil.Process(pid))
    _send(processes, signal.SIGTERM)
    _send(processes, signal.SIGCONT)  # A stopped process handles no signal until it continues.
    deadline = time.monotonic() + GRACE_S
    while (processes := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    _send(processes, signal.SIGKILL)


def end_session(leader: int) -> None:
    """End what is left of an engine. A worker that stayed would keep the card's memory."""
    end(one.pid for one in _in_session(leader) if not is_resource_tracker(one))
    deadline = time.monotonic() + LEFTOVER_S
    while (left := _in_session(leader)) and time.monotonic() < deadline:
        for member in left:
            with suppress(psutil.Error):
                is_tracker = is_resource_tracker(member)
                member.send_signal(signal.SIGCONT if is_tracker else signal.SIGKILL)
        time.sleep(0.1)
    remove_openmp_files()


def remove_openmp_files() -> None:
    """LLVM's OpenMP keeps a file in memory for each process. One that is killed or forked leaves it."""
    for file in SHARED_MEMORY.glob(f"__KMP_REGISTERED_LIB_*_{os.getuid()}"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(file.name.split("_")[-2])):
                file.unlink()


def _in_session(leader: int) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getsid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def is_resource_tracker(process: psutil.Process) -> bool:
    """Python's resource tracker must outlive the others, to free their shared memory."""
    with suppress(psutil.Error):
        return "resource_tracker" in " ".join(process.cmdline())
    return False


def _send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
