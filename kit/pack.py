"""`make kit`: packs what the borrowed machine lacks, into three archives beside the checkout."""

import json
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from anycard import cache
from anycard.build import engine, series, source
from anycard.build import pins as product_pins
from anycard.errors import AnycardError
from anycard.process import run, say
from kit import layout, pins

LIMIT_BYTES = 64 << 20
ARCHIVE = "part.tar.xz"
# Static libraries are for building against a package, and are most of xgrammar's size.
UNUSED = ("*.a", "*.pyi")


def pack(folder: Path = layout.PACKED) -> int:
    """Return the bytes to copy to the borrowed machine: the kit's and the checkout's."""
    makers = {"packages": _packages, "csrc": _csrc, "vllm": _vllm}
    names = layout.part_names()
    archives = {
        part: cache.ensure(cache.root() / f"{names[part]}.packed", partial(_compress, make))
        for part, make in makers.items()
    }
    total = sum((entry / ARCHIVE).stat().st_size for entry in archives.values())
    total += sum(archive.stat().st_size for archive in folder.glob(f"{layout.COMPILED}-*"))
    total += checkout_bytes(layout.ROOT)
    require_fit(total)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / layout.INDEX).unlink(missing_ok=True)
    for part, entry in archives.items():
        shutil.copyfile(entry / ARCHIVE, folder / f"{part}.tar.xz")
    (folder / layout.INDEX).write_text(json.dumps(names, indent=2), encoding="utf-8")
    return total


def checkout_bytes(root: Path) -> int:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = run(listing, cwd=root, fix="Pack the kit in a git checkout.").split("\0")
    return sum((root / name).stat().st_size for name in names if (root / name).is_file())


def require_fit(total: int) -> None:
    if total > LIMIT_BYTES:
        raise AnycardError(
            f"the kit and the checkout take {total / 2**20:.1f} MiB, "
            f"and {LIMIT_BYTES >> 20} MiB may travel",
            "Remove large untracked files, or a package from kit/pins.toml.",
        )


def _compress(make: Callable[[Path], None], staging: Path) -> None:
    tree = staging / "tree"
    tree.mkdir()
    make(tree)
    # Sorting puts like files together, which compresses better.
    options = ["--sort=name", "--owner=0", "--group=0", *(f"--exclude={name}" for name in UNUSED)]
    command = ["tar", "-cJf", str(staging / ARCHIVE), *options, "-C", str(tree), "."]
    run(command, env={"XZ_OPT": "-2"}, fix="Install xz, and check the disk.")
    shutil.rmtree(tree)


def _packages(tree: Path) -> None:
    carried = pins.load().carried
    say(f"packing {len(carried)} Python packages")
    pins.install(carried, tree)
    shutil.rmtree(tree / "bin")  # Their first lines name this machine's Python.


def _csrc(tree: Path) -> None:
    say("packing vLLM's kernel sources")
    whole = tree.with_name("source")
    source.unpack(product_pins.load().vllm_version, whole)
    for patch in layout.kernel_patches():
        source.apply(whole, patch, "--include=csrc/*")
    (whole / "csrc").replace(tree)
    shutil.rmtree(whole)


def _vllm(tree: Path) -> None:
    """Stock and patched vLLM share each file that no patch changes, through a hard link."""
    say("packing vLLM, stock and patched")
    whole, version = tree.with_name("source"), product_pins.load().vllm_version
    source.unpack(version, whole)
    entry_points = (whole / "vllm.egg-info/entry_points.txt").read_text(encoding="utf-8")

    def lay_out(name: str, patches: Sequence[series.Patch]) -> None:
        for patch in patches:
            source.apply(whole, patch)  # It replaces a file, so earlier links keep their text.
        shutil.copytree(whole / "vllm", tree / name / "vllm", copy_function=os.link)
        engine._write_metadata(tree / name, "vllm", version, entry_points)

    lay_out("stock", series.load(layout.BRIDGE))
    lay_out("patched", series.load())
    engine.register_plugin(tree / "patched")
    shutil.rmtree(whole)
