"""`make bench-speculation`: one model on the CPU, with and without n-gram drafting.

Each request is timed whole, prompt included, and nothing is cached between requests. The two servers
take turns, so each ratio is taken with the machine in one state.
"""

import argparse
import json
import os
import shlex
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import httpx2

from anycard import cache, http_client
from anycard.bench import acceptance
from anycard.build import engine
from anycard.checkpoint import hub
from anycard.errors import AnycardError
from anycard.process import say
from anycard.serve import signals
from anycard.tables import columns
from comparison.served import Recipe, Served

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFTING = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 5,
}
FLAGS = ("--max-model-len", "1024", "--kv-cache-memory-bytes", "512M", "--no-enable-prefix-caching")
TARGET = 1.5  # For all the editing together.
HEADS = ("TASK", "TOKENS IN/OUT", "PLAIN, S", "DRAFTING, S", "SPEED-UP", "ACCEPTED", "SAME TEXT")

CODE = """\
def summarize(data):
    if not data:
        raise ValueError("nothing to summarize")
    mean = sum(data) / len(data)
    spread = sum((x - mean) ** 2 for x in data) / len(data)
    return {"mean": mean, "deviation": spread**0.5, "largest": max(data)}
"""
PROSE = """\
The libary opens at nine on weekdays and closes at six. Visitors may borow up to five books at a \
time, and can renew them twice by telephone. Childern under twelve must come with an adult. The \
reading room on the second floor is reserved for quiet study, so please leave your bags in the \
lockers by the entrence.
"""
SETTINGS = """\
service:
  name: inventory
  port: 8080
  workers: 4
database:
  host: localhost
  user: inventory
  pool_size: 10
logging:
  level: debug
  file: /var/log/inventory.log
"""


class Task(NamedTuple):
    name: str
    prompt: str
    most_tokens: int = 128
    is_editing: bool = True


TASKS = (
    Task("Rename in code", f"Rename `data` to `values`. Reply with only the code.\n\n{CODE}"),
    Task("Fix typos", f"Fix the spelling. Reply with only the corrected text.\n\n{PROSE}"),
    Task(
        "Change a setting", f"Set the port to 9090. Reply with only the whole file.\n\n{SETTINGS}"
    ),
    Task("Write freely", "Write a story about a lighthouse keeper.", 64, is_editing=False),
)


class Run(NamedTuple):
    seconds: float
    text: str
    tokens: str
    drafted: int
    accepted: int


def main() -> None:
    args = _parse()
    model = Path(hub.cached_copy(args.model, None) or args.model)
    if not model.is_dir():
        fix = f"Serve it once, with `anycard vllm serve {args.model}`, or name a folder."
        raise AnycardError(f"{args.model} has not been downloaded", fix)
    engine.build()
    logs = cache.root() / "bench-logs"
    logs.mkdir(parents=True, exist_ok=True)
    drafting = (
        "--speculative-config",
        json.dumps(DRAFTING | {"num_speculative_tokens": args.drafts}),
    )
    runs: dict[Task, list[tuple[Run, Run]]] = defaultdict(list)
    with signals.as_interrupt(), ExitStack() as running:
        servers = []
        for name, own in (("plain", ()), ("drafting", drafting)):
            say(f"starting the {name} server")
            recipe = Recipe("16bit", (), flags=(*FLAGS, *args.server_flags, *own))
            server = Served(name, recipe, model, logs / f"speculation-{name}.log")
            servers.append(running.enter_context(server))
        for number in range(args.rounds):
            say(f"round {number + 1} of {args.rounds}")
            for task in TASKS:
                order = servers[::-1] if number % 2 else servers
                found = {server.name: _run(server, task) for server in order}
                runs[task].append((found["plain"], found["drafting"]))
    print(_summary(runs))
    if args.show:
        for task, pairs in runs.items():
            print(f"\n{task.name}:\n{pairs[0][1].text}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench-speculation BENCH=")
    add = parser.add_argument
    add("--model", default=MODEL, help="default: %(default)s")
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--drafts", type=int, default=DRAFTING["num_speculative_tokens"], help="tokens in a draft")
    add("--server-flags", type=shlex.split, default="", help="for both servers, after a =")
    add("--show", action="store_true", help="print the replies too")
    try:
        args = parser.parse_args(shlex.split(os.environ.get("BENCH", "")) + sys.argv[1:])
    except ValueError:
        parser.error("BENCH has a quote that is not closed")
    if args.rounds < 1 or args.drafts < 1:
        parser.error("--rounds and --drafts must be at least 1")
    return args


def _run(server: Served, task: Task) -> Run:
    body = {"messages": [{"role": "user", "content": task.prompt}]}
    url = f"{server.client.url}/v1/chat/completions"
    with server.turn(), http_client.direct(timeout_s=600) as http:
        before, started = acceptance.counts(server.client), time.perf_counter()
        try:
            response = http.post(
                url, json=body | {"temperature": 0, "max_tokens": task.most_tokens}
            )
            reply = response.raise_for_status().json()
        except httpx2.HTTPError as error:
            raise AnycardError(http_client.reason(error), "See its log.") from None
        seconds = time.perf_counter() - started
        drafts = acceptance.between(before, acceptance.counts(server.client))
    return Run(
        seconds,
        text=reply["choices"][0]["message"]["content"],
        tokens="{prompt_tokens}/{completion_tokens}".format(**reply["usage"]),
        drafted=drafts.draft_tokens if drafts else 0,
        accepted=drafts.accepted_tokens if drafts else 0,
    )


def _summary(runs: dict[Task, list[tuple[Run, Run]]]) -> str:
    rows = []
    for task, pairs in runs.items():
        plain, drafting = zip(*pairs, strict=True)
        drafted = sum(run.drafted for run in drafting)
        rows.append(
            (
                task.name,
                plain[0].tokens,
                f"{statistics.median(run.seconds for run in plain):.1f}",
                f"{statistics.median(run.seconds for run in drafting):.1f}",
                _spread([one.seconds / other.seconds for one, other in pairs]),
                f"{sum(run.accepted for run in drafting) / drafted:.0%}" if drafted else None,
                "yes" if all(one.text == other.text for one, other in pairs) else "no",
            )
        )
    rounds = zip(*(pairs for task, pairs in runs.items() if task.is_editing), strict=True)
    ratios = [
        sum(plain.seconds for plain, _ in pairs) / sum(drafting.seconds for _, drafting in pairs)
        for pairs in rounds
    ]
    outcome = "met" if statistics.median(ratios) >= TARGET else "missed"
    verdict = (
        f"All the editing: {_spread(ratios)} times as fast. The target of {TARGET} is {outcome}."
    )
    return f"{columns(HEADS, rows)}\n\n{verdict}"


def _spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


if __name__ == "__main__":
    try:
        main()
    except (AnycardError, OSError) as error:
        say(str(error))
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
