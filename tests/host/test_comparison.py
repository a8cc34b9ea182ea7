"""The parts of `make bench` that need no engine."""

import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest

from anycard.errors import AnycardError
from comparison import __main__ as command_line
from comparison import disturbance, llama, results, rounds
from comparison.measures import DECODE, MEASURES
from comparison.served import Recipe, Served
from support import hollow, models
from support.servers import ROOT

# Takes the place of `python -m anycard`: a server with one worker, which streams what is asked.
STAND_IN = """
import http.server, json, subprocess, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, text='{"data": [{"id": "m"}]}'):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens = min(asked["max_tokens"], int(sys.argv[-1]))
        self.do_GET("".join(
            "data: " + json.dumps({
                "choices": [{"text": "a", "finish_reason": "length" if n == tokens else None}],
                "usage": {"prompt_tokens": len(asked["prompt"]), "completion_tokens": n},
            }) + "\\n\\n" for n in range(1, tokens + 1)
        ))

port = int(sys.argv[sys.argv.index("--port") + 1])
subprocess.Popen(["sleep", "60"])
print("local_rank=0, core ids=[0, 2, 4]", flush=True)
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


@pytest.fixture
def served(tmp_path, monkeypatch):
    (tmp_path / "anycard.py").write_text(STAND_IN)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    config = {"model_type": "llama"} | models.sizes(256, 512, 2, 4, 2, 1000)
    model = hollow.write(tmp_path / "model", config)

    def make(most_tokens):
        recipe = Recipe("4bit", (DECODE,), flags=(str(most_tokens),))
        return Served("stand-in", recipe, model, tmp_path / "log")

    return make


def reach(processes, *states):
    """Waits for signals to land. A process that is gone counts as dead."""
    for _ in range(500):
        now = {one.status() if one.is_running() else psutil.STATUS_DEAD for one in processes}
        if now <= set(states):
            return True
        time.sleep(0.02)
    return False


def test_a_server_is_frozen_between_its_turns_and_gone_afterwards(served):
    before = set(psutil.Process().children(recursive=True))
    with served(100) as server:
        family = set(psutil.Process().children(recursive=True)) - before
        assert (len(family), server.threads) == (2, 3)
        assert reach(family, psutil.STATUS_STOPPED)
        server.rate(DECODE)
        assert reach(family, psutil.STATUS_STOPPED)
        assert server.peak_bytes() >= sum(one.memory_info().rss for one in family) * 0.9
    assert reach(family, psutil.STATUS_DEAD, psutil.STATUS_ZOMBIE)


def test_a_short_reply_gives_no_figure(served):
    with served(10) as server, pytest.raises(AnycardError, match="did not run the tokens"):
        server.rate(DECODE)


def contender(name, measures=MEASURES, threads=2):
    return SimpleNamespace(
        name=name,
        measures=measures,
        threads=threads,
        step_bytes=500e6,
        start_s=1.0,
        rate=lambda _: 1.0,
        peak_bytes=lambda: 1e9,
        settings=dict,
    )


def test_rounds_interleave_and_alternate():
    contenders = [contender("a"), contender("b", (DECODE,)), contender("c")]
    watch = disturbance.Watch()
    turns = ["".join(name for name, _ in rounds.play(contenders, n, watch)) for n in (0, 1)]
    assert turns == ["abcacacac", "cbacacaca"]


@pytest.mark.parametrize(("taken", "rate", "kept"), [([1e6, 0], 1, 0), ([1e6] * 3, 3, 1)])
def test_a_disturbed_run_is_repeated_and_else_counted(monkeypatch, taken, rate, kept):
    readings = (seconds for during in taken for seconds in (0, during))
    monkeypatch.setattr(disturbance, "_others_seconds", readings.__next__)
    watch = disturbance.Watch()
    assert (watch.undisturbed(iter([2, 1, 3]).__next__), watch.disturbed_runs) == (rate, kept)


def test_ratios_are_taken_within_rounds_and_held_to_their_targets():
    rates = {
        "llama.cpp": {"decode": [10, 40, 20], "prefill": [100] * 3, "decode-16": [80] * 3},
        "anycard": {"decode": [11, 36, 30], "prefill": [140] * 3, "decode-16": [160] * 3},
    }
    contenders = [contender("llama.cpp"), contender("anycard", threads=1)]
    report = results.build("1b", contenders, rates, [40, 50, 20], disturbed_runs=0)
    judged = [(target["ratio"]["median"], target["met"]) for target in report["targets"]]
    assert judged == [(1.1, True), (1.4, False), (2.0, True)]
    assert report["contenders"]["anycard"]["bandwidth_share"] == pytest.approx(30 * 0.5 / 40)
    table = results.summary(report)
    assert "30.0 (11.0-36.0)" in table and "1.10 (0.90-1.50)" in table
    assert "thread counts differ" in table


def test_each_encoding_is_held_to_the_integers_of_its_width():
    speeds = {"": 100, "-8bit": 50, "-nvfp4": 84, "-mxfp4": 90, "-fp8": 45, "-act-order": 100}
    rates = {f"anycard{kind}": {"decode": [speed]} for kind, speed in speeds.items()}
    rates |= {f"anycard-{kind}": {"decode": [86]} for kind in ("q4_k_m", "moe", "hybrid")}
    assert set(command_line._names("ours")) == rates.keys()
    report = results.build("1b", list(map(contender, rates)), rates, [40], disturbed_runs=0)
    judged = {t["name"]: (t["ratio"]["median"], t["met"]) for t in report["targets"]}
    assert judged["Q4_K_M decode"] == (0.86, True)
    assert judged["NVFP4 decode"] == (0.84, False)
    assert judged["MXFP4 decode"] == judged["FP8 decode"] == (0.9, True)


def test_each_shape_is_held_to_llama_cpp_on_the_same_shape():
    rates = {}
    for speed, family in enumerate(("", "-moe", "-hybrid"), 1):
        rates[f"llama.cpp{family}"] = {measure.name: [10 * speed] for measure in MEASURES}
        rates[f"anycard{family}"] = {measure.name: [13 * speed] for measure in MEASURES}
    assert rates.keys() <= set(command_line.NAMES) == {*command_line.RECIPES, *command_line.LLAMAS}
    targets = results.build("1b", list(map(contender, rates)), rates, [40], 0)["targets"]
    assert [target["ratio"]["median"] for target in targets] == [1.3] * 12
    assert [t["ours"] for t in targets if t["measure"] == "decode-long" and t["met"]] == [
        "anycard-hybrid"
    ]


def test_the_search_finds_the_fastest_settings_while_the_machine_slows_down():
    gains = {"a1": 1.05, "b1": 0.5, "c1": 0.95, "c2": 1.2}
    runs = iter(range(100))

    def rate(settings):
        speed = 100 * 0.94 ** next(runs)
        for value in settings.values():
            speed *= gains.get(value, 1)
        return speed

    choices = {"a": ("a0", "a1"), "b": ("b0", "b1"), "c": ("c0", "c1", "c2")}
    assert llama.fastest(choices, rate) == {"a": "a1", "b": "b0", "c": "c2"}


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--only lama.cpp", "Did you mean 'llama.cpp'?"),
        ("--rounds 0", "at least 1"),
        ("'", "quote"),
    ],
)
def test_bad_options_stop_it_before_any_build(tmp_path, options, said):
    env = {"PYTHONPATH": f"{ROOT}/src:{ROOT}/benchmarks", "ANYCARD_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "comparison"]
    done = subprocess.run(command, env=env | {"BENCH": options}, capture_output=True, text=True)
    assert done.returncode == 2 and said in done.stderr
    assert not (tmp_path / "cache").exists()
