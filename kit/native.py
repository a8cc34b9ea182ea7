"""Compiles the few of vLLM's CUDA kernels that the kit's cases call."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from anycard.errors import AnycardError
from kit import marlin

NO_CUTLASS = Path(__file__).with_name("no_cutlass.cpp")
# The machine that compiles may have no driver, so the allocator links to an empty one of this name.
DRIVER = "libcuda.so.1"


@dataclass(frozen=True)
class Extension:
    name: str
    bindings: str
    marlin: str
    # Each source file, and the operators that the engine takes from it.
    sources: Mapping[str, Sequence[str]]

    @property
    def library(self) -> str:
        return f"{self.name}.abi3.so"

    @property
    def operators(self) -> list[str]:
        return [name for names in self.sources.values() for name in names]


# Attention, the KV cache's writes and sampling are Triton kernels, so they need nothing here.
EXTENSIONS = (
    Extension(
        "_C_stable_libtorch",
        "torch_bindings.cpp",
        marlin.DENSE,
        {
            "ops.h": ["weak_ref_tensor"],
            NO_CUTLASS.name: [
                "cutlass_scaled_mm_supports_fp8",
                "cutlass_scaled_mm_supports_block_fp8",
                "cutlass_scaled_mm_supports_fp4",
                "cutlass_group_gemm_supported",
            ],
            "cuda_view.cu": ["get_cuda_view_from_cpu_tensor"],
            "cuda_utils_kernels.cu": [
                "get_device_attribute",
                "get_max_shared_memory_per_block_device_attribute",
            ],
            "activation_kernels.cu": [
                "silu_and_mul",
                "gelu_and_mul",
                "gelu_tanh_and_mul",
                "swigluoai_and_mul",
                "silu_and_mul_with_clamp",
                "masked_moe_activation",
                "relu_squared",
            ],
            "mamba/gdn_prefill_conv.cu": ["gdn_prefill_conv"],
            "quantization/w8a8/fp8/common.cu": [
                "static_scaled_fp8_quant",
                "dynamic_scaled_fp8_quant",
                "dynamic_per_token_scaled_fp8_quant",
            ],
            "quantization/w8a8/fp8/per_token_group_quant.cu": ["per_token_group_fp8_quant"],
            "quantization/fused_kernels/fused_silu_mul_block_quant.cu": [
                "silu_and_mul_per_block_quant"
            ],
            "layernorm_kernels.cu": ["rms_norm", "fused_add_rms_norm"],
            "pos_encoding_kernels.cu": ["rotary_embedding", "rotary_embedding_out"],
            "quantization/marlin/marlin.cu": ["marlin_gemm"],
            "quantization/marlin/gptq_marlin_repack.cu": ["gptq_marlin_repack"],
            "quantization/marlin/awq_marlin_repack.cu": ["awq_marlin_repack"],
        },
    ),
    Extension(
        "_moe_C_stable_libtorch",
        "moe/torch_bindings.cpp",
        marlin.EXPERTS,
        {
            "moe/moe_align_sum_kernels.cu": ["moe_align_block_size", "moe_sum"],
            "moe/topk_softmax_kernels.cu": ["topk_softmax", "topk_sigmoid"],
            "moe/moe_wna16.cu": ["moe_wna16_gemm"],
            "moe/marlin_moe_wna16/ops.cu": ["moe_wna16_marlin_gemm"],
        },
    ),
)
ALLOCATOR = "cumem_allocator"  # A Python module, which sleep mode needs.
LIBRARIES = (*(extension.library for extension in EXTENSIONS), f"{ALLOCATOR}.abi3.so")
# As in vLLM's CMakeLists.txt, which itself would download CUTLASS.
COMMON_FLAGS = (
    *("-std=c++20", "-O3", "-DNDEBUG", "-DUSE_CUDA", "-DPy_LIMITED_API=3"),
    "-DTORCH_TARGET_VERSION=0x020B000000000000ULL",
)
NVCC_FLAGS = (
    *("-DENABLE_FP8", "--expt-relaxed-constexpr", "-static-global-template-stub=false"),
    *("--expt-extended-lambda", "-Xcompiler=-fPIC"),
)
REGISTRATION = re.compile(r'^ *\w+\.impl\(\s*"([\w.]+)",[^;]*;', re.MULTILINE)


def keep_only(bindings: str, operators: Collection[str]) -> str:
    """Drop the other operators' kernels. Their schemas stay, since imports of vLLM name them."""
    return REGISTRATION.sub(lambda found: found[0] if found[1] in operators else "", bindings)


def build(
    csrc: Path, folder: Path, arch: str, jobs: int, wanted: Mapping[str, Collection[marlin.Variant]]
) -> None:
    """Leave the LIBRARIES in `folder`. Ninja resumes where an earlier call was stopped.

    `wanted` has the variants of Marlin, for dense layers and for experts.
    """
    ninja = _program("ninja")
    _program("g++")  # Raises if it is missing, before anything is compiled.
    folder.mkdir(parents=True, exist_ok=True)
    lines = _rules(csrc, arch)
    for extension in EXTENSIONS:
        own = folder / extension.name
        # Keep the variants already compiled, since changing the list recompiles the selector.
        variants = [
            variant
            for variant in marlin.VARIANTS
            if variant in wanted[extension.marlin] or (own / f"{variant.stem}.o").exists()
        ]
        generated = marlin.sources(csrc, variants)
        bindings = (csrc / extension.bindings).read_text(encoding="utf-8")
        files = {"bindings.cpp": keep_only(bindings, extension.operators), **generated}
        if NO_CUTLASS.name in extension.sources:
            files[NO_CUTLASS.name] = NO_CUTLASS.read_text(encoding="utf-8")
        for name, text in files.items():
            _write_if_changed(own / name, text)
        sources = [csrc / name for name in extension.sources if name not in files]
        sources += [own / name for name in files]
        includes = [own, csrc / extension.marlin, (csrc / extension.bindings).parent]
        objects = []
        for source in sources:
            if source.suffix != ".h":
                objects.append(f"{extension.name}/{source.stem}.o")
                lines.append(f"build {objects[-1]}: {source.suffix[1:]} {_escaped(source)}")
                lines.append(f"  options = {_words([f'-I{path}' for path in includes])}")
        lines.append(f"build {extension.library}: link {' '.join(objects)}")
    lines.append(f"build {DRIVER}: driver")
    lines.append(f"build {ALLOCATOR}.o: cpp {_escaped(csrc / ALLOCATOR)}.cpp")
    lines.append("  options = -UPy_LIMITED_API")  # It calls functions that are newer than that API.
    lines.append(f"build {ALLOCATOR}.abi3.so: link_to_driver {ALLOCATOR}.o {DRIVER}")
    _write_if_changed(folder / "build.ninja", "\n".join(lines) + "\n")
    if subprocess.run([ninja, "-C", folder, f"-j{jobs}", "-k0"], check=False).returncode:
        raise AnycardError("the kernels do not compile", "The compiler's reason is in the log.")


def load(folder: Path) -> list[str]:
    """Load both extensions with every symbol resolved, and list the operators that have a kernel."""
    import torch

    before = set(torch._C._dispatch_get_all_op_names())
    for extension in EXTENSIONS:
        ctypes.CDLL(str(folder / extension.library), mode=os.RTLD_NOW)
    added = sorted(set(torch._C._dispatch_get_all_op_names()) - before)
    runnable = [name for name in added if torch._C._dispatch_has_kernel(name)]
    wanted = {name for extension in EXTENSIONS for name in extension.operators}
    if missing := wanted - {name.partition("::")[2] for name in runnable}:
        raise AnycardError(
            f"no kernel was registered for {', '.join(sorted(missing))}",
            "Check their names in kit/native.py against vLLM's torch_bindings.cpp.",
        )
    return runnable


def _rules(csrc: Path, arch: str) -> list[str]:
    nvcc, torch = _program("nvcc"), _package("torch")
    # The CUDA runtime that torch loads, and cuBLAS's headers, which a bare nvcc lacks.
    cuda = _package("nvidia") / "cu13"
    folders = [torch / "include", sysconfig.get_path("include")]
    common = [*COMMON_FLAGS, f"-I{csrc}", *(f"-I{folder}" for folder in folders)]
    fallback = f"-idirafter{cuda / 'include'}"
    device = [nvcc, *common, *NVCC_FLAGS, f"-Xcompiler={fallback}"]
    target = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    libraries = [
        *(f"-L{torch / 'lib'}", "-ltorch_cpu", "-ltorch_cuda"),
        *(f"-L{cuda / 'lib'}", "-l:libcudart.so.13"),
    ]
    compile_one = "$options -MD -MF $out.d -c $in -o $out"
    compile_one += "\n  depfile = $out.d\n  deps = gcc\n  description = $out"
    return [
        f"rule cu\n  command = {_words([*device, target])} {compile_one}",
        f"rule cpp\n  command = {_words(device)} {compile_one}",
        f"rule link\n  command = g++ -shared $in {_words(libraries)} -o $out",
        "rule driver\n  command = g++ -shared -x c /dev/null -Wl,-soname,$out -o $out",
        "rule link_to_driver\n  command = g++ -shared -Wl,--no-as-needed $in -o $out",
    ]


def _program(name: str) -> str:
    places = [sysconfig.get_path("scripts"), os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    if found := shutil.which(name, path=os.pathsep.join(places)):
        return found
    raise AnycardError(f"{name} is not installed", "Put it on the PATH.")


def _package(name: str) -> Path:
    spec = find_spec(name)
    if not (spec and spec.submodule_search_locations):
        raise AnycardError(f"this Python has no {name}", "Use the one that has torch for CUDA 13.")
    return Path(next(iter(spec.submodule_search_locations)))


def _words(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _escaped(path: Path) -> str:
    return re.sub(r"[$ :]", r"$\g<0>", str(path))


def _write_if_changed(file: Path, text: str) -> None:
    """A new time stamp would make ninja compile the file again."""
    if not file.is_file() or file.read_text(encoding="utf-8") != text:
        file.parent.mkdir(exist_ok=True)
        file.write_text(text, encoding="utf-8")
