"""What is timed, and what the results are held to."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True)
class Measure:
    name: str
    streams: int
    prompt_tokens: int
    steps: int  # Of decoding, after the prompt. With none, the prompt is what is timed.


DECODE = Measure("decode", streams=1, prompt_tokens=32, steps=64)
PREFILL = Measure("prefill", streams=1, prompt_tokens=512, steps=0)
BATCH = Measure("decode-16", streams=16, prompt_tokens=32, steps=32)
LONG = Measure("decode-long", streams=1, prompt_tokens=4096, steps=32)
SHORT = (DECODE, PREFILL, BATCH)
MEASURES = (*SHORT, LONG)


class Target(NamedTuple):
    name: str
    measure: Measure
    ours: str
    theirs: str
    least: float


def _against_llama_cpp(family: str, title: str, long: float) -> tuple[Target, ...]:
    sides = f"anycard{family}", f"llama.cpp{family}"
    return (
        Target(f"Decode, one stream{title}", DECODE, *sides, 1.1),
        Target(f"Prefill, 512 tokens{title}", PREFILL, *sides, 2.5),
        Target(f"Decode, 16 streams{title}", BATCH, *sides, 2.0),
        Target(f"Decode after 4,096 tokens{title}", LONG, *sides, long),
    )


TARGETS = (
    *_against_llama_cpp("", "", long=1.5),
    *_against_llama_cpp("-moe", ", MoE", long=1.5),
    *_against_llama_cpp("-hybrid", ", hybrid", long=1.2),
    Target("8-bit decode", DECODE, "anycard-8bit", "anycard", 0.5),
    Target("Act-order decode", DECODE, "anycard-act-order", "anycard", 0.9),
    Target("NVFP4 decode", DECODE, "anycard-nvfp4", "anycard", 0.85),
    Target("MXFP4 decode", DECODE, "anycard-mxfp4", "anycard", 0.85),
    Target("FP8 decode", DECODE, "anycard-fp8", "anycard-8bit", 0.85),
    Target("Q4_K_M decode", DECODE, "anycard-q4_k_m", "anycard", 0.85),
    Target("Q4_K_M prefill", PREFILL, "anycard-q4_k_m", "llama.cpp-q4_k_m", 1.5),
    Target("Q4_K_M, 16 streams", BATCH, "anycard-q4_k_m", "llama.cpp-q4_k_m", 1.5),
)


class Contender(Protocol):
    name: str
    measures: tuple[Measure, ...]
    threads: int | None
    step_bytes: int
    start_s: float  # From the launch to the first token.

    def rate(self, measure: Measure) -> float:
        """Tokens a second, in one run."""

    def peak_bytes(self) -> int: ...

    def settings(self) -> dict[str, object]: ...
