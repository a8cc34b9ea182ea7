"""Reads `kit/cases.toml`."""

import os
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anycard.errors import AnycardError
from kit import marlin

CASES_FILE = Path(os.environ.get("KIT_CASES") or Path(__file__).with_name("cases.toml"))
# These flags let several servers share a card, without turning off compilation or CUDA graphs.
SHARING = ("--gpu-memory-utilization=0.1", "--kv-cache-memory-bytes=512M")
PLAN_ROW = re.compile(r"(?:^|(?<=\] ))\d+ x \w.*", re.MULTILINE)
# vLLM's "compiled" line has two wordings, with and without ahead-of-time compilation.
LOG_LINES = {
    "compiled": r"torch\.compile .*took",
    "graphs": "Graph capturing finished",
    "sleep": "It took .* to wake up",
    "streaming": "they are streamed to the card",
    "fresh replay": "a replayed graph gets fresh results",
    "stale replay": "gives other results when it is replayed",
}


@dataclass(frozen=True)
class Case:
    format: str
    model: str
    kernel: str
    layout: dict[str, Any] = field(default_factory=dict)
    # Pairs of a pattern for modules' names, and the format or GGUF type that those have instead.
    overrides: list[list[str]] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    dtype: str = "bfloat16"
    flags: list[str] = field(default_factory=list)
    alone: bool = False  # It gets the whole card, with no other server running.
    # What the log must show, beside the kernel.
    shows: list[str] = field(default_factory=lambda: ["compiled", "graphs"])
    # For timing: the batch sizes, and how many tokens each request decodes.
    streams: list[int] = field(default_factory=lambda: [1, 16])
    tokens: int = 200
    prompt: int = 0  # If it is not 0, prefill is timed too, on a prompt of this many tokens.
    # For timing two ways of doing one thing: more flags for "patched" or for "stock" alone.
    engine_flags: dict[str, list[str]] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        return self.flags if self.alone else [*SHARING, *self.flags]

    @property
    def has_adapter(self) -> bool:
        return "--enable-lora" in self.flags

    @property
    def sleeps(self) -> bool:
        """Its output is then judged after it has slept and woken."""
        return "--enable-sleep-mode" in self.flags

    @property
    def variant(self) -> marlin.Variant:
        """The one that it needs, if its `kernel` is Marlin for integers."""
        usual: dict[str, Any] = {"bits": 4, "symmetric": True, "group": 128} | self.layout
        return marlin.Variant(usual["bits"], usual["symmetric"], self.dtype, usual["group"])

    def read_log(self, log: str) -> dict[str, list[str]]:
        """The patched engine's plan, and what this case expects that its log does not show."""
        plan = PLAN_ROW.findall(log)
        missing = [name for name in self.shows if not re.search(LOG_LINES[name], log)]
        if not any(self.kernel in re.split(r"[ /]", row) for row in plan):
            missing.append(self.kernel)
        return {"plan": plan, "missing": missing}


@contextmanager
def _reading(file: Path) -> Iterator[dict[str, Any]]:
    """The file's tables. A fault in them, or in what is made of them, becomes one clear error."""
    try:
        yield tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise AnycardError(f"{file.name}: {error}", "Write the case like its neighbours.") from None


def load(file: Path = CASES_FILE) -> dict[str, dict[str, Case]]:
    """Each step's cases, by name."""
    with _reading(file) as steps:
        return {
            step: {name: Case(**line) for name, line in steps.get(step, {}).items()}
            for step in ("serve", "time")
        }


def skipped_kernels(file: Path = CASES_FILE) -> list[str]:
    """Those that `verify` leaves out."""
    with _reading(file) as steps:
        return list(steps.get("verify", {}).get("skip", []))


def marlin_for(tasks: Sequence[str]) -> dict[str, Collection[marlin.Variant]]:
    """The Marlin variants for these tasks.

    That is all of them for `verify`, `experts`, `compile` alone, and any case of FP8, FP4 or GGUF,
    whose format has no `layout`.
    """
    named = {f"{step}/{name}": case for step, own in load().items() for name, case in own.items()}
    chosen = [named[task] for task in tasks if task in named]
    has_other = any(re.search("fp[48]|gpt-oss|gguf", case.format) for case in chosen)
    if "verify" in tasks or "experts" in tasks or has_other or not chosen:
        return dict.fromkeys((marlin.DENSE, marlin.EXPERTS), marlin.VARIANTS)
    return {
        marlin.DENSE: {case.variant for case in chosen},
        marlin.EXPERTS: {case.variant for case in chosen if case.kernel == "MarlinExperts"},
    }
