"""What the router decides before any engine runs: names, places, sizes and evictions."""

import argparse
import math
import os
from dataclasses import replace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from anycard.commands import router as command
from anycard.errors import AnycardError
from anycard.profile.profiles import Profile
from anycard.serve.router import eviction, layouts, machine, named, starting
from anycard.serve.router import settings as router_settings
from anycard.serve.router.eviction import Resident
from anycard.serve.router.layouts import ASLEEP_BYTES, Layout
from anycard.serve.router.offer import Model, Offer
from anycard.serve.router.settings import Settings
from anycard.serve.up import invocation
from support import hollow, hybrids
from support.sized_models import checkpoint
from support.sysfs import GIB, Machine

RTX_3090, RTX_3060, RTX_5090 = "10de:2204", "10de:2504", "10de:2b85"
NO_PROFILE = Profile("", None, {}, {})


@pytest.fixture
def host(tmp_path):
    return Machine(tmp_path / "root").nvidia_toolkit()


@pytest.fixture
def plan(tmp_path, host):
    def of(gib, platform="cuda", is_alone=False, args=None, env=None, **options):
        folder = tmp_path / f"model-{gib}"
        path = str(folder) if folder.exists() else checkpoint(folder, gib)
        here = machine.find(platform, Settings(**options), env or {}, host.root)
        model = Model("m", Profile(path, None, args or {}, {}), gib * GIB, 0)
        return here, layouts.plan(model, here, is_alone=is_alone).layouts

    return of


def resident(name, layout, last_used=0, **more):
    return Resident(name, layout, last_used, **more)


def test_small_models_share_a_card_each_with_a_bounded_cache(plan, host):
    host.geforce(RTX_3090)
    (here, [first]), (_, [second]) = plan(4), plan(6)
    assert first.context == 32768 and first.can_sleep
    assert int(first.profile.args["kv-cache-memory-bytes"]) >= 2 * 32768 * 4 * 4096
    # vLLM starts only if that share of the card is free.
    share = float(second.profile.args["gpu-memory-utilization"])
    assert share * here.capacities[0] < second.bytes < here.capacities[0] - first.bytes
    room = eviction.make_room([second], [resident("first", first)], here.capacities)
    assert not room.stopped and not room.put_to_sleep


def test_a_model_that_is_alone_or_fills_its_card_gets_all_of_it(plan, host, tmp_path):
    host.geforce(RTX_3090)
    here, [alone] = plan(4, is_alone=True)
    folder = hollow.save(tmp_path / "hybrid", *hybrids.qwen_27b())
    [tight] = layouts.plan(Model("m", Profile(str(folder), None, {}, {}), 0, 0), here).layouts
    for layout in (alone, tight):
        assert layout.bytes == here.capacities[0] and not layout.can_sleep
        assert "kv-cache-memory-bytes" not in layout.profile.args and layout.context >= 32768


def test_a_hybrid_shares_a_large_card_with_as_many_requests_as_its_cache_has_states(host, tmp_path):
    here = machine.find("cuda", Settings(), {}, host.geforce(RTX_5090).root)
    folder = hollow.save(tmp_path / "hybrid", *hybrids.qwen_27b())
    model = Model("m", Profile(str(folder), None, {}, {}), 0, 0)
    [alone], [modest] = (layouts.plan(model, here, is_alone=a).layouts for a in (True, False))
    assert modest.context == 32768 and modest.bytes + 4 * GIB < here.capacities[0]
    assert int(modest.profile.args["max-num-seqs"]) < int(alone.profile.args["max-num-seqs"])


def test_models_that_share_a_card_leave_some_of_it_free(plan, host):
    host.geforce(RTX_3090)
    here, [first] = plan(4)
    rest = replace(first, bytes=here.capacities[0] - first.bytes, can_sleep=False)
    assert eviction.make_room([first], [resident("rest", rest)], here.shared_capacities).stopped
    assert plan(1, "cpu", memory_bytes=16 * GIB)[0].shared_capacities == [16 * GIB]


def test_a_profiles_own_share_is_kept(plan, host):
    host.geforce(RTX_3090)
    here, [layout] = plan(4, args={"gpu-memory-utilization": "0.5"})
    assert "kv-cache-memory-bytes" not in layout.profile.args
    assert 0.5 < layout.bytes / here.capacities[0] < 0.55


def test_models_take_cards_of_their_own_and_a_large_one_takes_both(plan, host):
    host.geforce(RTX_3090).geforce(RTX_3090)
    here, small = plan(4)
    assert [one.profile.env["CUDA_VISIBLE_DEVICES"] for one in small] == ["0", "1"]
    assert eviction.make_room(small, [resident("a", small[0])], here.capacities).layout == small[1]
    _, [large] = plan(30)
    assert (large.devices, large.profile.args["tensor-parallel-size"]) == ((0, 1), "2")


def test_a_model_goes_only_to_the_cards_that_hold_it(plan, host):
    host.geforce(RTX_3060).geforce(RTX_3090)
    assert [one.profile.env["CUDA_VISIBLE_DEVICES"] for one in plan(14)[1]] == ["1"]
    assert len(plan(2)[1]) == 2
    here, [only] = plan(2, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert len(here.devices) == 1 and only.profile.env["CUDA_VISIBLE_DEVICES"] == "0"
    with pytest.raises(AnycardError) as refusal:
        plan(60)
    assert refusal.value.code == "oom"


def test_the_context_that_is_asked_for_stops_at_the_models_own(plan):
    _, [layout] = plan(1, "cpu", context=10**6, memory_bytes=16 * GIB)
    assert layout.profile.args["max-model-len"] == "40960"


def test_a_containers_memory_limit_counts(host):
    host.write("proc/meminfo", "MemTotal: 67108864 kB\nMemAvailable: 33554432 kB")
    assert machine.find("cpu", Settings(), {}, host.root).capacities == [32 * GIB]
    host.write("sys/fs/cgroup/memory.max", str(8 * GIB))
    found = machine.find("cpu", Settings(), {}, host.root)
    assert (found.capacities, found.host_bytes) == ([8 * GIB], 8 * GIB)


a_layout = st.builds(
    Layout,
    devices=st.sampled_from([(0,), (1,), (0, 1)]),
    bytes=st.integers(2, 24).map(lambda gib: gib * GIB),
    profile=st.just(NO_PROFILE),
    can_sleep=st.booleans(),
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(a_layout, st.lists(a_layout, max_size=6), st.sampled_from([None, 1, 2]))
def test_room_is_made_and_no_model_leaves_needlessly(new, present, most):
    residents = [resident(str(at), layout, at) for at, layout in enumerate(present)]
    room = eviction.make_room([new], residents, [24 * GIB] * 2, most)
    evicted = [*room.stopped, *room.put_to_sleep]
    staying = [one for one in residents if one not in evicted]

    def fits(awake, asleep=()):
        return len(awake) < (most or 99) and all(
            new.bytes
            + sum(one.bytes for one in awake if device in one.layout.devices)
            + sum(ASLEEP_BYTES for one in asleep if device in one.layout.devices)
            <= 24 * GIB
            for device in new.devices
        )

    assert fits(staying, room.put_to_sleep)
    # Each that leaves is in the way even of those that were used more recently than it.
    for one in evicted:
        assert not fits([one, *(other for other in staying if other.last_used > one.last_used)])


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [("90", 90), (" 5M ", 300), ("1h30m", 5400), ("1.5s", 1.5), ("0", 0), (0, 0), (2.5, 2.5)]
    + [(text, math.inf) for text in ("-1", "-1m", "Never", -1, 1e300, "9" * 30)],
)
def test_times_as_people_and_ollamas_clients_write_them(typed, seconds):
    assert router_settings.seconds(typed, "it") == seconds


@pytest.mark.parametrize("typed", ["", "soon", "5 minutes", "m", "1d", math.nan, "1s" * 10**5])
def test_an_unusable_time_is_refused(typed):
    with pytest.raises(AnycardError, match="such as 90s"):
        router_settings.seconds(typed, "it")


@pytest.fixture
def cpu():
    return machine.find("cpu", Settings(memory_bytes=16 * GIB), {})


def test_a_named_model_answers_to_each_of_its_names(tmp_path, cpu, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint(tmp_path / "My_Model", 0)
    args = {"served-model-name": ["chat", "gpt"], "port": 9, "lora-modules": ["pirate=./My_Model"]}
    (tmp_path / "tuned.yaml").write_text(yaml.dump({"model": "./My_Model", "args": args}))
    offer = Offer(named.models(["./My_Model/", "tuned.yaml"], cpu))
    folder, profile = offer.models
    assert (folder.name, profile.name) == (
        "./My_Model",
        "chat",
    ) and "port" not in profile.profile.args
    assert folder.profile.model == profile.profile.model == str(tmp_path / "My_Model")
    assert {offer.find(name).name for name in ("GPT", "tuned", "chat:latest", "pirate")} == {"chat"}
    assert offer.find("./My_Model") == offer.find("./My_Model/") == folder
    with pytest.raises(AnycardError, match="could mean several"):
        offer.find("my-model")


@pytest.mark.parametrize(
    "fields",
    [
        {"args": {"allowed-local-media-path": "/"}},
        {"args": {"nnodes": 2}},
        {"env": {"VLLM_API_KEY": "its-own-key"}},
    ],
)
def test_a_profile_that_would_break_the_routers_promises_is_refused(tmp_path, cpu, fields):
    file = tmp_path / "p.yaml"
    file.write_text(yaml.dump({"model": checkpoint(tmp_path / "m", 0), **fields}))
    with pytest.raises(AnycardError) as refusal:
        named.models([str(file)], cpu)
    assert "its-own-key" not in str(refusal.value) and str(file) in str(refusal.value)


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--host", "0.0.0.0"], "with no key"),
        (["--port", "http"], "not a port"),
        (["--memory", "lots"], "in GiB"),
        (["--max-models", "0"], "from 1 up"),
        (["--idle-timeout", "soon"], "such as 90s"),
        (["./absent"], "no model folder"),
    ],
)
def test_an_unusable_call_starts_nothing(argv, words, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_STATE_HOME": str(tmp_path), "PATH": ""})
    monkeypatch.setattr(os, "execve", None)
    with pytest.raises(AnycardError, match=words):
        command.main(argparse.ArgumentParser(), ["--native", *argv])
    assert list(tmp_path.iterdir()) == []


def test_a_container_gets_each_model_read_only_under_its_own_names(tmp_path, host, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    here = machine.find("cuda", Settings(), {}, host.geforce(RTX_3090).geforce(RTX_3090).root)
    taken = starting.record_for(Settings(), here, "", [])
    taken.cards.pop()
    here = starting.without_busy_cards(here, [taken])
    record = starting.record_for(Settings(port=8001), here, "", [taken])
    assert (record.name, record.cards) == ("router-8001", [1])

    folder = checkpoint(tmp_path / "odd $name: here", 0)
    service = starting.service(
        record, named.models([folder], here), here, ["--no-sleep"], host.root
    )
    files = {
        p.name: yaml.safe_load(t)
        for p, t in invocation.of_service(service, "cuda", None).files.items()
    }
    server = files["compose.yaml"]["services"]["server"]
    assert server["command"][:2] == ["router", "routed-0"] and server["command"][-1] == "--no-sleep"
    assert server["environment"]["CUDA_VISIBLE_DEVICES"] == "1"
    assert [v["read_only"] for v in server["volumes"] if "odd $$name" in v["source"]] == [True]
    assert files["routed-0.yaml"]["model"] == folder
