"""Reads files in /proc and /sys. `root` is "/", or a test's copy of those files."""

import re
from pathlib import Path

# A container's own limit, in the second version of cgroups and in the first.
MEMORY_LIMITS = ("sys/fs/cgroup/memory.max", "sys/fs/cgroup/memory/memory.limit_in_bytes")


def read(path: Path) -> str:
    """Empty if the file is absent or unreadable. Which files exist varies between kernels."""
    try:
        return path.read_text(encoding="utf-8", errors="replace").strip()
    except OSError:
        return ""


def number(path: Path) -> int | None:
    text = read(path)
    return int(text, 0) if re.fullmatch(r"0x[0-9a-f]+|0|[1-9][0-9]*", text) else None


def version(text: str) -> tuple[int, ...]:
    """The first dotted number in `text`; empty if there is none."""
    found = re.search(r"\d+(\.\d+)+", text)
    return tuple(map(int, found[0].split("."))) if found else ()


def kernel(root: Path) -> str:
    return read(root / "proc/sys/kernel/osrelease")


def is_wsl(root: Path) -> bool:
    return "microsoft" in kernel(root).lower()


def in_container(root: Path) -> bool:
    return (root / ".dockerenv").exists() or (root / "run/.containerenv").exists()


def in_user_namespace(root: Path) -> bool:
    """As in an unprivileged LXC container, where not even root can raise a hard limit."""
    return read(root / "proc/self/uid_map").split() not in ([], ["0", "0", "4294967295"])


def within_memory_limit(root: Path, size: int) -> int:
    """`size`, or the memory limit of the container that we are in, if that is less."""
    return min([size, *filter(None, (number(root / file) for file in MEMORY_LIMITS))])


def memory_bytes(root: Path, field: str = "MemTotal") -> int | None:
    found = re.search(rf"^{field}:\s+(\d+) kB", read(root / "proc/meminfo"), re.MULTILINE)
    return int(found[1]) * 1024 if found else None
