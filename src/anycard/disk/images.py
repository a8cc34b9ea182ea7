"""Finds the images that we built and nothing uses, and the compile caches of containers."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from anycard.build.images.recipe import PLATFORMS
from anycard.disk.builds import Unused, disk_usage
from anycard.hardware.containers import ContainerRuntime, failures
from anycard.serve.servers import records
from anycard.serve.up import invocation

LABEL = "anycard.target"
INDUCTOR_FOLDER = "inductor"  # The GPU images set TORCHINDUCTOR_CACHE_DIR to it.


@dataclass(frozen=True)
class OldImage:
    id: str
    target: str
    size_bytes: int  # With the layers that it shares with other images.


def unused(runtime: ContainerRuntime) -> list[OldImage]:
    """The images that a later build has replaced. `up` starts from the tagged ones."""
    with failures():
        used = {row["ImageID"] for row in runtime.client.api.containers(all=True)}
        rows = runtime.client.api.images(filters={"label": LABEL})
    return [
        OldImage(row["Id"], row["Labels"][LABEL], row["Size"])
        for row in rows
        if LABEL in (row["Labels"] or {}) and not _names(row) and row["Id"] not in used
    ]


def remove(runtime: ContainerRuntime, image: OldImage) -> None:
    """It is not forced, so the engine refuses if a container has begun to use the image."""
    with failures():
        runtime.client.api.remove_image(image.id)


def unused_compile_caches(
    runtime: ContainerRuntime | None, *, everything: bool
) -> Iterator[Unused]:
    """Those of images that are gone. With `everything`, all that no container has mounted."""
    if runtime is None and (not everything or any(records.root().glob("servers/*/compose.yaml"))):
        return
    mounted, tags = set(), set()
    if runtime:
        with failures():
            for row in runtime.client.api.containers(all=True):
                mounted |= {Path(one.get("Source", "/")).resolve() for one in row["Mounts"] or ()}
            tags = {name for row in runtime.client.api.images() for name in _names(row)}
    starting = {record.target for record in records.claims()}
    for target, platform in PLATFORMS.items():
        folder = invocation.container_caches(target)
        if not folder.is_dir() or folder.is_symlink() or not _holds_only_caches(folder):
            continue
        has_image = any(tag.rpartition("/")[2] == f"anycard:{target}" for tag in tags)
        is_busy = folder.resolve() in mounted or platform in starting
        if not is_busy and (everything or not has_image):
            yield Unused(folder, "compile caches", disk_usage(folder))


def _holds_only_caches(folder: Path) -> bool:
    """It is a container's home, where programs make hidden folders. Other files are the user's."""
    return all(
        path.is_dir() and (path.name.startswith(".") or path.name == INDUCTOR_FOLDER)
        for path in folder.iterdir()
    )


def _names(row: dict[str, Any]) -> list[str]:
    """Its tags, or the registry's name of an image that was pulled by its digest."""
    tags = [tag for tag in row.get("RepoTags") or () if not tag.startswith("<none>")]
    digests = row.get("RepoDigests") or ()
    return tags or [one for one in digests if "/" in one and not one.startswith("localhost/")]
