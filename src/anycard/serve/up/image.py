"""Which image a server runs in. One that is missing is built without compiling GPU kernels."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from docker.errors import NotFound

from anycard.build.images import forecast, identity, recipe
from anycard.build.images.recipe import Recipe
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import drivers
from anycard.hardware.containers import ContainerRuntime, failures
from anycard.serve.devices import Device


@dataclass(frozen=True)
class Image:
    name: str
    has_stock_kernels: bool
    to_build: Recipe | None = None  # None if the image is built already.
    source: str | None = None  # What it was built from. Images older than the router do not say.

    @property
    def build_command(self) -> str:
        is_prebuilt = self.to_build and self.to_build.prebuilt
        return f"anycard image {self.name}" + (" --prebuilt" if is_prebuilt else "")


def choose(target: str, seats: Sequence[Device], engine: ContainerRuntime | None) -> Image:
    archs = _architectures(seats)
    has_blackwell = all("blackwell" in device.product.arch.images for device in seats)
    if target == "blackwell" and not has_blackwell:
        raise AnycardError("the blackwell image runs only on sm_120", "Use --target cuda.")
    candidates = ["blackwell", "cuda"] if target == "cuda" and has_blackwell else [target]
    for name in candidates:
        labels = _labels(name, engine)
        if labels is None:
            continue
        built_for = labels.get("anycard.archs", " ".join(archs)).split()
        if lacking := [arch for arch in archs if arch not in built_for]:
            # Building it again would replace an image that may have taken hours.
            raise AnycardError(
                f"anycard:{name} was built without {' or '.join(lacking)}",
                f"Run `anycard image {name}` to build it for every card.",
            )
        is_stock = bool(labels.get("anycard.left-out"))
        return Image(name, is_stock, source=labels.get(f"anycard.{identity.LABEL}"))
    # The blackwell image differs from cuda only in its compiled kernels, so it is always compiled.
    wanted = recipe.choose(target, prebuilt=target == "rocm")
    if lacking := [arch for arch in archs if arch not in wanted.archs]:
        raise AnycardError(
            f"vLLM publishes no kernels for {' or '.join(lacking)}, so they must be compiled",
            f"Run {_compile_command(target, archs)}, and then this command again.",
        )
    return Image(target, wanted.has_stock_kernels, wanted)


def findings(image: Image, seats: Sequence[Device], root: Path) -> list[Finding]:
    """Whether the driver suits the image, and, before a build, what a compile would gain."""
    cards = [device.card for device in seats if device.card]
    found = drivers.ptx_findings(cards, root) if image.has_stock_kernels else []
    if image.to_build and image.has_stock_kernels:
        found.append(_gain_of_compiling(image.name, _architectures(seats)))
    if not image.to_build and image.source != identity.of_this_source():
        # It is not rebuilt unasked, since that may take hours and lose the options that it had.
        message = f"the image anycard:{image.name} was built by another version of anycard"
        fix = f"Run `anycard image {image.name}` to bring it up to date."
        found.append(Finding("old-image", message, fix, "warning"))
    return found


def _gain_of_compiling(target: str, archs: Sequence[str]) -> Finding:
    published = "the image will hold vLLM's published kernels"
    if not any(arch in drivers.RUNS_PTX for arch in archs):
        message = f"{published}, which are native to {' and '.join(archs)}"
        return Finding("no-compile", message, "A compile would gain nothing.", "note")
    command = _compile_command("blackwell" if list(archs) == ["sm_120"] else target, archs)
    return Finding(
        "no-compile",
        f"{published}, some of which the driver compiles from PTX at the first start",
        f"{command} would spare that start, and run on R{drivers.NVIDIA_FOR_CUDA_13}.",
        "note",
    )


def _compile_command(target: str, archs: Sequence[str]) -> str:
    wanted = recipe.choose(target, " ".join(archs), from_source=True)
    options = "" if target == "blackwell" else f" --compile --archs {','.join(archs)}"
    return (
        f"`anycard image {target}{options}` ({forecast.compile_time(wanted, forecast.builder())})"
    )


def _architectures(devices: Sequence[Device]) -> list[str]:
    return sorted({device.product.arch.name for device in devices})


def _labels(name: str, engine: ContainerRuntime | None) -> dict[str, str] | None:
    if engine is None:
        return None
    with failures():
        try:
            return dict(engine.client.images.get(f"anycard:{name}").labels)
        except NotFound:
            return None
