"""The x86 instruction sets that the CPU engine is built for."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from anycard.errors import AnycardError


@dataclass(frozen=True)
class InstructionSet:
    name: str
    cpu_flags: frozenset[str]
    extension: str  # The CMake target, and the module that vLLM imports.
    hidden_features: str  # Prefixes of the newer CPU features to hide from vLLM in this build.


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"}
_BF16 = _AVX512 | {"avx512_bf16", "avx512_vnni"}
_AMX = _BF16 | {"amx_bf16", "amx_tile", "amx_int8"}

BEST_FIRST = (
    InstructionSet("amx", _AMX, "_C", "amx_fp8,avx10"),
    InstructionSet("avx512-bf16", _BF16, "_C", "amx,avx10"),
    InstructionSet("avx512", _AVX512, "_C_AVX512", "amx,avx10,avx512_bf16"),
    InstructionSet("avx2", _AVX2, "_C_AVX2", "amx,avx10,avx512"),
)


def host_flags() -> frozenset[str]:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise AnycardError(
            f"the CPU engine needs Linux on x86-64, not {platform.system()} {platform.machine()}",
            "Use an x86-64 Linux machine, or WSL 2 on Windows.",
        )
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return frozenset(next(line for line in lines if line.startswith("flags")).split()[2:])


def choose(flags: frozenset[str], wanted: str | None = None) -> InstructionSet:
    """The set called `wanted`, or else the best one that a CPU with `flags` runs."""
    usable = [isa for isa in BEST_FIRST if isa.cpu_flags <= flags]
    if not usable:
        raise AnycardError(
            f"this CPU lacks {', '.join(sorted(_AVX2 - flags))}, which our CPU kernels need",
            "Use a newer CPU; in a virtual machine, set the CPU type to 'host'.",
        )
    if not wanted:
        return usable[0]
    by_name = {isa.name: isa for isa in BEST_FIRST}
    isa = by_name.get(wanted.strip().lower().replace("_", "-"))
    if isa is None:
        raise AnycardError(
            f"'{wanted}' is not an instruction set", f"Set ANYCARD_ISA to {' or '.join(by_name)}."
        )
    if isa not in usable:
        raise AnycardError(
            f"this engine is built for {isa.name}, and this CPU lacks "
            f"{', '.join(sorted(isa.cpu_flags - flags))}",
            f"Build one for it: ANYCARD_ISA={usable[0].name} make image TARGET=cpu",
        )
    return isa


def current() -> InstructionSet:
    return choose(host_flags(), os.environ.get("ANYCARD_ISA"))
