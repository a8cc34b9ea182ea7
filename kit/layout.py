"""Where the kit's parts are, packed and unpacked, and the environment that runs its engines."""

import json
import os
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Literal

from anycard import cache
from anycard.build import pins as product_pins
from anycard.build import series
from anycard.build.variables import DROPPED_ENV, SAFE_ENV
from anycard.errors import AnycardError
from kit import native, pins

ROOT = Path(__file__).resolve().parents[1]
PACKED = ROOT / "build/kit"
INDEX = "kit.json"
COMPILED = "kit-compiled"
RECIPE = ("native.py", "marlin.py", "no_cutlass.cpp")  # They say what is compiled, and how.
# Patches that let stock and patched vLLM run on the borrowed machine's older torch, without the
# kernels that cannot be built there.
BRIDGE = ROOT / "kit/patches"
LAYOUT_VERSION = 1  # Raise it when the same inputs are packed differently.
ENGINE_ENV = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # Otherwise vLLM looks for a route to the internet.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # vLLM imports FlashInfer to see whether it is there.
    "PYTHONUNBUFFERED": "1",
    # A dozen tasks run at once. If each spins a thread on every core, all take four times as long.
    "OMP_NUM_THREADS": "1",
}

Engine = Literal["patched", "stock"]


def part_names() -> dict[str, str]:
    """Each part's name holds a hash of its inputs, so that a stale kit is noticed."""
    version = product_pins.load().vllm_sha256
    inputs = {
        "packages": pins.load().carried,
        "csrc": (version, _diffs(kernel_patches(), "csrc/")),
        "vllm": (version, _diffs([*series.load(BRIDGE), *series.load()], "vllm/")),
    }
    return {
        part: cache.entry(f"kit-{part}", LAYOUT_VERSION, of).name for part, of in inputs.items()
    }


def kernel_patches() -> list[series.Patch]:
    return [patch for patch in series.load() if patch.compiled_for("cuda")]


def _diffs(patches: Sequence[series.Patch], folder: str) -> list[str]:
    diffs = (pair for patch in patches for pair in patch.diffs.items())
    return [diff for file, diff in diffs if file.startswith(folder)]


@dataclass(frozen=True)
class Layout:
    packed: Path
    names: dict[str, str]
    arch: str

    def part(self, name: str) -> Path:
        return cache.root() / self.names[name]

    @property
    def kernels(self) -> Path:
        return cache.entry("kit-kernels", self.names["csrc"], self.arch, metadata.version("torch"))

    @property
    def compiled_archive(self) -> Path:
        """The compiled kernels. If the kit brings them, the borrowed machine need not compile."""
        recipe = [(ROOT / "kit" / name).read_text(encoding="utf-8") for name in RECIPE]
        return self.packed / f"{cache.entry(COMPILED, self.kernels.name, recipe).name}.tar.xz"

    def pack_compiled(self) -> None:
        for stale in self.packed.glob(f"{COMPILED}-*"):
            stale.unlink()
        staged = self.packed / f"{COMPILED}-partial"
        with tarfile.open(staged, "w:xz", preset=2) as tar:
            for library in native.LIBRARIES:
                tar.add(self.kernels / library, library)
        staged.replace(self.compiled_archive)

    def unpack_compiled(self) -> Path:
        folder = cache.root() / self.compiled_archive.name.removesuffix(".tar.xz")
        return cache.ensure(folder, partial(_extract, self.compiled_archive))

    def unpack(self) -> None:
        for name in self.names:
            cache.ensure(self.part(name), partial(_extract, self.packed / f"{name}.tar.xz"))

    def environment(self, engine: Engine = "patched") -> dict[str, str]:
        ours = [
            self.part("vllm") / engine,
            self.part("packages"),
            ROOT,
            ROOT / "src",
            ROOT / "tests",
        ]
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        others = [entry for entry in inherited if not entry.startswith(str(self.part("vllm")))]
        path = os.pathsep.join(dict.fromkeys([*map(str, ours), *others]))
        kept = {name: value for name, value in os.environ.items() if name not in DROPPED_ENV}
        return {**SAFE_ENV, **ENGINE_ENV, **kept, "PYTHONPATH": path}


def load(packed: Path, arch: str) -> Layout:
    fix = "Run `make kit` on a machine with a network, and bring build/kit with the checkout."
    try:
        names = json.loads((packed / INDEX).read_bytes())
    except (OSError, ValueError):
        raise AnycardError(f"{packed} holds no kit", fix) from None
    if names != part_names():
        raise AnycardError("the kit was packed from other patches or pins than these", fix)
    return Layout(packed, names, arch)


def _extract(archive: Path, staging: Path) -> None:
    # Through Python, since that machine may have no xz program.
    with tarfile.open(archive) as tar:
        tar.extractall(staging, filter="data")
