"""Inside a GPU image's build: patches the installed vLLM, and adds the plugin and commands."""

import compileall
import shlex
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from anycard import resources
from anycard.build import bundle, engine
from anycard.build.images import manifest
from anycard.build.images.context import sha256
from anycard.errors import AnycardError


def vllm_site() -> Path:
    spec = find_spec("vllm")
    if not (spec and spec.origin):
        raise AnycardError("the image holds no vLLM", "Check BASE_IMAGE.")
    return Path(spec.origin).parents[1]


def install(root: Path, site: Path, built: manifest.Manifest) -> None:
    for file, stock in built.stock_files.items():
        if not (site / file).is_file() or sha256(site / file) != stock:
            raise AnycardError(
                f"the image has another {file} than vLLM {built.vllm}, so our patches do not fit",
                "Unset BASE_IMAGE, or name a copy of that very release.",
            )
    for file in built.patched_files:
        shutil.copyfile(root / "overlay" / file, site / file)
        compileall.compile_file(site / file, quiet=1, force=True)
    (site / "anycard.pth").write_text(f"{root / 'src'}\n{root / 'cpu-kernels'}\n")
    engine.register_plugin(site)
    # A read-only container cannot cache bytecode.
    compileall.compile_dir(root / "src", quiet=1)
    bundle.write_commands(root / "bin", shlex.quote(sys.executable))


if __name__ == "__main__":
    try:
        built = manifest.read()
        assert built
        install(resources.ROOT, vllm_site(), built)
    except AnycardError as error:
        sys.exit(f"anycard: {error}")
