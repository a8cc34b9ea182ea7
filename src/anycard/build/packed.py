"""Compiles our own CPU kernels: every instruction set in one library, chosen at run time.

The CPU engine's library is built with the pinned conda packages. A GPU image and the kit build
theirs against the torch that they have. An image runs
`python -m anycard.build.packed FOLDER COMPILER JOBS`.
"""

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from anycard import cache
from anycard.errors import AnycardError
from anycard.process import run, say
from anycard.resources import PACKAGE

SOURCES = PACKAGE.parent / "anycard_engine/kernels/cpu"
LIBRARY = "anycard_cpu.so"
OPTIONS = ("-std=c++20", "-O2", "-fPIC", "-fopenmp", "-march=x86-64-v3", "-Wall")
EXTRA_OPTIONS = {
    "avx_vnni": ("-mavxvnni",),
    "avx512_vnni": ("-march=x86-64-v4", "-mavx512vnni"),
    "avx512_bf16": ("-march=x86-64-v4", "-mavx512bf16"),
}
# What x86-64-v3 adds, as /proc/cpuinfo names it. Merely loading the library may use any of them.
CPU_FLAGS = frozenset({"abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe"})
# A wheel may bundle GNU's, LLVM's or Intel's OpenMP under any name, or use the system's. So this
# asks the dynamic linker which file holds an OpenMP function that torch's library would call.
ASK_TORCH = """
import ctypes, json, os, torch
folder = torch.__path__[0]
function = ctypes.CDLL(f"{folder}/lib/libtorch_cpu.so").omp_get_thread_num
found = (ctypes.c_char_p * 4)()
ctypes.CDLL(None).dladdr(function, found)
openmp = os.path.realpath(os.fsdecode(found[0]))
print("torch:", json.dumps([torch.__version__, folder, torch.compiled_with_cxx11_abi(), openmp]))
"""


@dataclass(frozen=True)
class Toolchain:
    """A compiler, and the options with which it finds one torch."""

    compiler: str | Path
    compile_options: Sequence[str]
    link_options: Sequence[str]


@dataclass(frozen=True)
class InstalledTorch:
    version: str
    folder: str
    has_cxx11_abi: bool
    openmp: str  # The file of the OpenMP runtime that it loads.

    @classmethod
    def of(cls, python: str | Path) -> "InstalledTorch":
        fix = f"Install a torch that is built with OpenMP, for {python}."
        printed = run([python, "-P", "-c", ASK_TORCH], fix=fix)
        # A vendor's torch may print warnings before the answer, and after it.
        answer = next(line for line in printed.splitlines() if line.startswith("torch: ["))
        return cls(*json.loads(answer.removeprefix("torch:")))

    def toolchain(self, compiler: str) -> Toolchain:
        """It links torch's own OpenMP, since a second runtime's threads would fight over cores."""
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(self.has_cxx11_abi)}"
        libraries = (f"-L{self.folder}/lib", "-ltorch_cpu", "-lc10", self.openmp)
        return Toolchain(
            compiler,
            compile_options=(abi, "-isystem", f"{self.folder}/include"),
            # A missing symbol must fail here too, as this CPU may be unable to load the library.
            link_options=(*libraries, "-Wl,--no-undefined"),
        )


def build() -> Path:
    """Returns the folder that holds the CPU engine's library, to be put on its Python path."""
    # A GPU image and the kit compile before they have the packages that these two import.
    from anycard.build import environments, pins

    def make(staging: Path) -> None:
        runtime = environments.runtime()
        conda = Toolchain(
            environments.toolchain() / "bin/x86_64-conda-linux-gnu-g++",
            compile_options=("-isystem", f"{runtime}/include"),
            link_options=(f"-L{runtime}/lib", "-ltorch_cpu", "-lc10", "-lomp"),
        )
        _compile(staging, conda)

    pinned = pins.load()
    inputs = pinned.runtime, pinned.toolchain, OPTIONS, EXTRA_OPTIONS, _source_hashes()
    return cache.ensure(cache.entry("packed", inputs), make)


def build_against(torch: InstalledTorch, compiler: str = "g++", jobs: int | None = None) -> Path:
    """As `build`, for a torch that is installed already, with this machine's compiler."""
    toolchain = torch.toolchain(compiler)
    version = run([compiler, "--version"], fix="Install g++.")
    inputs = torch.version, version, toolchain, OPTIONS, EXTRA_OPTIONS, _source_hashes()
    make = partial(_compile, toolchain=toolchain, jobs=jobs)
    return cache.ensure(cache.entry("packed", inputs), make)


def source_files() -> list[Path]:
    return [file for file in sorted(SOURCES.iterdir()) if file.suffix in (".cpp", ".h")]


def _source_hashes() -> list[tuple[str, str]]:
    return [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in source_files()]


def _compile(folder: Path, toolchain: Toolchain, jobs: int | None = None) -> None:
    say("compiling anycard's own CPU kernels")

    def call(*arguments: str | Path) -> None:
        # The user's own search paths would change the result without changing its key.
        env = dict.fromkeys(("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_LIBRARY_PATH"), "")
        fix = f"See the sources in {SOURCES}, which need g++ 11 or later."
        run([toolchain.compiler, *arguments], cwd=folder, env=env, fix=fix)

    def compile_one(source: Path) -> Path:
        target, extra = folder / f"{source.stem}.o", EXTRA_OPTIONS.get(source.stem, ())
        call(*OPTIONS, *extra, *toolchain.compile_options, "-c", source, "-o", target)
        return target

    # The linker keeps the first copy of each inline function, so the files that are compiled
    # for any CPU go first.
    sources = sorted(SOURCES.glob("*.cpp"), key=lambda source: source.stem in EXTRA_OPTIONS)
    with ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_one, sources))
    call("-shared", *objects, *toolchain.link_options, "-o", LIBRARY)
    for file in objects:
        file.unlink()


if __name__ == "__main__":
    try:
        output, program, count = sys.argv[1:]
        Path(output).mkdir(parents=True, exist_ok=True)
        installed = InstalledTorch.of(sys.executable)
        _compile(Path(output).resolve(), installed.toolchain(program), int(count))
    except AnycardError as error:
        sys.exit(f"anycard: {error}")
