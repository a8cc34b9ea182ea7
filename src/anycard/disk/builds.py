"""Finds the entries of ANYCARD_CACHE that nothing uses, and removes them.

That folder may hold the user's own files, so only the names that we give are ever looked at.
"""

import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from anycard import cache
from anycard.disk import copies, processes
from anycard.disk.copies import Needs
from anycard.hardware import isa

_EACH_ISA = "|".join(level.name for level in isa.BEST_FIRST)
# The kinds of entry whose current versions `needs.py` can name, and what they are.
ENGINE_KINDS = {
    "vllm": "engine",
    "plugin": "links to a checkout",
    "runtime": "Python and torch",
    "packages|test-packages|triton": "Python packages",
    f"packed|kernels-(?:{_EACH_ISA})": "kernels",
    f"objects-(?:{_EACH_ISA})": "object files",
    "toolchain": "compiler",
    "source|vllm-files": "source",
    "tools": "host tools",
    "completion": "shell completions",
}
# No server needs these, and we cannot tell an old one from a current one.
DEVELOPMENT_KINDS = {
    "cuda-toolkit|hip-compiler|compose|wheel|producer|test-gguf|kit-machine": "for tests",
    r"(?:objects-)?llama-cpp(?:-programs|-scripts|-wrappers|-settings)?|bench-[\w.-]+": "for benchmarks",
}
KINDS = ENGINE_KINDS | DEVELOPMENT_KINDS
NAME = re.compile(r"(?P<entry>(?P<kind>.+)-[0-9a-f]{16})(?P<suffix>\.partial|\.log)?")
# These variables name a folder that the process was in, or the command that came before it.
STALE_VARIABLES = ("OLDPWD", "_")


@dataclass(frozen=True)
class Unused:
    path: Path
    what: str
    size_bytes: int


def unused(*, everything: bool, on_note: Callable[[str], None]) -> Iterator[Unused]:
    """With `everything`, this includes what is current but needed only to compile or to test."""
    found = [(path, name) for path in sorted(cache.root().glob("*")) if (name := _parsed(path))]
    if not found:
        return
    needs = copies.needs()
    for package in (package for package, known in needs.items() if known is None):
        on_note(f"cannot tell what the anycard in {package} needs, so every engine is kept")
    running = _in_use_by_processes()
    for path, name in found:
        entry, kinds = path.with_name(name["entry"]), _kinds(name["kind"])
        if cache.is_locked(entry) or path.name in running:
            continue
        if name["suffix"] == ".partial":
            yield Unused(path, "unfinished build", disk_usage(path))
        elif entry.name not in running and not _is_wanted(entry, kinds, needs, everything):
            yield Unused(path, "log" if name["suffix"] else KINDS[kinds], disk_usage(path))


def remove(path: Path) -> bool:
    """False if a build has taken the entry since. An entry is whole until it is gone."""
    name = NAME.fullmatch(path.name)
    entry = path.with_name(name["entry"]) if name else path
    if cache.is_locked(entry):
        return False
    with cache.locked(entry):
        if path.is_file():
            path.unlink()
        elif path.exists():
            doomed = entry.with_name(f"{entry.name}.partial")
            if path != doomed:
                shutil.rmtree(doomed, ignore_errors=True)
                path.rename(doomed)
            shutil.rmtree(doomed)
    return True


def disk_usage(path: Path) -> int:
    """As `du` counts: the blocks in use, with hard links once and no symlink followed."""
    blocks = {}
    inside = (Path(top, name) for top, folders, files in os.walk(path) for name in folders + files)
    for file in (path, *inside):
        with suppress(OSError):
            stat = file.lstat()
            blocks[stat.st_ino] = stat.st_blocks
    return 512 * sum(blocks.values())


def _parsed(path: Path) -> re.Match[str] | None:
    """None unless we made `path`. A link is the user's way to keep an entry on another disk."""
    name = NAME.fullmatch(path.name)
    if not name or not _kinds(name["kind"]) or path.is_symlink():
        return None
    is_log = name["kind"] == "tools" and path.is_file()
    return name if (is_log if name["suffix"] == ".log" else path.is_dir()) else None


def _kinds(kind: str) -> str:
    """The key of KINDS that covers `kind`, or "" if none does."""
    return next((pattern for pattern in KINDS if re.fullmatch(pattern, kind)), "")


def _is_wanted(
    entry: Path, kinds: str, needs: Mapping[Path, Needs | None], everything: bool
) -> bool:
    if kinds not in ENGINE_KINDS:
        return not everything
    if kinds == "plugin" and copies.is_gone(entry / "anycard"):
        return False
    return any(
        known is None
        or entry.name in known.required
        or (entry.name in known.useful and not everything)
        or (kinds == "tools" and _has_packages(entry, known.tools))
        for known in needs.values()
    )


def _has_packages(venv: Path, pins: Sequence[str]) -> bool:
    """The name of a venv depends on $PYTHON too, so we go by what it holds."""
    installed = {path.stem.lower() for path in venv.glob("lib/*/site-packages/*.dist-info")}
    return installed >= {pin.lower().replace("-", "_").replace("==", "-") for pin in pins}


def _in_use_by_processes() -> set[str]:
    """The names of the entries that some process runs from, has open or will import from."""
    paths = {os.path.realpath(sys.prefix)}
    for process in processes.others():
        variables = (process.environment or {}).items()
        values = [value for name, value in variables if name not in STALE_VARIABLES]
        paths |= {*process.files, *process.words, process.folder or ""}
        paths |= {part for value in values for part in value.split(os.pathsep)}
    return set(_entries_of(paths))


def _entries_of(paths: Iterable[str]) -> Iterator[str]:
    """A venv's Python is a link to the system's, so a path is resolved only up to its entry."""
    root = cache.root().resolve()
    for text in paths:
        for found in re.finditer(r"/([^/]+-[0-9a-f]{16}(?:\.partial)?)(?=/|$)", text):
            if os.path.realpath(text[: found.start()]) == str(root):
                yield found[1]
