"""`make bench [BENCH="--rounds 1 --only anycard,llama.cpp"]`"""

import argparse
import json
import os
import shlex
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from anycard import cache
from anycard.bench import bandwidth, report
from anycard.build import engine
from anycard.errors import AnycardError, suggest
from anycard.process import say
from anycard.serve import signals
from comparison import checkpoints, llama_build, results, rounds
from comparison.disturbance import Watch
from comparison.llama import Llama
from comparison.measures import DECODE, MEASURES, SHORT, Contender
from comparison.served import Recipe, Served
from comparison.shapes import FAMILIES, SHAPES, SIZES, VOCABULARY

# Enough for one stream. With the default cache, the servers would not fit in memory together.
SMALL_CACHE = ("--kv-cache-memory-bytes", str(1 << 28), "--max-model-len", "4096")
RECIPES = {
    "anycard-q4_k_m": Recipe(checkpoints.Q4_K_M, SHORT),
    "anycard": Recipe("4bit", MEASURES),
    "anycard-act-order": Recipe("act-order", (DECODE,), flags=SMALL_CACHE),
    "anycard-nvfp4": Recipe("nvfp4", (DECODE,), flags=SMALL_CACHE),
    "anycard-mxfp4": Recipe("mxfp4", (DECODE,), flags=SMALL_CACHE),
    "anycard-8bit": Recipe("8bit", (DECODE,), flags=SMALL_CACHE),
    "anycard-fp8": Recipe("fp8", (DECODE,), flags=SMALL_CACHE),
    # Left alone, it takes most of the memory for its cache, and leaves a core idle.
    "baseline": Recipe(
        "4bit",
        SHORT,
        baseline=True,
        flags=("--kv-cache-memory-bytes", str(1 << 29)),
        variables={"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"},
    ),
    "anycard-moe": Recipe("4bit", MEASURES, family="-moe"),
    "anycard-hybrid": Recipe("4bit", MEASURES, family="-hybrid"),
}
LLAMAS = {
    **{f"llama.cpp{family}": Recipe("gguf", MEASURES, family=family) for family in FAMILIES},
    "llama.cpp-q4_k_m": Recipe(checkpoints.Q4_K_M, SHORT),
}
# In the order of their turns: the two sides of a ratio are near.
NAMES = (
    *("llama.cpp-moe", "anycard-moe", "llama.cpp-hybrid", "anycard-hybrid"),
    *("llama.cpp-q4_k_m", "anycard-q4_k_m", "llama.cpp"),
    *(name for name, one in RECIPES.items() if not one.family and one.kind != checkpoints.Q4_K_M),
)
# Each library that chooses its instructions at run time has a variable of its own.
AVX2_VARIABLES = {
    "ANYCARD_ISA": "avx2",
    "ANYCARD_CPU_PATH": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
Q4_0_BYTES = 18 / 32
OURS = "ours"  # For --only: every one of anycard's own servers.


def main() -> None:
    args = _parse()
    report.require_writable(args.output, "--output")
    with signals.as_interrupt():
        found = _compare(args)
    print(results.summary(found))
    report.save(args.output, json.dumps(found, indent=2) + "\n")
    say(f"the figures are in {args.output}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench BENCH=")
    add = parser.add_argument
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--only", type=_names, default=NAMES, help=f"{OURS}, or some of {','.join(NAMES)}")
    add("--shape", choices=SIZES, default="1b", help="tiny only tries the harness out")
    add("--server-flags", type=shlex.split, default="", help="for anycard's servers, after a =")
    add("--avx2", action="store_true", help="hold both engines to AVX2")
    add("--retune", action="store_true", help="search llama.cpp's settings again")
    add("--output", type=Path, default=Path("anycard-comparison.json"), help="default: %(default)s")
    try:
        args = parser.parse_args(shlex.split(os.environ.get("BENCH", "")) + sys.argv[1:])
    except ValueError:
        parser.error("BENCH has a quote that is not closed")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


def _names(text: str) -> list[str]:
    ours = [name for name, recipe in RECIPES.items() if not recipe.baseline]
    chosen = [name for word in text.split(",") for name in (ours if word == OURS else [word])]
    for name in chosen:
        if name not in NAMES:
            fix = suggest(name, NAMES, f"Choose from {', '.join(NAMES)}.")
            raise AnycardError(f"there is no contender '{name}'", fix)
    return [name for name in NAMES if name in chosen]


def _compare(args: argparse.Namespace) -> dict[str, Any]:
    logs = cache.root() / "bench-logs"
    logs.mkdir(parents=True, exist_ok=True)
    if args.avx2:
        os.environ.update(AVX2_VARIABLES)
    # Everything is built first, so that no start-up time includes a build.
    servers = [_server(name, args, logs) for name in args.only if name in RECIPES]
    contenders: list[Contender] = [_llama(name, args, logs) for name in args.only if name in LLAMAS]
    rates: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    bandwidths, watch = [], Watch()
    with ExitStack() as running:
        for server in servers:
            say(f"starting {server.name}")
            contenders.append(running.enter_context(server))
        contenders.sort(key=lambda one: NAMES.index(one.name))
        for number in range(args.rounds):
            bandwidths.append(watch.undisturbed(_bandwidth))
            for (name, measured), rate in rounds.play(contenders, number, watch).items():
                rates[name][measured].append(rate)
        return results.build(args.shape, contenders, rates, bandwidths, watch.disturbed_runs)


def _bandwidth() -> float:
    """In another process: a child's peak memory starts at its parent's, which must stay small."""
    with ProcessPoolExecutor(1) as pool:
        try:
            return pool.submit(bandwidth.read_gb_per_s).result()
        except AnycardError as error:
            raise AnycardError(error.cause, "Run fewer contenders, with --only.") from None


def _server(name: str, args: argparse.Namespace, logs: Path) -> Served:
    recipe = RECIPES[name]
    if not recipe.baseline:
        recipe = replace(recipe, flags=(*recipe.flags, *args.server_flags))
    engine.build(baseline=recipe.baseline)
    shape = args.shape + recipe.family
    server = Served(name, recipe, _model(shape, recipe.kind), logs / f"{name}.log")
    if not recipe.baseline and recipe.kind != checkpoints.Q4_K_M:
        # Greedy steps read the head's 8-bit copy, and only a few of its 16-bit rows.
        server.step_bytes -= VOCABULARY * SHAPES[shape].hidden
    return server


def _llama(name: str, args: argparse.Namespace, logs: Path) -> Llama:
    recipe, log = LLAMAS[name], logs / f"{name}.log"
    shape = args.shape + recipe.family
    llama = Llama(name, _model(shape, recipe.kind), recipe.measures, results.cores(), log)
    llama.step_bytes -= round(SHAPES[shape].unread_weights * Q4_0_BYTES)
    for measure in llama.measures:
        llama.tune(measure, again=args.retune)
    if args.avx2:
        llama.instructions = llama_build.AVX2
    llama.start()
    return llama


def _model(shape: str, kind: str) -> Path:
    if kind == checkpoints.Q4_K_M:
        return checkpoints.q4_k_m(shape)
    return checkpoints.gguf(shape) if kind == "gguf" else checkpoints.safetensors(shape, kind)


if __name__ == "__main__":
    try:
        main()
    except (AnycardError, OSError) as error:
        say(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
