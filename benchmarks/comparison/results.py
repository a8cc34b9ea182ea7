"""The comparison's figures as JSON, and as tables."""

import os
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from anycard.hardware import isa, machine
from anycard.tables import columns
from comparison.measures import DECODE, MEASURES, TARGETS, Contender, Target

FORMAT = 1
# Each contender's tokens a second, by measure and round.
Rates = Mapping[str, Mapping[str, Sequence[float]]]


def cores() -> list[int]:
    """One logical CPU of each core that we may use."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    allowed = sorted(os.sched_getaffinity(0))
    by_core = {machine.read(Path(topology.format(cpu))) or cpu: cpu for cpu in allowed}
    return sorted(by_core.values())


def build(
    shape: str,
    contenders: Sequence[Contender],
    rates: Rates,
    bandwidths: Sequence[float],
    disturbed_runs: int,
) -> dict[str, Any]:
    name = re.search(r"model name\s*: (.*)", machine.read(Path("/proc/cpuinfo")))
    bandwidth = _spread(bandwidths)
    return {
        "format": FORMAT,
        "shape": shape,
        "hardware": {
            "cpu": name[1] if name else None,
            "cores": len(cores()),
            "instruction_set": isa.current().name,
            "memory_bytes": machine.memory_bytes(Path("/")),
            "bandwidth_gb_per_s": bandwidth,
        },
        "disturbed_runs": disturbed_runs,
        "measures": list(map(asdict, MEASURES)),
        "contenders": {c.name: _entry(c, rates[c.name], bandwidth["median"]) for c in contenders},
        "targets": [judge(target, rates) for target in TARGETS if _was_timed(target, rates)],
    }


def _was_timed(target: Target, rates: Rates) -> bool:
    return all(target.measure.name in rates.get(name, {}) for name in (target.ours, target.theirs))


def _entry(one: Contender, rates: Mapping[str, Sequence[float]], gb_per_s: float) -> dict[str, Any]:
    return {
        "tokens_per_s": {measure: _spread(rounds) for measure, rounds in rates.items()},
        "step_bytes": one.step_bytes,
        "bandwidth_share": statistics.median(rates[DECODE.name]) * one.step_bytes / gb_per_s / 1e9,
        "peak_bytes": one.peak_bytes(),
        "start_s": one.start_s,
        "threads": one.threads,
        "settings": one.settings(),
    }


def judge(target: Target, rates: Rates) -> dict[str, Any]:
    """Each ratio is taken within a round, where both sides had the machine in the same state."""
    ours, theirs = (rates[name][target.measure.name] for name in (target.ours, target.theirs))
    ratio = _spread([one / other for one, other in zip(ours, theirs, strict=True)])
    named = target._asdict() | {"measure": target.measure.name}
    return named | {"ratio": ratio, "met": ratio["median"] >= target.least}


def _spread(rounds: Sequence[float]) -> dict[str, Any]:
    median = statistics.median(rounds)
    return {"median": median, "min": min(rounds), "max": max(rounds), "rounds": list(rounds)}


def summary(report: Mapping[str, Any]) -> str:
    hardware, contenders = report["hardware"], report["contenders"]
    heads = [measure.name.upper() for measure in MEASURES]
    rows = [
        (
            name,
            *(_shown(entry["tokens_per_s"].get(measure.name), 1) for measure in MEASURES),
            f"{entry['bandwidth_share']:.0%}",
            f"{entry['peak_bytes'] / 1e9:.2f}",
            f"{entry['start_s']:.1f}",
            entry["threads"],
        )
        for name, entry in contenders.items()
    ]
    parts = [
        f"{hardware['cpu']}: {hardware['cores']} cores, {hardware['instruction_set']}, "
        f"{hardware['memory_bytes'] / 1e9:.0f} GB, reading "
        f"{_shown(hardware['bandwidth_gb_per_s'], 1)} GB/s\n"
        f"The {report['shape']} shape, in tokens a second: the median (and range) of the rounds",
        columns(["ENGINE", *heads, "BANDWIDTH", "PEAK GB", "START S", "THREADS"], rows),
    ]
    if judged := [
        (t["name"], t["theirs"], _shown(t["ratio"], 2), t["least"], "yes" if t["met"] else "no")
        for t in report["targets"]
    ]:
        parts.append(columns(["MEASURE", "AGAINST", "RATIO", "TARGET", "MET"], judged))
    notes = [
        f"{name}, {key}: {value}"
        for name, entry in contenders.items()
        for key, value in entry["settings"].items()
        if value
    ]
    if report["disturbed_runs"]:
        notes.append(f"Other programs disturbed {report['disturbed_runs']} of the runs.")
    if len({entry["threads"] for entry in contenders.values()}) > 1:
        notes.append("The thread counts differ. To even them, set VLLM_CPU_NUM_OF_RESERVED_CPU=0.")
    return "\n\n".join([*parts, "\n".join(notes)]).rstrip()


def _shown(spread: Mapping[str, float] | None, digits: int) -> str | None:
    if spread is None:
        return None
    return "{median:.{0}f} ({min:.{0}f}-{max:.{0}f})".format(digits, **spread)
