"""The last step of a GPU image's build: checks its patches, torch, plugin and kernels."""

import json
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from anycard.build import packed
from anycard.build.audit import families
from anycard.build.images.context import sha256
from anycard.build.images.manifest import Manifest
from anycard.errors import AnycardError
from anycard.hardware import isa
from anycard.hardware.drivers import NVIDIA_FOR_OUR_PTX
from anycard.process import CommandFailed, run, say

PYTHON = (sys.executable, "-P", "-W", "ignore")
TORCH_FIELDS = {"cuda": "cuda", "rocm": "hip", "xpu": "xpu"}
ASK_TORCH = (
    "import json, torch; print(json.dumps([torch.__version__,"
    f" [field for field in {list(TORCH_FIELDS.values())} if getattr(torch.version, field, None)]]))"
)
# vLLM only logs a plugin that fails to import, so ask for something that ours registers.
LOAD_PLUGIN = (
    "from vllm.plugins import load_general_plugins; load_general_plugins();"
    "from vllm.model_executor.layers.quantization import get_quantization_config as config;"
    "assert config('gptq').__module__ == 'anycard_engine.lowering.quant_configs', 'stock still reads GPTQ'"
)
LOAD_CPU_KERNELS = "from anycard_engine.kernels import packed; packed.paths()"


def faults(root: Path, site: Path, built: Manifest) -> list[str]:
    return [
        *unpatched(root, site, built),
        *_wrong_torch(built.platform),
        *_plugin_fault(),
        *_failed_probes(built.platform),
        *cpu_kernels_fault(isa.host_flags()),
        *forward_compatibility(Path("/")),
        *missing_code(site, built),
    ]


def unpatched(root: Path, site: Path, built: Manifest) -> Iterator[str]:
    for file, patched in built.patched_files.items():
        if not (site / file).is_file() or sha256(site / file) != patched:
            yield f"{file} lacks our patches"
    applied = root / "native.patch"  # The wheel's build saves the patch that it applied here.
    if not built.prebuilt and not (applied.is_file() and sha256(applied) == built.native_patch):
        yield "the kernels were built without our patches"


def missing_code(site: Path, built: Manifest) -> Iterator[str]:
    try:
        found = families.inventory(site, built.platform)
    except AnycardError as error:
        yield f"its binaries cannot be read ({error.cause})"
        return
    for family, archs in families.gaps(found, built.platform, built.archs):
        gap = f"{family.name} has no code for {' '.join(archs)}"
        if built.prebuilt and family.has_ptx and found[family.name]:
            say(f"warning: {gap}, only PTX, which needs driver R{NVIDIA_FOR_OUR_PTX} or later")
        else:
            yield gap


def cpu_kernels_fault(cpu_flags: frozenset[str]) -> Iterator[str]:
    """An older CPU can still serve on its GPU, or build the image for another machine."""
    if not find_spec(Path(packed.LIBRARY).stem):
        yield "our CPU kernels are absent"
    elif lacking := ", ".join(sorted(packed.CPU_FLAGS - cpu_flags)):
        say(f"warning: this CPU lacks {lacking}, so it cannot load our CPU kernels to test them")
    else:
        try:
            _python(LOAD_CPU_KERNELS)
        except CommandFailed as error:
            yield f"our CPU kernels do not load ({error.cause})"
        else:
            say("our CPU kernels load")


def forward_compatibility(root: Path) -> Iterator[str]:
    for library in sorted(root.glob("usr/local/cuda*/compat*/libcuda.so*"))[:1]:
        yield f"{library.parent} holds a driver library, which fails on a GeForce with error 804"


def _failed_probes(platform: str) -> Iterator[str]:
    probes = {
        "extensions": "vLLM's native extensions do not import",
        "media": "audio or video cannot be decoded",
    }
    env = {}
    if platform == "cuda":
        probes["compiler"] = "nvcc cannot build a kernel, as FlashInfer will ask it to"
        # The extensions link the driver's library, and a build has no driver.
        env["LD_PRELOAD"] = f"{os.environ.get('CUDA_HOME')}/lib64/stubs/libcuda.so"
    for probe, fault in probes.items():
        try:
            run([*PYTHON, "-m", "anycard.build.audit.probes", probe, platform], env=env, fix="")
        except CommandFailed as error:
            yield f"{fault} ({error.cause})"
        else:
            say(f"the probe of {probe} passed")


def _wrong_torch(platform: str) -> Iterator[str]:
    try:
        version, builds = json.loads(_python(ASK_TORCH).splitlines()[-1])
    except CommandFailed as error:
        yield f"torch does not import ({error.cause})"
        return
    if TORCH_FIELDS[platform] not in builds:
        yield f"torch {version} is built for {builds[0] if builds else 'the CPU'}, not {platform}"


def _plugin_fault() -> Iterator[str]:
    try:
        _python(LOAD_PLUGIN)
    except CommandFailed as error:
        yield f"the plugin does not load ({error.cause})"


def _python(code: str) -> str:
    return run([*PYTHON, "-c", code], fix="")
