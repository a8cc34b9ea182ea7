"""Reads `images/pins.toml`, the one file that pins every version."""

import tomllib
from dataclasses import dataclass
from functools import cache

from anycard.resources import IMAGES

PINS_FILE = IMAGES / "pins.toml"
# GPU images get the versions of these that the CPU engine and the rehearsals run with.
CHECKPOINT_READERS = ("compressed-tensors", "huggingface-hub", "safetensors", "transformers")


@dataclass(frozen=True)
class Pins:
    vllm_version: str
    vllm_sha256: str
    llama_cpp_version: str
    llama_cpp_sha256: str
    images: dict[str, str]
    tools: dict[str, list[str]]
    # Conda archives, as "subdir/file sha256".
    runtime: tuple[str, ...]
    toolchain: tuple[str, ...]
    compose: tuple[str, ...]
    cuda: tuple[str, ...]
    hip: tuple[str, ...]
    # Lines of a pip requirements file, with hashes.
    packages: tuple[str, ...]
    test_packages: tuple[str, ...]
    triton: tuple[str, ...]
    cuda_packages: tuple[str, ...] = ()
    cuda_build_packages: tuple[str, ...] = ()
    # The names of the packages that decode audio.
    media: tuple[str, ...] = ()
    llama_cpp_programs: tuple[str, ...] = ()  # Conda archives.


@cache
def load() -> Pins:
    pins = tomllib.loads(PINS_FILE.read_text(encoding="utf-8"))
    return Pins(
        vllm_version=pins["vllm"]["version"],
        vllm_sha256=pins["vllm"]["sha256"],
        llama_cpp_version=pins["llama-cpp-python"]["version"],
        llama_cpp_sha256=pins["llama-cpp-python"]["sha256"],
        images=pins["images"],
        tools=pins["tools"],
        media=tuple(pins["media"]["packages"]),
        **{name: tuple(lines) for name, lines in pins["locked"].items()},
    )
