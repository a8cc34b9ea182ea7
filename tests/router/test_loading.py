"""Which models are loaded, and what their clients see when one leaves, fails or dies."""

import os
import random
import shutil
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import requests

from anycard.profile.profiles import Profile
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings
from anycard_engine.router.pool import Pool

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
CHAT = "/v1/chat/completions"


def said(reply):
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def test_requests_wait_for_one_load_of_the_model_that_they_name(router):
    router.start(router.model("slow", load_s=0.3), "other")
    assert router.states() == {} and router.starts() == []
    replies = [router.later(router.chat, "SLOW:latest") for _ in range(8)]
    assert [said(reply.result()) for reply in replies] == ["slow"] * 8
    assert router.starts() == ["slow"] and router.states() == {"slow": "loaded"}


def test_the_least_recently_used_leaves_when_memory_is_short(router):
    router.start(*(router.model(name, gib=4) for name in "abc"), memory_bytes=18 << 30)
    for name in "abac":
        assert said(router.chat(name)) == name
    assert router.states() == {"a": "loaded", "c": "loaded"} and router.living() == ["a", "c"]
    [device] = router.get("/router/status").json()["devices"]
    assert 8 << 30 < device["reserved_bytes"] <= device["total_bytes"]


def test_a_cache_size_in_the_shell_does_not_override_the_plan(router):
    router.start("a", env={"VLLM_CPU_KVCACHE_SPACE": "40"})
    router.chat("a")
    [start] = router.events("start")
    assert "VLLM_CPU_KVCACHE_SPACE" not in start["env"]
    assert any(word.startswith("--kv-cache-memory-bytes") for word in start["arguments"])


def test_a_model_leaves_only_after_its_requests_and_takes_no_more_meanwhile(router):
    router.start("a", "b", most_models=1)
    held = router.chat("a", "hold", stream=True)
    other = router.later(router.chat, "b")
    router.until(lambda: router.states().get("a") == "unloading")
    again = router.later(router.chat, "a")
    router.until(lambda: router.status("a")["waiting"] == 1)
    assert router.starts() == ["a"]
    router.release()
    assert held.text.endswith("data: [DONE]\n\n")
    assert [said(other.result()), said(again.result())] == ["b", "a"]
    assert router.starts() == ["a", "b", "a"]


def test_an_idle_model_is_evicted_before_a_busy_one(router):
    router.start("busy", "idle", "new", most_models=2)
    with router.chat("busy", "hold", stream=True):
        router.chat("idle")
        assert said(router.chat("new")) == "new"
        assert router.states() == {"busy": "loaded", "new": "loaded"}


def test_every_request_of_a_crowd_is_answered_by_its_own_model(router):
    router.start("a", "b", "c", most_models=2)
    names = random.Random(0).choices("abc", k=120)
    replies = [router.later(router.chat, name) for name in names]
    assert [said(reply.result()) for reply in replies] == names
    assert len(router.living()) == 2


def test_an_idle_model_unloads_and_a_busy_one_does_not(router):
    router.start("idle", "busy", "kept", idle_s=0.3)
    router.post("/api/generate", {"model": "kept", "keep_alive": -1})
    with router.chat("busy", "hold", stream=True):
        router.chat("idle")
        router.until(lambda: "idle" not in router.living())
        assert router.states().keys() >= {"busy", "kept"}
    router.until(lambda: router.living() == ["kept"])


def test_a_failed_load_gives_the_finding_and_harms_no_other(router):
    router.start("good", router.model("bad", fails_with="anything", log=OUT_OF_MEMORY))
    held = router.chat("good", "hold", stream=True)
    reply = router.chat("bad")
    assert (reply.status_code, reply.json()["error"]["finding"]) == (500, "oom")
    assert reply.headers["x-should-retry"] == "false"
    message = reply.json()["error"]["message"]
    assert (
        message.startswith("bad did not load: ") and router.status("bad")["last_error"] == message
    )
    assert router.chat("bad", path="/api/chat").json() == {"error": message}
    assert router.chat("bad", path="/v1/messages").json()["error"]["message"] == message
    assert router.starts() == ["good", "bad"] and router.living() == ["good"]
    router.release()
    assert held.text.endswith("[DONE]\n\n") and router.get("/health").ok


def test_a_model_that_cannot_fit_is_refused_before_any_other_leaves(router):
    router.start("small", router.model("huge", gib=100), most_models=1)
    assert "huge did not load" in router.log
    router.chat("small")
    assert router.chat("huge").json()["error"]["finding"] == "oom"
    assert router.starts() == router.living() == ["small"]


def test_a_model_that_was_removed_is_refused_before_any_other_leaves(router):
    router.start("kept", "removed", most_models=1)
    router.chat("kept")
    shutil.rmtree(router.folder / "removed")
    assert router.chat("removed").json()["error"]["message"].startswith("removed did not load")
    assert router.starts() == router.living() == ["kept"]


def test_a_request_that_holds_a_slot_whose_files_change_loads_the_new_ones():
    pool = Pool(Settings(), machine=None, plan=None, new_engine=None)
    old = Model("a", Profile("/old", None, {}, {}), 0, 0)
    held, new = pool.slot(old), replace(old, modified=1)
    held.plan = "the old files'"
    assert pool.slot(new) is held and (held.model, held.plan) == (new, None)


@pytest.mark.parametrize(
    ("path", "last_line"),
    [
        (CHAT, 'data: {"error"'),
        ("/v1/messages", 'data: {"type": "error"'),
        ("/api/chat", '{"error"'),
    ],
)
def test_a_killed_engine_costs_only_its_own_streams(router, path, last_line):
    router.start("killed", "other")
    other = router.chat("other", "hold", stream=True)
    cut = router.chat("killed", "hold", path, stream=True)
    os.kill(router.status("killed")["pid"], signal.SIGKILL)
    after = router.later(router.chat, "killed")
    assert cut.text.strip().splitlines()[-1].startswith(last_line)
    assert said(after.result()) == "killed"
    router.release()
    assert other.text.endswith("[DONE]\n\n")
    assert router.starts() == ["other", "killed", "killed"] and len(router.living()) == 2


def test_a_request_to_an_engine_that_is_dead_already_goes_to_a_new_one(router):
    router.start("a")
    router.chat("a", "lose your core")
    assert said(router.chat("a")) == "a" and router.starts() == ["a", "a"]
    assert "anycard_engine_restarts 1.0" in router.get("/metrics").text


def test_a_frozen_engine_is_replaced(router):
    router.start("a", env={"ANYCARD_HANG_S": "1"})
    router.chat("a")
    os.kill(router.status("a")["pid"], signal.SIGSTOP)
    assert said(router.chat("a")) == "a" and router.starts() == ["a", "a"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_request(router, stream):
    router.start("a")
    router.chat("a")
    body = {"model": "a", "prompt": "hold", "stream": stream}
    with pytest.raises(requests.RequestException):
        router.post("/v1/completions", body, timeout=0.3)
    router.until(lambda: router.events("aborted") and not router.status("a")["requests"])


def test_a_model_that_nobody_waits_for_any_longer_evicts_nothing(router):
    router.start(router.model("slow", load_s=1), "given-up", most_models=1)
    first = router.later(router.chat, "slow")
    router.until(router.starts)
    with pytest.raises(requests.Timeout):
        router.post(CHAT, {"model": "given-up", "messages": []}, timeout=0.1)
    assert said(first.result()) == said(router.chat("slow")) == "slow"
    assert router.starts() == ["slow"]


def test_a_stop_lets_requests_finish_and_refuses_new_ones(router):
    router.start("a")
    held = router.chat("a", "hold", stream=True)
    os.kill(router.process.pid, signal.SIGTERM)
    router.until(lambda: router.get("/health").status_code == 503)
    assert router.chat("a").status_code == 503
    router.release()
    assert held.text.endswith("[DONE]\n\n")
    router.process.join(30)


def test_a_second_ctrl_c_cuts_requests_off_and_no_file_is_left(router):
    router.start("a")
    waiting = router.later(router.chat, "a", "hold")
    router.until(lambda: router.events(CHAT))
    temporary = Path(router.events("start")[0]["env"]["TMPDIR"])
    (temporary / "left-by-an-engine").touch()
    # This is how systemd asks whether it may remove an old folder.
    assert subprocess.run(["flock", "-n", temporary.parent, "true"], check=False).returncode == 1
    os.kill(router.process.pid, signal.SIGINT)
    router.until(lambda: "Ctrl-C again" in router.log)
    assert not waiting.done()
    os.kill(router.process.pid, signal.SIGINT)
    assert waiting.result().status_code == 503
    router.process.join(30)
    assert not temporary.parent.exists()


def test_a_stop_cuts_off_what_outlasts_its_timeout_and_a_load_too(router):
    router.start("a", router.model("slow", load_s=600), drain_s=0)
    held = router.chat("a", "hold", stream=True)
    waiting = router.later(router.chat, "slow")
    router.until(lambda: len(router.starts()) == 2)
    os.kill(router.process.pid, signal.SIGTERM)
    assert waiting.result().status_code == 503
    with pytest.raises(requests.RequestException):
        held.text  # noqa: B018
    router.process.join(30)


def test_on_a_card_an_evicted_model_sleeps_and_wakes(router):
    router.start(
        router.model("a", gib=5),
        router.model("b", gib=5),
        card="rtx-4090",
        context=16384,
        most_models=1,
    )
    for name in "aba":
        assert said(router.chat(name)) == name
    assert router.starts() == ["a", "b"] and router.states() == {"a": "loaded", "b": "asleep"}
    assert [event["model"] for event in router.events("/anycard/wake")] == ["a"]
    assert "--enable-sleep-mode" in router.events("start")[0]["arguments"]
    assert router.post("/anycard/wake", {"model": "b"}).status_code == 404


@pytest.mark.parametrize(
    ("faults", "starts"),
    [
        ({"wakes_wrong": True}, ["a", "b", "a"]),
        ({"fails_with": "--enable-sleep-mode", "log": OUT_OF_MEMORY}, ["a", "a", "b", "a"]),
    ],
)
def test_a_model_for_which_sleep_fails_is_served_without_it(router, faults, starts):
    router.start(router.model("a", **faults), "b", card="rtx-4090", most_models=1)
    assert [said(router.chat(name)) for name in "aba"] == ["a", "b", "a"]
    assert router.starts() == starts
    assert "--enable-sleep-mode" not in router.events("start")[-1]["arguments"]


def test_a_model_is_offered_as_soon_as_it_is_in_the_cache(router, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    router.start(
        env={"OLLAMA_MODELS": str(tmp_path / "none"), "HF_HUB_CACHE": str(tmp_path / "hub")}
    )
    assert "anycard pull" in router.chat("org/new").json()["error"]["message"]
    router.model(f"hub/models--org--new/snapshots/{'0' * 40}")
    assert said(router.chat("new")) == "org/new"
