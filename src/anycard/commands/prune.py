"""`anycard prune [--dry-run] [--all]`"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial

from anycard import cache
from anycard.disk import builds, images
from anycard.errors import AnycardError
from anycard.hardware import containers, space
from anycard.process import say

EPILOG = """It keeps what this anycard, another checkout, a running process, a build or a container
uses, and any file that anycard did not make. It removes no models: `anycard rm` does."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog, parser.allow_abbrev = EPILOG, False
    add = parser.add_argument
    add("-n", "--dry-run", action="store_true", help="print what would be removed, and keep it")
    add(
        "-a",
        "--all",
        action="store_true",
        help="also remove what is current but needed only to compile or to test, "
        "and the compile caches of containers",
    )
    add("--no-images", action="store_true", help="leave images and containers' caches alone")
    args = parser.parse_args(argv)

    report = _Report(args.dry_run)
    for entry in builds.unused(everything=args.all, on_note=say):
        line = f"{entry.path.name} ({entry.what}, {space.size(entry.size_bytes)})"
        if report.remove(line, partial(builds.remove, entry.path)):
            report.freed.append(entry.size_bytes)
    if not args.no_images:
        _prune_containers(report, everything=args.all)
    print(report.total())
    return 1 if report.has_failed else 0


class _Report:
    def __init__(self, dry_run: bool) -> None:
        self.dry_run = dry_run
        self.has_failed = False
        self.freed: list[int] = []
        self.images: list[int] = []

    def remove(self, what: str, remove: Callable[[], bool | None]) -> bool:
        """One thing that cannot be removed does not keep the others."""
        try:
            if not self.dry_run and remove() is False:
                return False
        except (AnycardError, OSError) as error:
            reason = error.cause if isinstance(error, AnycardError) else error
            say(f"cannot remove {what}: {reason}")
            self.has_failed = True
            return False
        print(f"{'Would remove' if self.dry_run else 'Removed'} {what}", flush=True)
        return True

    def total(self) -> str:
        parts = [f"{space.size(sum(self.freed))} in {cache.root()}"] if self.freed else []
        if self.images:  # Images share layers, and the engine does not say which.
            parts.append(f"up to {space.size(sum(self.images))} of images")
        if not parts:
            return "Nothing was removed." if self.has_failed else "Nothing to prune."
        return f"{'Would free' if self.dry_run else 'Freed'} {' and '.join(parts)}."


def _prune_containers(report: _Report, *, everything: bool) -> None:
    try:
        runtime = containers.connect()
    except containers.NoContainerRuntime as absent:
        runtime = None
        if shutil.which("docker") or shutil.which("podman"):
            say(f"images are left alone, since {absent.cause}")
    for folder in images.unused_compile_caches(runtime, everything=everything):
        line = f"containers/{folder.path.name} ({folder.what}, {space.size(folder.size_bytes)})"
        if report.remove(line, partial(shutil.rmtree, folder.path)):
            report.freed.append(folder.size_bytes)
    if runtime is None:
        return
    for image in images.unused(runtime):
        short_id = image.id.rpartition(":")[2][:12]
        line = f"image {short_id} (an old anycard:{image.target}, {space.size(image.size_bytes)})"
        if report.remove(line, partial(images.remove, runtime, image)):
            report.images.append(image.size_bytes)
