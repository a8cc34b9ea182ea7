"""The vLLM options that affect a verdict, parsed into numbers."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anycard.checkpoint import pinned
from anycard.errors import AnycardError, suggest
from anycard.hardware import catalog, machine
from anycard.plan import host_experts
from anycard.profile import flags, options

Args = Mapping[str, options.Value]
MAX_RANKS = 256
MAX_RAM_GIB = 65536
# vLLM's batch grows with the card: (GiB of memory, tokens in a step, requests in a step).
BATCH_TIERS = ((160, 16384, 1024), (70, 8192, 1024), (0, 2048, 256))


def whole(args: Args, name: str, least: int = 1) -> int | None:
    """An option as a whole number, or None for auto. As in vLLM, 1k is 1000 and 1K is 1024."""
    text = str(args.get(name, "auto")).strip().replace("_", "")
    if text.lower() == "auto" or (name, text) == ("max-model-len", "-1"):
        return None
    found = re.fullmatch(r"\+?([0-9]{1,18}(?:\.[0-9]+)?)([kmgtKMGT]?)", text)
    if found:
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        value = int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)
        if value >= least:
            return value
    raise AnycardError(f"--{name} cannot be {text}", f"Give it a whole number from {least} up.")


def document(args: Args, name: str) -> dict[str, Any]:
    """An option that takes a JSON object. As in vLLM, dotted keys replace the whole of it."""
    found: dict[str, Any] = {}
    for key, value in args.items():
        if key.startswith(f"{name}."):
            flags.merge(found, flags.nested(key.partition(".")[2], str(value)))
    if found or args.get(name, "None") == "None":
        return found
    given = options.from_json(str(args[name]))
    if not isinstance(given, dict):
        raise AnycardError(f"--{name} is no JSON object", "Check its quotes, commas and braces.")
    return given


def _amount(args: Args, name: str, most: float) -> float | None:
    if name not in args:
        return None
    value = float(str(args[name]))
    if not 0 <= value <= most or (most == 1 and not value):
        raise AnycardError(f"--{name} cannot be {args[name]}", f"Keep it between 0 and {most:g}.")
    return value


def _gibibytes(args: Args, name: str) -> int:
    return int((_amount(args, name, 1 << 20) or 0) * (1 << 30))


def this_host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def ram_bytes(ram_gib: float | None) -> int | None:
    """The option --ram."""
    if ram_gib is None:
        return None
    if not 1 <= ram_gib <= MAX_RAM_GIB:
        raise AnycardError(
            f"--ram is in GiB, from 1 to {MAX_RAM_GIB}, and cannot be {ram_gib:g}",
            "Give the host's memory, as in 64.",
        )
    return int(ram_gib * (1 << 30))


def _usual_host_bytes(card: catalog.Gpu) -> int:
    """What a card leaves in RAM is locked there, so a container's limit counts in full."""
    if card.arch.target == "cpu":
        return this_host_bytes()
    return machine.within_memory_limit(Path("/"), this_host_bytes())


def count(args: Args, name: str) -> int | None:
    """An option that vLLM reads as a plain integer, with no auto and no suffix."""
    if name not in args:
        return None
    text = str(args[name]).strip().replace("_", "")
    if not re.fullmatch(r"\+?[0-9]{1,18}", text):
        raise AnycardError(f"--{name} cannot be {text}", "Give it a whole number from 0 up.")
    return int(text)


@dataclass(frozen=True)
class Settings:
    args: Args
    tensor_ranks: int
    stages: int  # --pipeline-parallel-size
    replicas: int  # --data-parallel-size
    length: int | None  # --max-model-len
    utilization: float | None  # --gpu-memory-utilization
    cache_bytes: int | None  # --kv-cache-memory-bytes
    offloaded_bytes: int  # --cpu-offload-gb
    batch_tokens: int  # --max-num-batched-tokens
    batch_requests: int  # --max-num-seqs
    offloaded_cache_bytes: int = 0  # --kv-offloading-size
    host_bytes: int = field(default_factory=this_host_bytes)
    draft_tokens: int = 0  # In each step. Its default depends on the model, so `read` leaves it 0.
    host_experts: int = 0  # --host-experts
    streamed_from: int | None = None  # --stream-experts-from

    def text(self, name: str) -> str:
        return str(self.args.get(name, "auto"))

    def is_on(self, name: str) -> bool:
        return self.args.get(name) is True

    def document(self, name: str) -> dict[str, Any]:
        return document(self.args, name)

    @property
    def steps_in_flight(self) -> int:
        """Asynchronous scheduling prepares one step more than the stages are running."""
        return self.stages if self.args.get("async-scheduling") is False else self.stages + 1

    @property
    def float_bytes(self) -> int:
        return 4 if self.text("dtype") in ("float", "float32") else 2


def read(args: Args, cards: Sequence[catalog.Gpu], host_bytes: int | None = None) -> Settings:
    """There is one card for each rank. By default, the tensor-parallel size uses them all."""
    stages = whole(args, "pipeline-parallel-size") or 1
    replicas = whole(args, "data-parallel-size") or 1
    ranks = whole(args, "tensor-parallel-size") or max(len(cards) // stages // replicas, 1)
    if (needed := ranks * stages * replicas) != len(cards):
        raise AnycardError(
            f"the parallel sizes multiply to {needed}, and there are {len(cards)} cards",
            "Make --gpus, the other parallel sizes and the cards agree.",
        )
    known = pinned.table("limits")["kv_cache_dtypes"]
    if (dtype := str(args.get("kv-cache-dtype", "auto"))) not in known:
        fix = suggest(dtype.lower(), known, "Use auto or fp8.")
        raise AnycardError(f"--kv-cache-dtype cannot be '{dtype}'", fix)
    _, tokens, requests = next(tier for tier in BATCH_TIERS if (cards[0].memory or 0) >= tier[0])
    utilization = _amount(args, "gpu-memory-utilization", 1)
    return Settings(
        args=args,
        tensor_ranks=ranks,
        stages=stages,
        replicas=replicas,
        length=whole(args, "max-model-len"),
        utilization=utilization or _amount(args, "device-memory-utilization", 1),
        cache_bytes=whole(args, "kv-cache-memory-bytes"),
        offloaded_bytes=_gibibytes(args, "cpu-offload-gb"),
        batch_tokens=whole(args, "max-num-batched-tokens") or tokens,
        batch_requests=whole(args, "max-num-seqs") or requests,
        offloaded_cache_bytes=_gibibytes(args, "kv-offloading-size"),
        host_bytes=host_bytes or _usual_host_bytes(cards[0]),
        host_experts=count(args, host_experts.OPTION) or 0,
        streamed_from=count(args, host_experts.STREAM_OPTION),
    )
