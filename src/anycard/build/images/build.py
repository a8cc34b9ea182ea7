"""Builds an image with Docker or Podman."""

import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from anycard import resources
from anycard.build import pins, series
from anycard.build.images import context, failure, forecast, identity, recipe, upstream
from anycard.build.images.recipe import Recipe
from anycard.errors import AnycardError
from anycard.hardware import isa
from anycard.process import CommandFailed, run, say

ENGINES = ("docker", "podman")


def container_engine() -> str:
    """The command to use, docker or podman: $CONTAINER_ENGINE, else the first that answers."""
    chosen = os.environ.get("CONTAINER_ENGINE", "").strip().lower()
    if chosen and chosen not in ENGINES:
        raise AnycardError(f"CONTAINER_ENGINE cannot be '{chosen}'", "Use docker or podman.")
    candidates = (chosen,) if chosen else ENGINES
    for engine in candidates:
        try:
            return "podman" if "Podman" in run([engine, "version"], fix="") else engine
        except AnycardError:
            continue
    raise AnycardError(
        f"no {chosen.title() or 'Docker'} engine answers",
        "Install and start Docker and join the docker group, or use `make serve` without it.",
    )


def build(target: str, docker_options: Sequence[str] = ()) -> str:
    return build_recipe(recipe.choose(target), docker_options)


def build_recipe(wanted: Recipe, options: Sequence[str] = (), stage: str | None = None) -> str:
    """Return the tag. An image that stops at `stage` skips the audit, so it gets another tag."""
    options = [*_options_from_environment(), *options]
    if any(option.partition("=")[0] == "--target" for option in options):
        raise AnycardError("--target would tag an image that was not audited", "Use --stage.")
    engine = container_engine()
    forecast.announce(wanted, forecast.builder())
    tag = f"anycard-{stage}:{wanted.target}" if stage else f"anycard:{wanted.target}"
    dockerfile = (
        resources.IMAGES / f"Dockerfile.{'prebuilt' if wanted.prebuilt else wanted.platform}"
    )
    with tempfile.TemporaryDirectory() as folder:
        fill = _for_cpu if wanted.platform == "cpu" else _for_gpu
        arguments, labels = fill(Path(folder), wanted)
        labels |= {"target": wanted.target, "vllm": pins.load().vllm_version}
        labels[identity.LABEL] = identity.of_this_source()
        command = [engine, "build", "--file", str(dockerfile), "--tag", tag]
        if engine == "podman":
            command.append("--format=docker")  # The OCI format has no health check.
        if stage:
            command.append(f"--target={stage}")
        command += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        command += [f"--label=anycard.{name}={value}" for name, value in labels.items()]
        _run([*command, *options, folder])
    return tag


def _options_from_environment() -> list[str]:
    """$BUILD_OPTIONS, such as a proxy's certificates. It also reaches builds that `up` starts."""
    try:
        return shlex.split(os.environ.get("BUILD_OPTIONS", ""))
    except ValueError as error:
        raise AnycardError(f"cannot read BUILD_OPTIONS: {error}", "Check its quotes.") from None


def _for_cpu(folder: Path, _: Recipe) -> tuple[dict[str, str], dict[str, str]]:
    """Fills the build context, and returns the build arguments and the labels."""
    context.fill_for_cpu(folder)
    name, patches = isa.current().name, " ".join(patch.name for patch in series.load())
    return {"BASE_IMAGE": _image("BASE_IMAGE", "cpu"), "ANYCARD_ISA": name}, {"patches": patches}


def _for_gpu(folder: Path, wanted: Recipe) -> tuple[dict[str, str], dict[str, str]]:
    tree, platform = context.vllm_files(), wanted.platform
    manifest = context.fill_for_gpu(folder, wanted)
    if wanted.prebuilt:
        arguments = {"BASE_IMAGE": _image("BASE_IMAGE", f"{platform}-prebuilt")}
        say(f"PREBUILT leaves out: {', '.join(manifest.left_out) or 'no fix for these cards'}")
    else:
        arguments = upstream.build_arguments(tree, wanted) | {
            "BASE_IMAGE": _image("BASE_IMAGE", platform),
            "VLLM_VERSION": manifest.vllm,
            "JOBS": str(forecast.chosen_jobs() or ""),
            "GIB_PER_JOB": str(forecast.GIB_PER_JOB[platform]),
        }
        if f"{platform}-builder" in pins.load().images:
            arguments["BUILDER_IMAGE"] = _image("BUILDER_IMAGE", f"{platform}-builder")
    arguments["UV_PACKAGE"] = next(
        pin for pin in pins.load().tools["host"] if pin.startswith("uv==")
    )
    versions = {
        name.removesuffix("_VERSION").lower().replace("_", "-"): value
        for name, value in arguments.items()
        if name.endswith("_VERSION")
    }
    return arguments, versions | {
        "base": arguments["BASE_IMAGE"],
        "archs": " ".join(manifest.archs),
        "patches": " ".join(manifest.patches),
        "left-out": " ".join(manifest.left_out),
    }


def _image(variable: str, pin: str) -> str:
    return os.environ.get(variable) or pins.load().images[pin]


def _run(command: Sequence[str]) -> None:
    output: list[str] = []

    def show(line: str) -> None:
        print(line, end="", file=sys.stderr)
        output.append(line)

    try:
        run(command, env={"DOCKER_BUILDKIT": "1"}, fix="", on_line=show)
    except CommandFailed as error:
        raise failure.explain(output, error.cause) from None
