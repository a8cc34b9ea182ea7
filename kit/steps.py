"""The work of each step. The runner gives every task a process: `python -m kit.steps`."""

import fcntl
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, get_args

from anycard import cache
from anycard.build import packed as cpu_kernels
from anycard.process import say
from kit import cases, layout, native

if TYPE_CHECKING:
    from kit.server import Server

Result = dict[str, Any]
PREPARATION = ("unpack", "compile")  # They take seconds once done, so every call checks them.
ROUNDS = 5
PROMPT_VOCABULARY = 500  # Every generated model has at least this many tokens.
# The files of tests/kernels that run on the card. Each is a task, so that each fits the time limit.
KERNEL_TESTS = ("floats", "blocks", "portable", "experts", "lowering", "invariance", "stopwatch")
TIMED_ENCODINGS = ("floats", "gguf")  # Each is an option of benchmarks/gpu_kernels.py.


@dataclass(frozen=True)
class Task:
    layout: layout.Layout
    case: str
    folder: Path  # For its logs and its result.
    jobs: int
    chosen: Sequence[str]  # The names of all the tasks of this call.
    card_lock: IO[str]  # From `share_the_card`.

    def wait_for_the_card(self) -> None:
        """Returns once every other task has ended or is waiting here too, and keeps them waiting."""
        fcntl.flock(self.card_lock, fcntl.LOCK_EX)


def share_the_card() -> IO[str]:
    """Waits for any timing to end. No other begins until the returned file is closed."""
    cache.root().mkdir(parents=True, exist_ok=True)
    lock = (cache.root() / "kit-card.lock").open("w")
    fcntl.flock(lock, fcntl.LOCK_SH)
    return lock


def unpack(task: Task) -> Result:
    task.layout.unpack()
    return {"ok": True}


def compile_kernels(task: Task) -> Result:
    built, wanted = task.layout.kernels, cases.marlin_for(task.chosen)
    if task.layout.compiled_archive.is_file():
        built = task.layout.unpack_compiled()
    else:
        native.build(task.layout.part("csrc"), built, task.layout.arch, task.jobs, wanted)
        if set(task.chosen) == set(PREPARATION):  # Then it was run for another machine's sake.
            task.layout.pack_compiled()
    for engine in get_args(layout.Engine):
        for library in native.LIBRARIES:
            _link(built / library, task.layout.part("vllm") / engine / "vllm")
    torch = cpu_kernels.InstalledTorch.of(sys.executable)
    ours = cpu_kernels.build_against(torch, jobs=task.jobs) / cpu_kernels.LIBRARY
    _link(ours, task.layout.part("vllm") / "patched")
    used = os.times()
    return {
        "ok": True,
        "libraries": [str(built / extension.library) for extension in native.EXTENSIONS],
        "cpu_library": str(ours),
        "operators": native.load(built),
        "cpu_seconds": round(used.children_user + used.children_system),
    }


def _link(library: Path, folder: Path) -> None:
    link = folder / library.name
    link.unlink(missing_ok=True)
    link.symlink_to(library)


def serve(task: Task) -> Result:
    from kit import checkpoint, server
    from support import generating

    case, log = cases.load()["serve"][task.case], task.folder / "patched.log"
    with tempfile.TemporaryDirectory() as scratch:
        model, plain = checkpoint.with_reference(case, Path(scratch))
        flags, adapter = case.arguments, checkpoint.ADAPTER if case.has_adapter else None
        if adapter:
            flags = [*flags, f"--lora-modules={adapter}={scratch}/{adapter}"]
        with server.serving(task.layout, "patched", model, flags, log) as served:
            if case.sleeps:
                served.sleep_and_wake()
            error = generating.error(served, plain, model=adapter)
    found = case.read_log(log.read_text(errors="replace"))
    figures = {"error_nats": round(error.quartile, 4), "worst_nats": round(error.worst, 4)}
    return {"ok": error.is_right() and not found["missing"], **figures, **found}


def verify(task: Task) -> Result:
    """`anycard verify` itself, told that the engine is installed in this Python."""
    from anycard import cli
    from anycard.build import installed

    installed.current = lambda **_: installed.Installed()
    # It deletes the self-test's stored results, which the servers beside it are using.
    os.environ["VLLM_CACHE_ROOT"] = str(task.folder / "cache")
    report = task.folder / "anycard-report.json"
    report.unlink(missing_ok=True)
    skips = [f"--skip={kernel}" for kernel in cases.skipped_kernels()]
    # `--target=cpu` only stops it from starting a container. The engine still finds the card.
    status = cli.main(["verify", "--target=cpu", "--ranks=1", f"--output={report}", *skips])
    found = json.loads(report.read_bytes()) if report.is_file() else {}
    return {**found, "ok": status == 0}


def time_decode(task: Task) -> Result:
    from kit import checkpoint, server

    case, engines = cases.load()["time"][task.case], get_args(layout.Engine)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as running:
        model = checkpoint.repeating(case, Path(scratch))

        def start(engine: layout.Engine) -> "Server":
            log = task.folder / f"{engine}.log"
            flags = [*case.arguments, *case.engine_flags.get(engine, [])]
            return running.enter_context(server.serving(task.layout, engine, model, flags, log))

        with ThreadPoolExecutor() as pool:
            patched, stock = pool.map(start, engines)
        task.wait_for_the_card()
        speeds = [compare_speed(patched, stock, streams, case.tokens) for streams in case.streams]
        prefill = {"prefill": compare_prefill(patched, stock, case.prompt)} if case.prompt else {}
    found = case.read_log(patched.log.read_text(errors="replace"))
    return {"ok": not found["missing"], "decode": speeds, **prefill, **found}


def compare_speed(patched: "Server", stock: "Server", streams: int, tokens: int) -> Result:
    prompts = [[2 + stream, 3, 4, 5] for stream in range(streams)]
    speeds = _in_turns(
        f"batch size {streams}", patched, stock, lambda server, _: _speed(server, prompts, tokens)
    )
    return {"streams": streams, **speeds}


def compare_prefill(patched: "Server", stock: "Server", tokens: int) -> Result:
    def speed(server: "Server", turn: int) -> float:
        # Each round's prompt is new, so that the prefix cache holds none of it.
        prompt = random.Random(turn).choices(range(2, PROMPT_VOCABULARY), k=tokens)
        started = time.perf_counter()
        server.complete([prompt], max_tokens=1)
        return tokens / (time.perf_counter() - started)

    return {"tokens": tokens, **_in_turns("prefill", patched, stock, speed)}


def _in_turns(
    what: str, patched: "Server", stock: "Server", speed: Callable[["Server", int], float]
) -> Result:
    """The two take turns, so that a change in the card's clocks reaches both."""
    rounds = []
    for turn in range(1 + ROUNDS):
        rounds.append((speed(patched, turn), speed(stock, turn)))
        # If the call's time runs out, the task's log still has the rounds that ended.
        say("{}, round {}: {:.1f} tokens/s patched, {:.1f} stock".format(what, turn, *rounds[-1]))
    ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))  # The first warms up.
    return {
        "patched_tokens_per_s": round(ours, 1),
        "stock_tokens_per_s": round(theirs, 1),
        "ratio": round(ours / theirs, 3),
    }


def _speed(server: "Server", prompts: Sequence[Sequence[int]], tokens: int) -> float:
    """A request for one token takes the time that is not decode, so it is subtracted."""

    def seconds(count: int) -> float:
        started = time.perf_counter()
        server.complete(prompts, max_tokens=count)
        return time.perf_counter() - started

    return len(prompts) * tokens / (seconds(1 + tokens) - seconds(1))


def test_kernels(task: Task) -> Result:
    tests = layout.ROOT / f"tests/kernels/test_{task.case}.py"
    return _run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", str(tests))


def time_encodings(task: Task) -> Result:
    return _run_python(str(layout.ROOT / "benchmarks/gpu_kernels.py"), f"--{task.case}")


def time_experts(_task: Task) -> Result:
    return _run_python(str(layout.ROOT / "benchmarks/gpu_experts.py"))


def time_hand_off(_task: Task) -> Result:
    return _run_python(str(layout.ROOT / "benchmarks/host_experts.py"))


def _run_python(*arguments: str) -> Result:
    """What it prints goes to the task's log."""
    status = subprocess.run([sys.executable, *arguments], cwd=layout.ROOT, check=False).returncode
    return {"ok": False, "reason": f"exit status {status}"} if status else {"ok": True}


STEPS: dict[str, Callable[[Task], Result]] = {
    "unpack": unpack,
    "compile": compile_kernels,
    "serve": serve,
    "verify": verify,
    "time": time_decode,
    "kernels": test_kernels,
    "bandwidth": time_encodings,
    "experts": time_experts,
    "hand-off": time_hand_off,
}

if __name__ == "__main__":
    step, case, packed, arch, jobs, folder, *chosen = sys.argv[1:]
    laid_out = layout.load(Path(packed), arch)
    with share_the_card() as lock:
        result = STEPS[step](Task(laid_out, case, Path(folder), int(jobs), chosen, lock))
    Path(folder, "result.json").write_text(json.dumps(result), encoding="utf-8")
