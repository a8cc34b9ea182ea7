"""Installs the pinned conda archives and Python packages."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from anycard import cache
from anycard.build import download, pins
from anycard.errors import AnycardError
from anycard.process import run, say

CONDA_CHANNEL = "conda-forge"
PARALLEL_DOWNLOADS = 6


def runtime() -> Path:
    """Python, torch and the libraries that the kernels link."""
    return _conda_prefix("runtime", pins.load().runtime)


def toolchain() -> Path:
    return _conda_prefix("toolchain", pins.load().toolchain)


def cuda_toolkit() -> Path:
    """nvcc and cuobjdump, for the tests of the images."""
    return _conda_prefix("cuda-toolkit", pins.load().cuda)


def hip_compiler() -> Path:
    return _conda_prefix("hip-compiler", pins.load().hip)


def compose() -> Path:
    prefix = _conda_prefix("compose", pins.load().compose)
    return next(file for file in prefix.rglob("docker-compose") if file.is_file())


def llama_cpp() -> Path:
    """Its programs, for the tests of GGUF. They need the runtime's libraries."""
    return _conda_prefix("llama-cpp-programs", pins.load().llama_cpp_programs)


def packages(name: str, requirements: Sequence[str]) -> Path:
    """A directory of Python packages, for the runtime's PYTHONPATH."""

    def install(staging: Path) -> None:
        from uv import find_uv_bin

        python = runtime() / "bin/python"
        say(f"installing {len(requirements)} Python packages")
        with tempfile.TemporaryDirectory(dir=staging) as scratch:
            listing = Path(scratch, "requirements.txt")
            listing.write_text("\n".join(requirements))
            options = ["--no-deps", "--require-hashes", "--no-config", "--system-certs"]
            places = ["--python", str(python), "--target", str(staging), "--cache-dir", scratch]
            run(
                [find_uv_bin(), "pip", "install", *options, *places, "-r", listing],
                env={"UV_HTTP_TIMEOUT": os.environ.get("UV_HTTP_TIMEOUT", "300")},
                fix="Check the network and HTTPS_PROXY.",
            )
        _remove_torchvision_ops(staging)

    return cache.ensure(cache.entry(name, requirements), install)


def _remove_torchvision_ops(site: Path) -> None:
    """Multimodal models need torchvision's transforms, but its compiled ops need a CUDA torch."""
    if (site / "torchvision").is_dir():
        shutil.rmtree(site / "torchvision.libs")
        for library in site.glob("torchvision/*.so"):
            library.unlink()
        (site / "torchvision/_meta_registrations.py").write_text("")


def _conda_prefix(name: str, archives: Sequence[str]) -> Path:
    prefix = cache.entry(name, archives)

    def install(staging: Path) -> None:
        import rattler

        say(f"installing the {name} ({len(archives)} conda packages)")
        channel = rattler.Channel(CONDA_CHANNEL).base_url
        with tempfile.TemporaryDirectory(dir=staging) as scratch:

            def fetch(line: str) -> Path:
                file, sha256 = line.split()
                return download.save(channel + file, Path(scratch, Path(file).name), sha256)

            with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
                files = list(pool.map(fetch, archives))
            asyncio.run(_link(files, Path(scratch, "unpacked"), staging, prefix))

    return cache.ensure(prefix, install)


async def _link(files: Sequence[Path], scratch: Path, staging: Path, prefix: Path) -> None:
    import rattler
    from rattler.exceptions import InstallerError

    records = [await rattler.RepoDataRecord.from_package_archive(file) for file in files]
    try:
        # Conda packages embed their install path, so give them the final one, not the staging one.
        await rattler.install(
            records,
            staging,
            cache_dir=scratch,
            show_progress=False,
            alternative_target_prefix=prefix,
        )
    except InstallerError as error:
        raise AnycardError(
            f"cannot install into {staging.parent}: {error}",
            "Free some disk space, or set ANYCARD_CACHE to a larger disk.",
        ) from None
