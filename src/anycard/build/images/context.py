"""Fills a build context with our sources, and nothing else that a checkout may hold."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from anycard import cache, resources
from anycard.build import kernels, packed, pins, series, source
from anycard.build.images.manifest import Manifest
from anycard.build.images.recipe import Recipe
from anycard.build.series import Patch
from anycard.hardware import isa

JUNK = shutil.ignore_patterns("__pycache__", "data", "build.log")
# All that `anycard.build.packed` imports to compile against an installed torch.
CPU_KERNELS_BUILDER = ("build/packed.py", "cache.py", "errors.py", "process.py", "resources.py")


def fill_for_cpu(context: Path) -> None:
    _copy_ours(context)
    (context / "host.txt").write_text("\n".join(pins.load().tools["host"]))
    for compiled in (kernels.build(series.load(), isa.current()), packed.build()):
        shutil.copytree(compiled, context / "cache" / compiled.name, ignore=JUNK)


def fill_for_gpu(context: Path, recipe: Recipe) -> Manifest:
    """Patches to Python are kept apart from those to C++, so editing one recompiles nothing."""
    pinned, patches, tree = pins.load(), series.load(), vllm_files()
    _copy_ours(context)
    copy_cpu_kernels(context / "cpu-kernels")
    for folder in ("requirements", "overlay"):
        shutil.copytree(tree / folder, context / folder)
    shutil.copy(source.archive(pinned.vllm_version), context / "vllm.tar.gz")
    for name, lines in _requirements(pinned).items():
        (context / "requirements" / name).write_text("\n".join(lines))
    native = [diff for patch in patches for diff in _native(patch)]
    (context / "native.patch").write_text("".join(native), encoding="utf-8")
    fixes = [patch for patch in patches if patch.fields["Kind"] == "fix"]
    left_out = [
        patch.name
        for patch in fixes
        if recipe.has_stock_kernels and _native(patch) and patch.compiled_for(recipe.platform)
    ]
    manifest = Manifest(
        target=recipe.target,
        platform=recipe.platform,
        archs=list(recipe.archs),
        prebuilt=recipe.has_stock_kernels,
        vllm=pinned.vllm_version,
        patches=[patch.name for patch in patches if patch.name not in left_out],
        left_out=left_out,
        stock_files={file: sha256(tree / "stock" / file) for file in _python_files(patches)},
        patched_files={file: sha256(tree / "overlay" / file) for file in _python_files(patches)},
        native_patch=sha256(context / "native.patch"),
    )
    manifest.write(context / "image.json")
    return manifest


def copy_cpu_kernels(target: Path) -> None:
    """Their sources and the few modules that compile them, so that other edits reuse the layer."""
    files = [*packed.source_files(), *(resources.PACKAGE / name for name in CPU_KERNELS_BUILDER)]
    root = resources.PACKAGE.parent
    _copy_files((str(file.relative_to(root)) for file in files), root, target)


def _requirements(pinned: pins.Pins) -> dict[str, Sequence[str]]:
    """Our own requirement files, by name."""
    versions = [line.split()[0] for line in pinned.packages]
    vllm = [line for line in pinned.cuda_packages if line.startswith("vllm==")]
    return {
        "anycard.txt": [*pinned.tools["audit"], *pinned.media],
        "constraints.txt": [v for v in versions if v.split("==")[0] in pins.CHECKPOINT_READERS],
        # vLLM has a file of its own, since a build from source replaces only that package.
        "vllm.lock": vllm,
        "cuda.lock": [line for line in pinned.cuda_packages if line not in vllm],
        "cuda-build.lock": pinned.cuda_build_packages,
    }


def vllm_files() -> Path:
    """vLLM's build files, and the Python files that we patch, before and after."""
    patches, version = series.load(), pins.load().vllm_version

    def extract(staging: Path) -> None:
        tree = staging / "tree"
        source.unpack(version, tree)
        _copy_files(_python_files(patches), tree, staging / "stock")
        for patch in patches:
            source.apply(tree, patch)
        _copy_files(_python_files(patches), tree, staging / "overlay")
        for folder in ("docker", "requirements"):
            (tree / folder).rename(staging / folder)
        shutil.rmtree(tree)

    diffs = [patch.diffs for patch in patches]
    return cache.ensure(cache.entry("vllm-files", version, diffs), extract)


def sha256(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _native(patch: Patch) -> list[str]:
    return [diff for file, diff in patch.diffs.items() if not file.startswith("vllm/")]


def _python_files(patches: Sequence[Patch]) -> list[str]:
    return sorted({file for patch in patches for file in patch.diffs if file.startswith("vllm/")})


def _copy_files(files: Iterable[str], origin: Path, target: Path) -> None:
    for file in files:
        (target / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(origin / file, target / file)


def _copy_ours(context: Path) -> None:
    for package in ("anycard", "anycard_engine"):
        shutil.copytree(resources.PACKAGE.parent / package, context / "src" / package, ignore=JUNK)
    for folder in (resources.CONFIGS, resources.IMAGES, resources.PATCHES):
        shutil.copytree(folder, context / folder.name)
