"""`make soak-router`: three real models with room for two, and one engine killed on the way."""

import argparse
import json
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from support.servers import ANYCARD, free_port, serving, user_env

MODELS = ("smollm2-360m", "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m")
ROUTES = ("/v1/chat/completions", "/v1/messages", "/api/chat")
ENDINGS = ("data: [DONE]", '"message_stop"', '"done": true')
CLIENTS = 8
RUN = 50  # People keep to two models for a while. One request in twenty asks for the third anyway.
MARK = "ROUTER_SOAK"  # Every process that the router starts inherits this variable.
MOST_GROWTH_MIB = 64
SHARED_MEMORY = Path("/dev/shm")


@dataclass
class Outcome:
    model: str
    began: float
    ended: float
    is_right: bool


def ask(url, model, route, is_streamed):
    began = time.monotonic()
    body = {"model": model, "messages": [{"role": "user", "content": "Count to twenty."}]}
    body |= {"stream": is_streamed, "max_tokens": 6, "options": {"num_predict": 6}}
    try:
        reply = requests.post(url + route, json=body, timeout=600)
        is_whole = not is_streamed or ENDINGS[ROUTES.index(route)] in reply.text
        is_right = reply.ok and is_whole and model in reply.text and '"error"' not in reply.text
    except requests.RequestException:
        is_right = False
    return Outcome(model, began, time.monotonic(), is_right)


def traffic(count):
    draw = random.Random(0)
    for number in range(count):
        weights = [1 if at == number // RUN % 3 else 9.5 for at in range(3)]
        yield draw.choices(MODELS, weights)[0], draw.choice(ROUTES), draw.random() < 0.7


def status(url):
    return requests.get(f"{url}/router/status", timeout=60).json()["models"]


def watch(url, outcomes, count, done, facts):
    """Kills the engine core of a busy model halfway, and notes the most that were ever loaded."""
    while not done.wait(0.1):
        models = status(url)
        facts["most"] = max(facts.get("most", 0), sum(bool(one["pid"]) for one in models))
        busy = [one for one in models if one["state"] == "loaded" and one["requests"] > 1]
        if busy and len(outcomes) >= count // 2 and "killed" not in facts:
            children = psutil.Process(busy[0]["pid"]).children(recursive=True)
            [core] = [one for one in children if "EngineCore" in " ".join(one.cmdline())]
            core.send_signal(signal.SIGKILL)
            facts |= {"killed": busy[0]["name"], "at": time.monotonic()}


def marked(mark):
    """vLLM's process titles overwrite the environment, so descendants count too."""
    found = set(psutil.Process().children(recursive=True))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.add(process)
    return found


def anonymous_kib(process):
    totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", totals)))


def idle(url, mark):
    """With every model unloaded: the number of processes, their memory in MiB, and open files.

    Libraries' pages are left out, since their share depends on what else runs on the machine.
    """
    for model in MODELS:
        requests.post(f"{url}/api/generate", json={"model": model, "keep_alive": 0}, timeout=120)
    time.sleep(2)
    processes = marked(mark)
    pss = sum(map(anonymous_kib, processes)) / 1024
    return len(processes), pss, sum(one.num_fds() for one in processes)


def soak(url, count, mark, seen):
    """Yields each result in words, and whether it is right."""
    for model in MODELS:  # The router keeps what it learns of a model at its first load.
        assert ask(url, model, ROUTES[2], is_streamed=True).is_right, model
    before = idle(url, mark)
    outcomes, facts, done = [], {}, threading.Event()

    def send(request):
        outcomes.append(ask(url, *request))
        seen.update(psutil.Process().children(recursive=True))

    started = time.monotonic()
    with ThreadPoolExecutor(1) as pool, ThreadPoolExecutor(CLIENTS) as clients:
        watching = pool.submit(watch, url, outcomes, count, done, facts)
        list(clients.map(send, traffic(count)))
        done.set()
        watching.result()
    page = requests.get(f"{url}/metrics", timeout=60).text.splitlines()
    loads = sum(
        float(x.split()[-1]) for x in page if x.startswith("anycard_router_load_seconds_co")
    )
    asked = json.dumps(Counter(one.model for one in outcomes))
    took_s = time.monotonic() - started
    yield f"{len(outcomes)} requests in {took_s:.0f} s, with {loads:.0f} loads: {asked}", True
    yield f"At most {facts['most']} models were loaded at once", facts["most"] == 2

    lost = [one for one in outcomes if not one.is_right]
    in_flight = [
        o for o in outcomes if o.model == facts["killed"] and o.began < facts["at"] < o.ended
    ]
    others = [one for one in lost if one not in in_flight]
    yield (
        f"{facts['killed']} was killed with {len(in_flight)} requests in flight. "
        f"{len(lost) - len(others)} of those were lost, and {len(others)} others",
        not others,
    )
    after = idle(url, mark)
    yield f"Idle processes: {before[0]} before, {after[0]} after", after[0] == before[0]
    yield (
        f"Their PSS, without files: {before[1]:.0f} MiB before, {after[1]:.0f} MiB after",
        after[1] - before[1] < MOST_GROWTH_MIB,
    )
    yield f"Their open files: {before[2]} before, {after[2]} after", after[2] <= before[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    count, port, mark = parser.parse_args().requests, free_port(), str(os.getpid())
    log = Path(tempfile.mkdtemp(prefix="anycard-soak-"), "log")
    print(f"The router's log is {log}", flush=True)
    (temporary := log.with_name("tmp")).mkdir()
    shared, seen = set(SHARED_MEMORY.iterdir()), set()
    command = [ANYCARD, "router", *MODELS, "--native", "--max-models=2", f"--port={port}"]
    with serving(command, port, log, env=user_env(TMPDIR=str(temporary), **{MARK: mark})) as url:
        results = list(soak(url, count, mark, seen))
    _, left = psutil.wait_procs(seen | marked(mark), timeout=10)
    results.append((f"After its stop, {len(left)} of {len(seen)} processes are left", not left))
    new = {*SHARED_MEMORY.iterdir(), *temporary.iterdir()} - shared
    # OpenMP names a file after its process, and one that is still running is not the router's.
    new -= {file for pid in psutil.pids() for file in SHARED_MEMORY.glob(f"__KMP_*_{pid}_*")}
    results.append(
        (
            f"{len(new)} files are left in {SHARED_MEMORY} and TMPDIR {sorted(map(str, new))[:3]}",
            not new,
        )
    )
    for words, is_right in results:
        print(words if is_right else f"WRONG: {words}")
    return int(not all(is_right for _, is_right in results))


if __name__ == "__main__":
    sys.exit(main())
