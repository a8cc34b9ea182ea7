"""Sends a real server a mix of good, cancelled, malformed and oversized requests, on loopback."""

import argparse
import json
import random
import secrets
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

from anycard.sharing import limits
from support.servers import ANYCARD, free_port, serving, user_env

CLIENTS = 16
PARTS = 8  # Memory is read after each. The first two are the warm-up.
FLAT = 0.02
WORDS = [
    "the",
    "a",
    "river",
    "city",
    "old",
    "light",
    "went",
    "said",
    "under",
    "between",
    "morning",
    "small",
    "machine",
    "why",
]
OVERSIZED = b" " * (limits.read({}).request_bytes + 1)
MALFORMED = [
    b"",
    b'{"prompt": "cut sho',
    b"\xff\xfe\x00",
    b"[1, 2]",
    b"[" * 100_000,
    b'{"prompt": 5}',
    b'{"prompt": ""}',
    b'{"prompt": [-1]}',
    b'{"prompt": [99999999]}',
    b'{"prompt": "a", "max_tokens": -3}',
    b'{"prompt": "a", "max_tokens": 99999999}',
    b'{"prompt": "a", "temperature": "hot"}',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "a", "logit_bias": {"x": 1}}',
    b'{"prompt": "a", "model": "another"}',
    b'{"prompt": "a", "structured_outputs": {"regex": "("}}',
    json.dumps({"prompt": "long " * 200_000}).encode(),
]
MIX = {"completion": 30, "chat": 15, "stream": 20, "cancelled": 15, "malformed": 13}
MIX |= {"oversized": 3, "no key": 4}


def send(url, key, kind, draw):
    """Its status, and whether that and the answer are what this kind should get."""

    def post(route="completions", key=key, **options):
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        return requests.post(f"{url}/v1/{route}", headers=headers, timeout=600, **options)

    text, count = " ".join(draw.choices(WORDS, k=draw.randint(2, 16))), draw.randint(1, 8)
    asked = {"max_tokens": count, "ignore_eos": True, "temperature": draw.choice([0, 0.8])}
    if kind == "malformed":
        answer = post(data=draw.choice(MALFORMED))
        return answer.status_code, answer.status_code in (400, 404, 422)
    if kind == "oversized":
        answer = post(data=draw.choice([OVERSIZED, iter([OVERSIZED])]))
        return answer.status_code, answer.status_code == 413
    if kind == "no key":
        answer = post(key="another", json={"prompt": text})
        return answer.status_code, answer.status_code == 401
    if kind == "cancelled":
        endless = asked | {"prompt": text, "max_tokens": 1000, "stream": True}
        with post(json=endless, stream=True) as answer:
            return answer.status_code, next(answer.iter_lines()).startswith(b"data: ")
    if kind == "stream":
        answer = post(json=asked | {"prompt": text, "stream": True})
        is_whole = '"finish_reason":"length"' in answer.text and answer.text.endswith("[DONE]\n\n")
        return answer.status_code, is_whole
    if kind == "chat":
        answer = post(
            "chat/completions", json=asked | {"messages": [{"role": "user", "content": text}]}
        )
    else:
        answer = post(json=asked | {"prompt": text})
    return answer.status_code, answer.ok and answer.json()["usage"]["completion_tokens"] == count


def resident_mib():
    return sum(p.memory_info().rss for p in psutil.Process().children(recursive=True)) / 2**20


def gauges(url, key):
    text = requests.get(
        f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}, timeout=60
    ).text
    names = ("vllm:num_requests_running{", "vllm:num_requests_waiting{", "anycard_engine_restarts ")
    return [float(line.split()[-1]) for line in text.splitlines() if line.startswith(names)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    each = parser.parse_args().requests // PARTS
    port, key, draw = free_port(), secrets.token_hex(16), random.Random(0)
    log = Path(tempfile.mkdtemp(prefix="anycard-soak-"), "log")
    tally, memory = Counter(), []
    print(f"The server's log is {log}", flush=True)

    def attempt(kind, seed):
        try:
            return kind, *send(url, key, kind, random.Random(seed))
        except requests.RequestException as error:
            return kind, type(error).__name__, False

    command, env = [ANYCARD, "serve", f"--port={port}"], user_env(VLLM_API_KEY=key)
    with serving(command, port, log, env=env) as url, ThreadPoolExecutor(CLIENTS) as pool:
        started = time.monotonic()
        for part in range(1, PARTS + 1):
            kinds = draw.choices(list(MIX), MIX.values(), k=each)
            tally.update(pool.map(attempt, kinds, [draw.random() for _ in kinds]))
            time.sleep(1)
            memory.append(resident_mib())
            print(f"{part * each:6} requests  {memory[-1]:8.1f} MiB resident", flush=True)
        seconds, left = time.monotonic() - started, gauges(url, key)
    for (kind, status, is_right), count in sorted(tally.items(), key=str):
        print(f"{kind:12}{status!s:>6}{count:7}{'' if is_right else '  WRONG'}")
    wrong = sum(count for (_, _, is_right), count in tally.items() if not is_right)
    growth = memory[-1] / memory[1] - 1
    print(f"{wrong} wrong in {seconds:.0f} s. Memory {growth:+.2%} since the warm-up.")
    print(f"Running, waiting and restarts at the end: {left}")
    return int(bool(wrong or any(left) or growth > FLAT))


if __name__ == "__main__":
    sys.exit(main())
