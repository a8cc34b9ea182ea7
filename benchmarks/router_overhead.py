"""`make bench-router`: the time between tokens through the router, and straight to its engine.

Both paths lead to the very same engine, and take turns, so only the router differs.
"""

import argparse
import json
import selectors
import socket
import statistics
import sys
import tempfile
import time
from pathlib import Path

import requests

from anycard.profile import profiles
from support.servers import ANYCARD, engine_socket, free_port, serving

TARGET = 1.05
EVENT = b"data: {"
PROMPT = "Once upon a time"


def between_tokens(connect, model, streams, tokens):
    """The mean seconds from one token to the next, over the middle of every stream.

    The client reads bare sockets, since it shares the cores with the engine.
    """
    fields = {"model": model, "prompt": PROMPT, "max_tokens": tokens, "temperature": 0}
    body = json.dumps(fields | {"stream": True, "ignore_eos": True})
    request = (
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
    arrivals = [[] for _ in range(streams)]
    with selectors.DefaultSelector() as selector:
        for times in arrivals:
            stream = connect()
            stream.sendall(request.encode())
            selector.register(stream, selectors.EVENT_READ, times)
        while selector.get_map():
            for key, _ in selector.select():
                data = key.fileobj.recv(1 << 16)
                key.data.extend([time.perf_counter()] * data.count(EVENT))
                if not data:
                    selector.unregister(key.fileobj)
                    key.fileobj.close()
    # vLLM joins the tokens that a slow reader has left waiting, which would flatter that reader.
    assert all(len(times) == tokens for times in arrivals), list(map(len, arrivals))
    edge = tokens // 8  # At either end, not all of the streams are running.
    middles = [times[edge:-edge] for times in arrivals]
    return statistics.mean((times[-1] - times[0]) / (len(times) - 1) for times in middles)


def unix_socket(path):
    stream = socket.socket(socket.AF_UNIX)
    stream.connect(path)
    return stream


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=profiles.DEFAULT)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--rounds", type=int, default=12)
    args, port = parser.parse_args(), free_port()
    command = [ANYCARD, "router", args.model, "--native", f"--port={port}"]
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(command, port, Path(folder, "log")) as url,
    ):
        requests.post(f"{url}/api/generate", json={}, timeout=600).raise_for_status()
        [model] = requests.get(f"{url}/router/status", timeout=60).json()["models"]
        private = engine_socket(model["pid"])
        paths = {
            "direct": lambda: unix_socket(private),
            "router": lambda: socket.create_connection(("127.0.0.1", port)),
        }

        def timed(name):
            return between_tokens(paths[name], model["name"], args.streams, args.tokens)

        timed("router")  # To warm up.
        rounds = []
        for number in range(args.rounds):
            order = sorted(paths, reverse=number % 2 == 1)
            rounds.append({name: timed(name) for name in order})
    for name in paths:
        print(f"{name}: {1000 * statistics.median(one[name] for one in rounds):.1f} ms a token")
    ratios = [one["router"] / one["direct"] for one in rounds]
    ratio = statistics.median(ratios)
    print(
        f"At {args.streams} streams, the router takes {ratio:.3f} times as long between tokens "
        f"({min(ratios):.3f} to {max(ratios):.3f} in {args.rounds} rounds). "
        f"The target of {TARGET} is {'met' if ratio <= TARGET else 'MISSED'}."
    )
    return int(ratio > TARGET)


if __name__ == "__main__":
    sys.exit(main())
