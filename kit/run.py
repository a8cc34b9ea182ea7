"""`kit/run.sh`: runs the steps in order on the borrowed machine, and writes the report."""

import argparse
import hashlib
import os
import platform
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from importlib import metadata
from pathlib import Path

from anycard import cache
from anycard.errors import AnycardError, suggest
from anycard.process import run, say
from kit import cases, layout, pins, steps, tasks
from kit.steps import PREPARATION

NO_COMPILING = {"unpack", "kernels", "bandwidth"}  # These call none of vLLM's CUDA kernels.
MOST_AT_ONCE = 14  # A task mostly keeps one core busy, and a server takes 2 GiB of the card.
PASSED, FAILED, UNFINISHED = 0, 1, 3
# A change in any of these folders invalidates the earlier results.
TESTED = ("kit", "src", "configs", "benchmarks", "tests/kernels", "tests/runner", "tests/support")
CARD_PROBE = """\
import torch
print("\\n%s\\nsm_%d%d" % (torch.cuda.get_device_name(), *torch.cuda.get_device_capability()))
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="kit/run.sh", description="See docs/how-to/run-the-gpu-kit.md."
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        metavar="STEP[/CASE]",
        help=f"the steps or cases to run, of {', '.join(steps.STEPS)} (default: all)",
    )
    add("--out", type=Path, default=layout.ROOT / "build/kit-report", help="the report's folder")
    add("--kit", type=Path, default=layout.PACKED, help="the folder that `make kit` filled")
    add("--again", action="store_true", help="also repeat the tasks that have ended")
    add("--arch", help="the architecture to compile for, such as sm_90 (default: the card's)")
    add(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        help="the number of CPU cores to use",
    )
    add(
        "--minutes",
        type=float,
        default=9.5,
        help="stop after this many minutes; a later run resumes (default: 9.5)",
    )
    add(
        "--task-minutes",
        type=float,
        default=7,
        help="fail a task after this many minutes (default: 7)",
    )
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    deadline = time.monotonic() + 60 * args.minutes
    if min(args.jobs, args.minutes, args.task_minutes) <= 0:
        raise AnycardError("--jobs and the minutes must be above zero", "Give them a count.")
    names = task_names()
    chosen = choose(args.names, names)
    machine = _machine(args.arch)
    laid_out = layout.load(args.kit.resolve(), machine["arch"])
    results = cache.entry("kit-results", laid_out.names, machine, _checkout_hash())
    every = {name: _task(name, laid_out, results, args.jobs, chosen) for name in names}
    for name in chosen:
        if args.again or name in PREPARATION:
            every[name].forget()
    args.out.mkdir(parents=True, exist_ok=True)

    limits = laid_out.environment(), 60 * args.task_minutes, deadline
    for batch in batches(chosen):
        waiting = [every[name] for name in batch if every[name].outcome()["status"] == "unfinished"]
        with ThreadPoolExecutor(min(MOST_AT_ONCE, max(args.jobs - 1, 1))) as pool:
            running = {pool.submit(task.run, *limits): task for task in waiting}
            for ended in as_completed(running):
                ended.result()
                say(summary(running[ended]))
                tasks.write_report(list(every.values()), machine, args.out)
        if batch[0] in PREPARATION and every[batch[0]].outcome()["status"] != "passed":
            break

    statuses = [every[name].outcome()["status"] for name in chosen]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    say(f"{counts}. The report and the logs are in {args.out}")
    if "failed" in statuses:
        return FAILED
    if "unfinished" in statuses:
        say("the time is up. Run the same command again to go on")
        return UNFINISHED
    return PASSED


def task_names() -> list[str]:
    by_step: dict[str, Collection[str]] = {
        **cases.load(),
        "kernels": steps.KERNEL_TESTS,
        "bandwidth": steps.TIMED_ENCODINGS,
    }
    names = []
    for step in steps.STEPS:
        if step in by_step:
            names += [f"{step}/{case}" for case in by_step[step]]
        else:
            names.append(step)
    return names


def choose(asked: Sequence[str], names: Sequence[str]) -> list[str]:
    """The tasks asked for, by their own names or their step's, and those that they need."""
    wanted = {name.lower().replace("_", "-") for name in asked} or set(steps.STEPS)
    if unknown := sorted(wanted - {*names, *steps.STEPS}):
        fix = suggest(unknown[0], [*steps.STEPS, *names], f"Name one of {', '.join(names)}.")
        raise AnycardError(f"there is no step or case '{unknown[0]}'", fix)
    compiles = any(name.partition("/")[0] not in NO_COMPILING for name in wanted)
    wanted |= set(PREPARATION) if compiles else {"unpack"}
    return [name for name in names if wanted & {name, name.partition("/")[0]}]


def batches(chosen: Sequence[str]) -> list[list[str]]:
    """The tasks of one batch may run at once. A timing among them waits for the card."""
    servers = [f"serve/{name}" for name, case in cases.load()["serve"].items() if not case.alone]
    # The longest go first, so that no core is idle at the end.
    sharing = ["verify", *(f"kernels/{name}" for name in steps.KERNEL_TESTS), *servers]
    sharing += [f"time/{name}" for name in cases.load()["time"]]
    shared = [name for name in sharing if name in chosen]
    first = [[name] for name in chosen if name in PREPARATION]
    last = [[name] for name in chosen if name not in (*PREPARATION, *shared)]
    return [batch for batch in (*first, shared, *last) if batch]


def summary(task: tasks.Task) -> str:
    outcome = task.outcome()
    facts = [outcome["status"]]
    if "seconds" in outcome:
        facts[0] += f" in {outcome['seconds']} s"
    if "error_nats" in outcome:
        facts.append(f"{outcome['error_nats']} nats from transformers")
    if outcome.get("missing"):
        facts.append(f"no sign of {', '.join(outcome['missing'])}")
    for speed in outcome.get("decode", []):
        facts.append(f"{speed['ratio']} of stock's speed at batch size {speed['streams']}")
    if "prefill" in outcome:
        facts.append(f"{outcome['prefill']['ratio']} of stock's speed in prefill")
    if "reason" in outcome:
        facts.append(outcome["reason"])
    return f"{task.name}: {'; '.join(facts)}"


def _task(
    name: str, laid_out: layout.Layout, results: Path, jobs: int, chosen: Sequence[str]
) -> tasks.Task:
    step, _, case = name.partition("/")
    arguments = [step, case, laid_out.packed, laid_out.arch, jobs, results / name, *chosen]
    command = [sys.executable, "-m", "kit.steps", *map(str, arguments)]
    return tasks.Task(name, command, results / name)


def _machine(arch: str | None) -> Mapping[str, str]:
    wanted = pins.load().python
    if not platform.python_version().startswith(f"{wanted}."):
        raise AnycardError(
            f"the kit's packages are for Python {wanted}, and this is {platform.python_version()}",
            "Set PYTHON to the one that has torch.",
        )
    facts = {"python": platform.python_version()}
    for name in ("torch", "triton"):
        facts[name] = next((found.version for found in metadata.distributions(name=name)), "")
        if not facts[name]:
            raise AnycardError(f"this Python has no {name}", "Set PYTHON to the one that has it.")
    if arch:
        return facts | {"arch": arch.lower().replace("-", "_")}
    fix = "Use a machine with an NVIDIA card, or give --arch to compile without one."
    *_, card, arch = run([sys.executable, "-c", CARD_PROBE], fix=fix).splitlines()
    return facts | {"card": card, "arch": arch}


def _checkout_hash() -> str:
    digest = hashlib.sha256()
    files = sorted(file for name in TESTED for file in (layout.ROOT / name).rglob("*"))
    for file in (*files, cases.CASES_FILE):
        if file.is_file() and "__pycache__" not in file.parts:
            digest.update(file.read_bytes())
    return digest.hexdigest()
