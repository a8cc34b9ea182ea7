"""The copies of anycard that share the cache, checkouts and installations, and what each needs."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from anycard import cache, resources
from anycard.hardware.machine import read

NEEDS_SCRIPT = Path(__file__).with_name("needs.py")
TIMEOUT_S = 60


@dataclass(frozen=True)
class Needs:
    required: Sequence[str]  # The entries that its next start would build or download if missing.
    useful: Sequence[str]  # Those for compiling again, for images and for tests.
    tools: Sequence[str]  # The pinned packages that scripts/anycard runs on.


def needs() -> dict[Path, Needs | None]:
    """By the folder of each copy's package. None for a copy that could not be asked."""
    packages = _packages()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return dict(zip(packages, pool.map(_ask, packages), strict=True))


def _packages() -> list[Path]:
    """A copy leaves a link when it builds the engine, and a line when it uses the tools."""
    found = list(cache.root().glob("plugin-*/anycard"))
    for file in cache.root().glob("tools-*/checkouts"):
        found += [Path(line, "src/anycard") for line in read(file).splitlines()]
    existing = {path.resolve() for path in found if not is_gone(path / "__init__.py")}
    return sorted(existing | {resources.PACKAGE})


def is_gone(path: Path) -> bool:
    """A path in a folder that we may not read is not known to be gone."""
    try:
        path.stat()
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def _ask(package: Path) -> Needs | None:
    try:
        if package != resources.PACKAGE and package.stat().st_uid not in (0, os.getuid()):
            return None  # We do not run another user's code.
        # The folder around an installed package holds the packages of another Python.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "anycard").symlink_to(package)
            done = subprocess.run(
                [sys.executable, "-B", "-P", NEEDS_SCRIPT],
                env={**os.environ, "PYTHONPATH": folder},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TIMEOUT_S,
                check=True,
            )
        return Needs(**json.loads(done.stdout))
    except (OSError, subprocess.SubprocessError, ValueError):
        return None
