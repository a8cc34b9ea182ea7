"""Resolves the requirements in `images/pins.toml` to the exact files in its [locked] table."""

import asyncio
import json
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import rattler
from uv import find_uv_bin

from anycard.build import source
from anycard.build.environments import CONDA_CHANNEL
from anycard.build.pins import CHECKPOINT_READERS, PINS_FILE
from anycard.process import run

MARKER = "[locked]\n"
OLDEST_GLIBC = "2.31"
IMAGE_GLIBC = "2.36"  # Debian 12's.
# torch comes from conda, and an installed Triton would switch vLLM's CPU model runner.
NOT_FROM_PIP = ("torch", "triton")


def update() -> None:
    written = PINS_FILE.read_text(encoding="utf-8").partition(MARKER)[0]
    requested = tomllib.loads(written)
    runtime = _solve_conda(requested["cpu"]["runtime"])
    versions = {record.name.normalized: str(record.version) for record in runtime}
    python, numpy = versions["python"], f"numpy=={versions['numpy']}"
    with tempfile.TemporaryDirectory() as scratch:
        source.unpack(requested["vllm"]["version"], Path(scratch))
        common = f"-r {scratch}/requirements/common.txt"
        extras = [*requested["cpu"]["packages"], *requested["media"]["packages"]]
        packages = _solve_pip([common, numpy, *extras], python)
        pinned = [line.split()[0] for line in packages]
        cuda_image = solve_cuda_image(requested, pinned, Path(scratch))
    with_tests = _solve_pip([*pinned, *requested["tests"]["packages"]], python)
    locked = {
        "runtime": _conda_lines(runtime),
        "toolchain": _conda_lines(_solve_conda(requested["cpu"]["toolchain"])),
        "packages": [line for line in packages if line.split()[0] != numpy],
        "test_packages": [line for line in with_tests if line.split()[0] not in pinned],
        "triton": _solve_pip([requested["tests"]["triton"]], python, excluded=()),
        **cuda_image,
        "cuda": _conda_lines(_solve_conda(requested["tests"]["cuda"])),
        "hip": _conda_lines(_solve_conda(requested["tests"]["hip"])),
        "compose": [
            line
            for line in _conda_lines(_solve_conda(requested["tests"]["compose"]))
            if "/docker-compose-" in line  # One static program, which needs none of the rest.
        ],
        "llama_cpp_programs": [
            line
            for line in _conda_lines(_solve_conda(requested["tests"]["llama-cpp"]))
            if "/llama.cpp-" in line or "/libvulkan-loader-" in line  # The runtime has the rest.
        ],
    }
    tables = [f"{name} = {json.dumps(lines, indent=2)}\n" for name, lines in locked.items()]
    staged = PINS_FILE.with_suffix(".partial")
    staged.write_text(written + MARKER + "".join(tables), encoding="utf-8")
    staged.replace(PINS_FILE)


def solve_cuda_image(
    requested: Mapping[str, Any], cpu_pins: Sequence[str], vllm_source: Path
) -> dict[str, list[str]]:
    """The packages of the CUDA images, and those that only a compile adds to them."""
    pythons = requested["cuda"]["pythons"]
    wanted = [
        f"vllm=={requested['vllm']['version']}",
        *(pin for pin in cpu_pins if pin.partition("==")[0] in CHECKPOINT_READERS),
        *requested["cuda"]["packages"],
        *requested["media"]["packages"],
        *requested["tools"]["audit"],
    ]
    packages = _solve_for_each(wanted, pythons)
    pinned = [line.split()[0] for line in packages]
    to_build = _solve_for_each([*pinned, f"-r {vllm_source}/requirements/build/cuda.txt"], pythons)
    return {
        "cuda_packages": packages,
        "cuda_build_packages": [line for line in to_build if line.split()[0] not in pinned],
    }


def _solve_for_each(requirements: Sequence[str], pythons: Sequence[str]) -> list[str]:
    """One version of each package, chosen for the oldest Python, with its hashes for them all."""
    hashes: dict[str, set[str]] = {}
    for python in pythons:
        for line in _solve_pip([*requirements, *hashes], python, excluded=(), glibc=IMAGE_GLIBC):
            pin, *found = line.split()
            hashes.setdefault(pin, set()).update(found)
    return [" ".join([pin, *sorted(found)]) for pin, found in sorted(hashes.items())]


def _solve_conda(specs: Sequence[str]) -> list[rattler.RepoDataRecord]:
    host = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in (("__glibc", OLDEST_GLIBC), ("__linux", "4.18"), ("__unix", "0"))
    ]
    return asyncio.run(rattler.solve([CONDA_CHANNEL], specs, virtual_packages=host))


def _conda_lines(records: Sequence[rattler.RepoDataRecord]) -> list[str]:
    return sorted(f"{r.subdir}/{r.file_name} {(r.sha256 or b'').hex()}" for r in records)


def _solve_pip(
    requirements: Sequence[str],
    python: str,
    excluded: Sequence[str] = NOT_FROM_PIP,
    glibc: str = OLDEST_GLIBC,
) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "wanted.txt").write_text("\n".join(requirements))
        Path(scratch, "excluded.txt").write_text("\n".join(excluded))
        platform = f"x86_64-manylinux_{glibc.replace('.', '_')}"
        options = [
            *("--python-version", python, "--python-platform", platform, "--only-binary=:all:"),
            *("--excludes=excluded.txt", "--no-config", "--system-certs", "--quiet"),
        ]
        command = [find_uv_bin(), "pip", "compile", *options, "-o", "pylock.toml", "wanted.txt"]
        run(command, cwd=Path(scratch), fix="Loosen the requirements in images/pins.toml.")
        lock = tomllib.loads(Path(scratch, "pylock.toml").read_text())
    return [
        f"{package['name']}=={package['version']}"
        + "".join(f" --hash=sha256:{wheel['hashes']['sha256']}" for wheel in package["wheels"])
        for package in lock["packages"]
    ]
