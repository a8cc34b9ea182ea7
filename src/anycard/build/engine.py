"""Puts the cached parts together as an engine that can be started."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from anycard import cache
from anycard.build import environments, kernels, packed, pins, series, source
from anycard.build.variables import DROPPED_ENV, SAFE_ENV
from anycard.hardware import isa
from anycard.resources import PACKAGE

LAYOUT_VERSION = 1  # Raise it when this module lays out the same inputs differently.
# A user's own value wins over each of these.
DEFAULT_ENV = {
    **SAFE_ENV,
    # Inductor needs a C++ compiler at run time, and minutes at each first start.
    "TORCH_COMPILE_DISABLE": "1",
    # On AMX, vLLM would otherwise round an int4 layer's inputs with one scale for a whole token.
    "VLLM_CPU_INT4_W4A8": "0",
    # Weights stream from memory faster in huge pages.
    "THP_MEM_ALLOC_ENABLE": "1",
}
# vLLM's CPU worker expects tcmalloc and exactly one OpenMP runtime to be preloaded.
PRELOADED = ("libtcmalloc_minimal.so.4", "libomp.so")


@dataclass(frozen=True)
class Engine:
    runtime: Path
    python_path: tuple[Path, ...]
    isa: isa.InstructionSet

    @property
    def python(self) -> Path:
        return self.runtime / "bin/python"

    def vllm_command(self, arguments: Sequence[str]) -> list[str]:
        return [str(self.python), str(self.python_path[0] / "bin/vllm"), *arguments]

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        env = {name: value for name, value in base.items() if name not in DROPPED_ENV}
        return {
            **DEFAULT_ENV,
            **env,
            "PYTHONPATH": os.pathsep.join(map(str, self.python_path)),
            "PYTHONNOUSERSITE": "1",
            "PYTHONSAFEPATH": "1",
            "LD_PRELOAD": ":".join(str(self.runtime / "lib" / name) for name in PRELOADED),
            "ANYCARD_HIDDEN_CPU_FEATURES": self.isa.hidden_features,
        }


def build(*, baseline: bool = False, for_tests: bool = False) -> Engine:
    """Make whatever the cache lacks. The baseline has only build patches, and no plugin."""
    instruction_set, pinned = isa.current(), pins.load()
    patches = series.load(baseline=baseline)
    python_path = [
        _vllm_package(patches, instruction_set),
        environments.packages("packages", pinned.packages),
    ]
    if not baseline:
        python_path = [_plugin(), *python_path, packed.build()]
    if for_tests:
        python_path.append(environments.packages("test-packages", pinned.test_packages))
    return Engine(environments.runtime(), tuple(python_path), instruction_set)


def _vllm_package(patches: Sequence[series.Patch], instruction_set: isa.InstructionSet) -> Path:
    version = pins.load().vllm_version

    def lay_out(staging: Path) -> None:
        compiled = kernels.build(patches, instruction_set)
        tree = staging / "source"
        source.unpack_patched(patches, tree)
        (tree / "vllm").rename(staging / "vllm")
        for library in compiled.glob("*.so"):
            shutil.copy(library, staging / "vllm")
        # vLLM picks its CPU platform by the "cpu" in its installed version.
        entry_points = (tree / "vllm.egg-info/entry_points.txt").read_text()
        _write_metadata(staging, "vllm", f"{version}+cpu", entry_points)
        shutil.rmtree(tree)
        _write_script(staging, "vllm.entrypoints.cli.main", "main")

    compiled_name = kernels.location(patches, instruction_set).name
    diffs = [patch.diffs for patch in patches]
    return cache.ensure(cache.entry("vllm", LAYOUT_VERSION, compiled_name, diffs), lay_out)


def _plugin() -> Path:
    """A folder with links to our two packages. Their own folder may hold another Python's."""

    def link(staging: Path) -> None:
        for package in ("anycard", "anycard_engine"):
            (staging / package).symlink_to(PACKAGE.parent / package)
        register_plugin(staging)
        _write_script(staging, command, "main")

    command = "anycard_engine.launch.command"
    return cache.ensure(cache.entry("plugin", LAYOUT_VERSION, PACKAGE, command), link)


def register_plugin(site: Path) -> None:
    entry_points = "[vllm.general_plugins]\nanycard = anycard_engine.plugin:register\n"
    _write_metadata(site, "anycard_engine", "0", entry_points)


def _write_script(site: Path, module: str, function: str) -> None:
    """Spawned workers import this script too, hence the guard."""
    (site / "bin").mkdir()
    (site / "bin/vllm").write_text(
        f'if __name__ == "__main__":\n    from {module} import {function}\n\n    {function}()\n'
    )


def _write_metadata(site: Path, name: str, version: str, entry_points: str) -> None:
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)
    # Without this, `uv pip check` calls the package broken.
    (info / "WHEEL").write_text("Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
