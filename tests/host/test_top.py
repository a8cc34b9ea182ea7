"""`anycard top`, with servers whose metrics we set."""

import itertools
import json
import re
import signal
import sys
from dataclasses import replace

import pytest
from rich.console import Console

from anycard import cli
from anycard.serve.servers import container, endpoints, records
from anycard.top import readings, view, watch
from support.daemon import described_engine
from support.echo_server import EchoServer, own_places
from support.servers import ROOT, free_port
from support.terminal import CTRL_C, Terminal

GIB = 1 << 30
ODD_NAME = 'a "quoted"\\[red] name\x1b[2J'
IDLE = {"pid": None, "cards": [], "memory_bytes": 0, "requests": 0, "waiting": 0}
IDLE |= {"unloads_in_s": None, "last_error": None}
STATUS = {
    "models": [
        IDLE | {"name": "org/Broken", "state": "unloaded", "last_error": "It ran\nout of memory."},
        IDLE | {"name": "org/Next", "state": "loading", "waiting": 2, "memory_bytes": GIB},
        IDLE
        | {"name": "org/Tiny-Chat", "state": "loaded", "cards": [0, 1], "memory_bytes": 9 * GIB}
        | {"requests": 7, "unloads_in_s": 245.5},
    ],
    "devices": [
        {"name": "Arc B580", "index": 0, "total_bytes": 12 * GIB, "reserved_bytes": 5 * GIB}
    ],
}


def page(model="org/Tiny-Chat", generated=1000):
    """Two data-parallel engines, which are alike."""
    label = model.replace("\\", "\\\\").replace('"', '\\"')
    values = {"num_requests_running": 2, "num_requests_waiting": 1.5, "kv_cache_usage_perc": 0.25}
    values |= {"num_requests_waiting_by_reason": 99, "generation_tokens_total": generated}
    return "".join(
        f'vllm:{name}{{engine="{engine}",model_name="{label}"}} {value:e}\n'
        for name, value in values.items()
        for engine in (0, 1)
    )


@pytest.fixture(autouse=True)
def env(monkeypatch, tmp_path):
    return own_places(monkeypatch, tmp_path) | {"PYTHONPATH": str(ROOT / "src")}


@pytest.fixture
def top(capsys):
    def run(*words):
        return cli.main(["top", "--interval", "0.1", *words]), capsys.readouterr().out

    return run


@pytest.fixture
def router():
    with EchoServer(pages={"/router/status": STATUS, "/metrics": page()}).running() as server:
        yield server


def test_a_snapshot_of_a_router(top, router):
    status, out = top("--url", router.url)
    assert status == 0
    assert [line.split()[1:] for line in out.splitlines()[1:4]] == [
        ["org/Next", "loading", "-", "-", "1.0GiB", "-", "-", "-", "0", "2", "-"],
        ["org/Tiny-Chat", "loaded", "0,1", "-", "9.0GiB", "25%", "0.0", "-", "4", "3", "4m05s"],
        ["org/Broken", "unloaded", *"-" * 9],
    ]
    assert "Arc B580 #0: 5.0 GiB of 12.0 GiB reserved" in out
    assert "org/Broken: It ran out of memory." in out


def test_a_plain_server_is_found_and_its_memory_is_measured(top):
    with EchoServer(pages={"/metrics": page(ODD_NAME)}).running() as server:
        server.record("mine")
        [found] = json.loads(top("--json")[1])["servers"]
        assert 'a "quoted"\\[red] name␛[2J' in top()[1]
    [model] = found["models"]
    assert (found["name"], model["name"], model["state"]) == ("mine", ODD_NAME, "ready")
    assert model["ram_bytes"] > 10 << 20
    assert top()[1].splitlines()[1].split()[:3] == ["mine", "org/Tiny-Chat", "loading"]


def test_a_containers_memory_is_counted_as_docker_stats_counts_it(top, monkeypatch, tmp_path):
    with (
        EchoServer().running() as server,
        described_engine(monkeypatch, tmp_path / "bin") as engine,
    ):
        port = int(server.url.rpartition(":")[2])
        record = records.Record("boxed", "m", "m", True, "127.0.0.1", port, "xpu", [1], 1, "", "/")
        engine["containers/json"].append(
            {"Id": "id", "Labels": {container.LABEL: record.to_json()}}
        )
        engine["containers/id/json"] = {"State": {"Status": "running"}}
        used = {"usage": 5 * GIB, "stats": {"inactive_file": 2 * GIB}}
        engine["containers/id/stats"] = {"memory_stats": used}
        row = top()[1].splitlines()[1].split()
    assert row[:5] == ["boxed", "org/Tiny-Chat", "ready", "1", "3.0GiB"]


def test_rates_come_from_two_readings_and_a_restart_gives_none(router):
    def reading(at, generated):
        router.pages["/metrics"] = page(generated=generated)
        return replace(readings.read(endpoints.at(router.url)), taken_at=at)

    first, second, restarted = reading(10, 1000), reading(12, 1030), reading(14, 5)
    assert watch.with_rates(second, first).models[2].tokens_per_s == 30
    assert watch.with_rates(restarted, second).models[2].tokens_per_s is None


@pytest.mark.parametrize(
    ("server", "said"),
    [
        (EchoServer(key="the-servers-key"), "it wants a key"),
        (EchoServer(pages={"/router/status": "<html>"}), "not a model server's"),
        (EchoServer(pages={"/router/status": {"models": [7]}}), "not a model server's"),
        (EchoServer(pages={"/metrics": "vllm:num_requests_running{a 1"}), "not a model server's"),
        (EchoServer(pages={"/v1/models": None}), "it lists no models"),
    ],
)
def test_a_server_that_cannot_be_read_hides_no_other(top, router, server, said):
    with server.running():
        absent = f"127.0.0.1:{free_port()}"
        status, out = top("--url", server.url, "--url", router.url, "--url", absent)
    assert status == 1 and said in out and "Connection refused" in out and "4m05s" in out


@pytest.mark.parametrize(("width", "height"), [(60, 8), (80, 24), (200, 50)])
def test_the_screen_fits_and_keeps_what_matters(router, width, height):
    console = Console(width=width, height=height, color_system=None)
    with console.capture() as captured:
        console.print(view.as_screen(watch.Watch([endpoints.at(router.url)]).look(), width, height))
    lines = captured.get().splitlines()
    assert len(lines) <= height and ("and 2 more" in lines[-1]) == (height == 8)
    [headings] = [line.split() for line in lines if "MODEL" in line]
    assert {"STATE", "RESERVED", "TOK/S", "RUNNING", "WAITING"} <= set(headings)


@pytest.mark.parametrize("ending", ["q", CTRL_C, signal.SIGTERM])
def test_the_screen_follows_servers_and_gives_the_terminal_back(env, ending):
    counter = itertools.count(step=50)
    with Terminal([sys.executable, "-m", "anycard", "top", "--interval=0.1"], env, rows=24) as top:
        top.until("Nothing is up")
        if ending == "q":
            pages = {"/metrics": lambda: page(generated=next(counter))}
            with EchoServer(pages=pages).running() as server:
                server.record("mine")
                top.until(
                    lambda text: re.search(r"org/Tiny-Chat +ready .* 25% +[1-9]\d*\.\d ", text)
                )
            top.until("loading")
            records.forget("mine")
            top.until("Nothing is up")
        if isinstance(ending, str):
            top.type(ending)
        else:
            top.process.send_signal(ending)
        assert top.wait() == 0 and top.is_restored
        assert top.raw.count(b"\x1b[?1049h") == top.raw.count(b"\x1b[?1049l") == 1
