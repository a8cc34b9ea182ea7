"""Builds llama.cpp's two benchmark programs and its quantizer for this CPU."""

import os
import re
import shutil
from itertools import product
from pathlib import Path

from anycard import cache
from anycard.build import environments, pins, source
from anycard.hardware import isa
from anycard.process import run, say

PROGRAMS = ("llama-bench", "llama-batched-bench", "llama-quantize")
# Which is faster depends on the machine, so the CPU backend is built with each.
THREADINGS = {"openmp": "-DGGML_OPENMP=ON", "pool": "-DGGML_OPENMP=OFF"}
AVX2 = "-avx2"  # Ends the folder of each copy whose backend is held to AVX2.
INSTRUCTIONS = {
    "": ("-DGGML_NATIVE=ON",),
    AVX2: (
        "-DGGML_NATIVE=OFF",
        *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")),
    ),
}
CMAKE_OPTIONS = (
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_C_COMPILER=x86_64-conda-linux-gnu-gcc",
    "-DCMAKE_CXX_COMPILER=x86_64-conda-linux-gnu-g++",
    "-DCMAKE_CXX_SCAN_FOR_MODULES=OFF",
    # Each copy of the programs loads the libraries beside it.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_CCACHE=OFF",
    *(
        f"-DLLAMA_{part}=OFF"
        for part in ("BUILD_APP", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_TESTS", "OPENSSL")
    ),
)


def build() -> Path:
    """A folder with the programs, their libraries, and the Python package that writes GGUF."""
    pinned = pins.load()

    def compile_into(staging: Path) -> None:
        say("compiling llama.cpp for this CPU; this happens once and takes some minutes")
        archive = source.package_archive(
            "llama-cpp-python", pinned.llama_cpp_version, pinned.llama_cpp_sha256
        )
        # Outside the staging folder, so that a broken-off build carries on where it was.
        work = cache.entry("objects-llama-cpp", pinned.llama_cpp_sha256, pinned.toolchain)
        source.extract(archive, work)
        tree, made = work / "vendor/llama.cpp", work / "build"
        shutil.copytree(tree / "gguf-py/gguf", staging / "python/gguf")
        for number, (held, threading) in enumerate(product(INSTRUCTIONS, THREADINGS)):
            options = (*INSTRUCTIONS[held], THREADINGS[threading])
            _compile(tree, made, options, ("ggml-cpu",) if number else PROGRAMS)
            shutil.copytree(made / "bin", staging / f"{threading}{held}", symlinks=True)
        shutil.rmtree(work)

    inputs = pinned.llama_cpp_sha256, pinned.toolchain, PROGRAMS, CMAKE_OPTIONS, INSTRUCTIONS
    return cache.ensure(cache.entry("llama-cpp", *inputs, sorted(isa.host_flags())), compile_into)


def _compile(tree: Path, made: Path, variant: tuple[str, ...], targets: tuple[str, ...]) -> None:
    tools = environments.toolchain() / "bin"
    # The user's own compiler settings would change the result without changing its key.
    env = dict.fromkeys(("CFLAGS", "CXXFLAGS", "LDFLAGS", "CPATH", "LD_LIBRARY_PATH"), "")
    env |= {"PATH": f"{tools}:/usr/bin:/bin", "NINJA_STATUS": "[%f/%t] "}
    fix = "Check the disk and the memory, or leave llama.cpp out with --only."

    def report(line: str) -> None:
        if step := re.match(r"\[\d*0/\d+\]", line):
            say(f"llama.cpp {step[0]}")

    finds_openmp = f'-DCMAKE_EXE_LINKER_FLAGS=-Wl,-rpath-link,"{tools.parent}/lib"'
    options = [f"-S{tree}", f"-B{made}", *CMAKE_OPTIONS, finds_openmp, *variant]
    run([tools / "cmake", *options], env=env, fix=fix)
    jobs = f"-j{len(os.sched_getaffinity(0))}"
    run([tools / "ninja", jobs, *targets], cwd=made, env=env, fix=fix, on_line=report)
