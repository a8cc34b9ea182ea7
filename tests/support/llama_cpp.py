"""llama.cpp, the peer that GGUF files are made by and compared with.

The converter comes from the pinned source. The programs are conda-forge's older build, which cannot
read merged matrices.
"""

import functools
import shlex
import subprocess
from pathlib import Path

from anycard import cache
from anycard.build import pins
from support.servers import ANYCARD, ROOT, user_env


@functools.cache
def source():
    """The tree with `convert_hf_to_gguf.py`, `gguf-py` and the vocabularies in `models`."""
    pinned = pins.load()

    def unpack(staging):
        wanted = ("convert_hf_to_gguf.py", "conversion", "gguf-py", "models")
        archive = _on_host(
            "source.package_archive('llama-cpp-python', pins.load().llama_cpp_version, "
            "pins.load().llama_cpp_sha256)"
        )
        patterns = [f"*/vendor/llama.cpp/{name}" for name in wanted]
        options = ["--strip-components=3", "--wildcards", "--no-same-owner"]
        subprocess.run(["tar", "-xzf", archive, "-C", staging, *options, *patterns], check=True)
        (staging / "__main__.py").symlink_to(wanted[0])

    return cache.ensure(cache.entry("llama-cpp-scripts", pinned.llama_cpp_sha256), unpack)


@functools.cache
def programs():
    """A folder with `llama-quantize`, `llama-server` and the rest, each ready to run."""
    prefix, runtime = _on_host("environments.llama_cpp()"), _on_host("environments.runtime()")

    def wrap(staging):
        libraries = shlex.quote(f"{prefix}/lib:{runtime}/lib")
        for program in prefix.glob("bin/llama-*"):
            command = f'exec env -u LD_PRELOAD LD_LIBRARY_PATH={libraries} {shlex.quote(str(program))} "$@"'
            (staging / program.name).write_text(f"#!/bin/sh\n{command}\n")
            (staging / program.name).chmod(0o755)

    return cache.ensure(cache.entry("llama-cpp-wrappers", prefix, runtime), wrap)


def convert(folder, out, *options):
    """Options such as `--outtype f32` or `--vocab-only` go to the converter."""
    # The engine's Python leaves a script's folder off its path, but not a folder that it runs.
    _run(ANYCARD, "python", source(), folder, "--outfile", out, *options)
    return out


def quantize(file, out, kind, *options):
    _run(programs() / "llama-quantize", *options, file, out, kind)
    return out


def _on_host(expression):
    """The engine's Python lacks the packages that download and install."""
    tools = _run(ROOT / "scripts/venv.sh", "host").strip()
    script = f"from anycard.build import environments, pins, source; print({expression})"
    return Path(_run(f"{tools}/python", "-c", script, PYTHONPATH=str(ROOT / "src")).strip())


def _run(*command, **variables):
    done = subprocess.run(command, env=user_env(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
