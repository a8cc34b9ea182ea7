"""One lowered checkpoint in two pipeline stages, each in a network namespace of its own."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import requests

from support import peers, tiny_server
from support.peers import eventually
from support.servers import ANYCARD, free_port, serving, user_env
from support.tiny_server import QUESTION

ADDRESSES = ("192.0.2.1", "192.0.2.2")  # On a link between the two namespaces alone.
ASK = """
import sys, urllib.request as web
headers = {"Content-Type": "application/json"}
request = web.Request("http://127.0.0.1:8000/v1/completions", sys.argv[1].encode(), headers)
print(web.build_opener(web.ProxyHandler({})).open(request, timeout=30).read().decode())
"""
# Ranks that share memory take each other for neighbours, and would skip the network.
ALONE = 'mount -t tmpfs tmpfs /dev/shm && exec "$@"'


@pytest.fixture
def hosts():
    """The command that runs another on each."""
    peers.require("ip")
    names = [f"anycard-{os.getpid()}-{number}" for number in range(2)]

    def ip(*words):
        subprocess.run(["ip", *words], check=True)

    if subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("making a network namespace needs root")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts_give_the_output_of_one_and_again_after_a_crash(hosts, tmp_path):
    model, port = tiny_server.write_model(tmp_path), free_port()
    env = user_env(ANYCARD_KERNEL_CHECK="0")
    alone = [
        ANYCARD,
        "serve",
        tiny_server.write_profile(tmp_path / "one.yaml", model),
        f"--port={port}",
    ]
    with serving(alone, port, tmp_path / "log", env=env) as url:
        [right] = requests.post(f"{url}/v1/completions", json=QUESTION, timeout=60).json()[
            "choices"
        ]
    across = {"nnodes": 2, "pipeline-parallel-size": 2}
    profile = tiny_server.write_profile(tmp_path / "two.yaml", model, **across)
    logs = [tmp_path / f"log{rank}" for rank in range(2)]

    def node(rank):
        serve = [ANYCARD, "serve", profile, f"--node-rank={rank}", f"--head={ADDRESSES[0]}"]
        return peers.running([*hosts[rank], "sh", "-c", ALONE, "sh", *serve], logs[rank], env=env)

    def answer():
        ask = [*hosts[0], sys.executable, "-I", "-c", ASK, json.dumps(QUESTION)]
        done = subprocess.run(ask, env=env, capture_output=True)
        return not done.returncode and json.loads(done.stdout)["choices"][0]

    def said():
        return "\n".join(log.read_text()[-3000:] for log in logs)

    with node(1), node(0) as head:
        eventually(lambda: "is ready at" in logs[0].read_text(), 400, said)
        got = answer()
        assert got["token_ids"] == right["token_ids"], said()
        scores = [choice["logprobs"]["token_logprobs"] for choice in (got, right)]
        assert scores[0] == pytest.approx(scores[1], abs=0.02)
        assert "widen to 4 bits, sort columns" in logs[1].read_text()

        family = psutil.Process(head.pid).children(recursive=True)
        next(process for process in family if "EngineCor" in process.name()).kill()
        eventually(lambda: logs[0].read_text().count("is ready at") == 2, 400, said)
        assert answer()["token_ids"] == right["token_ids"]
        assert "started again" in logs[1].read_text()
