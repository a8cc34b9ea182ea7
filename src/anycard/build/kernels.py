"""Compiles vLLM's C++ kernels for one instruction set."""

import filecmp
import os
import re
import shutil
import time
from collections.abc import Sequence
from pathlib import Path

from anycard import cache
from anycard.build import environments, pins, source
from anycard.build.series import Patch
from anycard.hardware.isa import InstructionSet
from anycard.process import run, say

NATIVE_INPUTS = ("CMakeLists.txt", "cmake", "csrc")
CXX_SUFFIXES = (".cpp", ".hpp", ".h")
MEMORY_PER_JOB = 3 << 30
CMAKE_OPTIONS = (
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_CXX_COMPILER=x86_64-conda-linux-gnu-g++",
    "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF",
    "-DCMAKE_SKIP_RPATH=ON",  # The result must also load inside an image.
    "-DVLLM_TARGET_DEVICE=cpu",
    "-DVLLM_CPU_INSTALLED_ONEDNN=ON",
    "-DENABLE_AMX_FP8=OFF",
)


def location(patches: Sequence[Patch], isa: InstructionSet) -> Path:
    """The cache entry. Its key covers only what the compiler reads, not the patches to Python."""
    return cache.entry(f"kernels-{isa.name}", _settings(), _native_diffs(patches))


def work_folder(patches: Sequence[Patch], isa: InstructionSet) -> Path:
    """One folder serves every variant of the C++ sources.

    So the baseline, an edited patch and a killed build recompile only what differs.
    """
    cmake_diffs = [diff for diff in _native_diffs(patches) if not diff[0].endswith(CXX_SUFFIXES)]
    return cache.entry(f"objects-{isa.name}", _settings(), cmake_diffs, cache.root())


def build(patches: Sequence[Patch], isa: InstructionSet) -> Path:
    def compile_into(staging: Path) -> None:
        work = work_folder(patches, isa)
        with cache.locked(work):
            # A GPU's patch to CMakeLists.txt would make CMake run again for the baseline, and
            # that rewrites a header of the file that is slowest to compile.
            own = [patch for patch in patches if patch.compiled_for("cpu")]
            source.unpack_patched(own, staging / "source")
            _copy_changed(staging / "source", work / "source")
            shutil.rmtree(staging / "source")
            _compile(work, isa)
            shutil.copy(work / "build" / f"{isa.extension}.abi3.so", staging)
            shutil.copy(work / "build.log", staging)

    return cache.ensure(location(patches, isa), compile_into)


def _settings() -> object:
    pinned = pins.load()
    return pinned.vllm_sha256, pinned.runtime, pinned.toolchain, CMAKE_OPTIONS


def _native_diffs(patches: Sequence[Patch]) -> list[tuple[str, str]]:
    return [
        (file, diff)
        for patch in patches
        for file, diff in patch.diffs.items()
        if file.split("/")[0] in NATIVE_INPUTS and patch.compiled_for("cpu")
    ]


def _copy_changed(fresh: Path, kept: Path) -> None:
    """Unchanged files keep their times, which is how Ninja knows to skip them."""
    for name in NATIVE_INPUTS:
        for file in filter(Path.is_file, [fresh / name, *(fresh / name).rglob("*")]):
            target = kept / file.relative_to(fresh)
            if not target.exists() or not filecmp.cmp(file, target, shallow=False):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, target)


def _compile(work: Path, isa: InstructionSet) -> None:
    runtime, tools = environments.runtime(), environments.toolchain() / "bin"
    build_dir, log_path = work / "build", work / "build.log"
    # The user's own compiler settings would change the result without changing its key.
    env = dict.fromkeys(("CXXFLAGS", "LDFLAGS", "CPATH", "PYTHONPATH", "LD_LIBRARY_PATH"), "")
    env |= {"PATH": f"{tools}:/usr/bin:/bin", "NINJA_STATUS": "[%f/%t] "}
    fix = f"The whole log is {log_path}."
    started = time.monotonic()
    with log_path.open("a", buffering=1) as log:

        def report(line: str) -> None:
            log.write(line)
            if step := re.match(r"(\[\d+/\d+\]) .*?([^/\s]+)$", line):
                say(f"{step[1]} {step[2]} ({time.monotonic() - started:.0f} s)")

        say(f"compiling the {isa.name} kernels; this happens once and takes some minutes")
        configured = build_dir / "configured"
        if not configured.exists():
            shutil.rmtree(build_dir, ignore_errors=True)
            options = [
                f"-DVLLM_CPU_AMX={'ON' if isa.name == 'amx' else 'OFF'}",
                f"-DVLLM_PYTHON_EXECUTABLE={runtime}/bin/python",
                f"-DCMAKE_PREFIX_PATH={runtime}",
                f'-DCMAKE_CXX_FLAGS=-isystem "{runtime}/include"',
                f'-DCMAKE_MODULE_LINKER_FLAGS=-L"{runtime}/lib"',
            ]
            places = [f"-S{work / 'source'}", f"-B{build_dir}"]
            configure = [str(tools / "cmake"), *places, *CMAKE_OPTIONS, *options]
            run(configure, env=env, fix=fix, on_line=report)
            configured.touch()
        ninja = [str(tools / "ninja"), f"-j{_jobs()}", isa.extension]
        run(ninja, cwd=build_dir, env=env, fix=fix, on_line=report)


def _jobs() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(len(os.sched_getaffinity(0)), memory // MEMORY_PER_JOB))
