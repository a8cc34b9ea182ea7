"""`make bench-starts`: the time to the first token of a model that is on disk and not loaded.

The baseline, `anycard serve` and the router take turns in each round. A first round is not counted,
so every start finds its bytecode, its caches and the model's pages in place.
"""

import argparse
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx2
import psutil
import yaml

from anycard import http_client
from anycard.build import engine
from anycard.checkpoint import hub
from anycard.errors import AnycardError
from anycard.process import say
from anycard.secrets import credentials
from anycard.serve import signals
from anycard.serve.supervisor import ending
from anycard.tables import columns
from support.servers import free_port

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The default profile's. Left alone, the baseline would be slower: it fills 92% of the memory.
SIZES = {"max-model-len": 4096, "kv-cache-memory-bytes": "1G"}
QUANTIZED = "sym_int4"
BASELINE = "baseline"
LONGEST_START_S = 900
MOST_OF_BASELINE = 1 / 3
MOST_ADDED_BYTES = 1.5e9
HEADS = ("START", "WEIGHTS", "FIRST TOKEN, S", "OF BASELINE", "PSS BEFORE, GB", "ADDED, GB")


class Start(NamedTuple):
    seconds: float
    idle_bytes: int
    added_bytes: int


class Server:
    def __init__(self, process: subprocess.Popen[bytes], port: int, log: Path) -> None:
        self._process, self._url, self._log = process, f"http://127.0.0.1:{port}", log
        self._http = http_client.direct(timeout_s=LONGEST_START_S)

    def until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + LONGEST_START_S
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx2.TransportError):
                if is_done():
                    return
            time.sleep(0.05)
        raise self._failure("a server did not start")

    def is_healthy(self) -> bool:
        return self._http.get(f"{self._url}/health").is_success

    def gives_a_token(self, model: str) -> bool:
        body = {"model": model, "prompt": "The capital of France is", "max_tokens": 1}
        return bool(self._post("/v1/completions", body).json()["usage"]["completion_tokens"])

    def unload(self, model: str) -> None:
        self._post("/api/generate", {"model": model, "keep_alive": 0})

    def processes(self) -> list[psutil.Process]:
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def pss(self) -> int:
        return sum(process.memory_full_info().pss for process in self.processes())

    def _post(self, route: str, body: dict[str, object]) -> httpx2.Response:
        reply = self._http.post(self._url + route, json=body)
        if not reply.is_success:
            raise self._failure(f"{route} gave status {reply.status_code}")
        return reply

    def _failure(self, cause: str) -> AnycardError:
        return AnycardError(cause, f"Run `anycard explain {self._log}`.")


def main() -> None:
    args = _parse()
    if not (Path(args.model).is_dir() or hub.cached_copy(args.model, None)):
        raise AnycardError(f"{args.model} is not on disk", f"Run `anycard pull {args.model}`.")
    engine.build()
    engine.build(baseline=True)
    folder = Path(tempfile.mkdtemp(prefix="anycard-starts-"))
    starts: dict[tuple[str, str], list[Start]] = defaultdict(list)
    with signals.as_interrupt():
        for number in range(1 if args.warm else 0, args.rounds + 1):
            say(f"round {number} of {args.rounds}" if number else "warming the caches")
            for name, start in _round(args.model, folder):
                if number:
                    starts[name].append(start)
    shutil.rmtree(folder)  # After a failure, its log stays.
    print(_summary(starts))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-starts BENCH=", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a 16-bit model (default: %(default)s)")
    parser.add_argument("--rounds", type=int, choices=range(1, 21), default=3, metavar="N")
    parser.add_argument("--warm", action="store_true", help="count the first round too")
    return parser.parse_args(shlex.split(os.environ.get("BENCH", "")) + sys.argv[1:])


def _round(model: str, folder: Path) -> Iterator[tuple[tuple[str, str], Start]]:
    log = folder / "log"
    plain = _profile(folder, model, "plain")
    quantized = _profile(folder, model, QUANTIZED, quantization=QUANTIZED)
    stock = ["vllm", "--baseline", "serve", model, "--host=127.0.0.1", "--served-model-name=plain"]
    stock += [f"--{name}={value}" for name, value in SIZES.items()]
    yield (BASELINE, "16-bit"), _whole_start(stock, "plain", log)
    yield ("serve", "16-bit"), _whole_start(["serve", plain], "plain", log)
    yield ("serve", QUANTIZED), _whole_start(["serve", quantized], QUANTIZED, log)
    with _running(["router", model, quantized, "--native"], log) as router:
        router.until(router.is_healthy)
        yield ("router", "16-bit"), _load(router, model)
        yield ("router", QUANTIZED), _load(router, QUANTIZED)


def _profile(folder: Path, model: str, name: str, **args: str) -> str:
    file = folder / f"{name}.yaml"
    profile = {"model": model, "args": {**SIZES, "served-model-name": name, **args}}
    file.write_text(yaml.safe_dump(profile), encoding="utf-8")
    return str(file)


def _whole_start(arguments: Sequence[str], model: str, log: Path) -> Start:
    started = time.perf_counter()
    with _running(arguments, log) as server:
        server.until(lambda: server.gives_a_token(model))
        return Start(time.perf_counter() - started, idle_bytes=0, added_bytes=server.pss())


def _load(router: Server, model: str) -> Start:
    idle, idle_bytes, started = len(router.processes()), router.pss(), time.perf_counter()
    router.gives_a_token(model)
    start = Start(time.perf_counter() - started, idle_bytes, router.pss() - idle_bytes)
    router.unload(model)
    router.until(lambda: len(router.processes()) == idle)
    return start


@contextmanager
def _running(arguments: Sequence[str], log: Path) -> Iterator[Server]:
    port = free_port()
    env = {name: value for name, value in os.environ.items() if name not in credentials.NAMES}
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "anycard", *arguments, f"--port={port}"],
            env=env | {"HF_HUB_OFFLINE": "1"},  # The network is no part of the comparison.
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield Server(process, port, log)
    finally:
        with signals.postponed():
            ending.end([process.pid])
            process.wait()
            ending.end_session(process.pid)


def _summary(starts: dict[tuple[str, str], list[Start]]) -> str:
    baseline = starts[BASELINE, "16-bit"]
    rows, verdicts = [], []
    for (way, weights), runs in starts.items():
        shares = [one.seconds / stock.seconds for one, stock in zip(runs, baseline, strict=True)]
        added = max(one.added_bytes for one in runs)
        idle = statistics.median(one.idle_bytes for one in runs)
        seconds = _spread([one.seconds for one in runs], digits=1)
        row = (seconds, _spread(shares, digits=2), f"{idle / 1e9:.2f}", f"{added / 1e9:.2f}")
        rows.append((way, weights, *row))
        if way == "router":
            is_quick = statistics.median(shares) <= MOST_OF_BASELINE
            verdicts.append(
                f"The router, {weights}: a third of the baseline's time is {_outcome(is_quick)}, "
                f"and {MOST_ADDED_BYTES / 1e9} GB is {_outcome(added <= MOST_ADDED_BYTES)}."
            )
    return "\n".join([columns(HEADS, rows), "", *verdicts])


def _spread(values: list[float], digits: int) -> str:
    middle, least, most = (f"{pick(values):.{digits}f}" for pick in (statistics.median, min, max))
    return f"{middle} ({least}-{most})" if len(values) > 1 else middle


def _outcome(is_met: bool) -> str:
    return "met" if is_met else "missed"


if __name__ == "__main__":
    try:
        main()
    except (AnycardError, OSError) as error:
        say(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
