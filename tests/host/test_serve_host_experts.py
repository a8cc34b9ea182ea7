"""What `up`, `serve`, the router and the manifests do for a model with experts in the host's RAM."""

import argparse
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import yaml

from anycard import api, cli
from anycard.bench import ceiling
from anycard.bench.placement import Placement
from anycard.build.images.manifest import Manifest
from anycard.check import needs, settings
from anycard.checkpoint import reader
from anycard.checkpoint.gguf import naming
from anycard.commands import serve as serve_command
from anycard.commands import up as up_command
from anycard.hardware import catalog
from anycard.profile.profiles import Profile
from anycard.serve import split
from anycard.serve.router import eviction, layouts, machine
from anycard.serve.router.eviction import Resident
from anycard.serve.router.layouts import Layout
from anycard.serve.router.offer import Model
from anycard.serve.router.settings import Settings
from anycard.serve.servers import container, records
from anycard.serve.up import host_ram
from support import hollow, large_moes, models
from support.daemon import described_engine
from support.servers import free_port
from support.sysfs import GIB, Machine

OPTION = "host-experts"
RTX_4080, RTX_5090, RTX_5060_TI = "10de:2704", "10de:2b85", "10de:2d04"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return str(large_moes.write(tmp_path_factory.mktemp("moe")))


@pytest.fixture
def host(tmp_path, monkeypatch):
    places = {"XDG_STATE_HOME": str(tmp_path / "state"), "ANYCARD_CACHE": str(tmp_path / "cache")}
    monkeypatch.setattr(os, "environ", {n: os.environ[n] for n in ("PATH", "HOME")} | places)
    monkeypatch.setattr(settings, "_usual_host_bytes", lambda _: 64 * GIB)
    monkeypatch.setattr("anycard.hardware.machine.in_user_namespace", lambda _: False)
    found = Machine(tmp_path / "root").nvidia_toolkit()
    found.write("proc/meminfo", f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB")
    return found


@pytest.fixture
def engine(host, monkeypatch, tmp_path):
    with described_engine(monkeypatch, tmp_path / "bin") as answers:
        answers["info"]["MemTotal"] = 64 * GIB
        yield answers


@pytest.fixture
def up(moe, host, engine, capsys):
    """A dry run's options, its compose service, and all that it said."""

    def dry_run(*words):
        up_command.main(argparse.ArgumentParser(), [moe, *words, "--dry-run"], host.root)
        out, err = capsys.readouterr()
        files = [yaml.safe_load(text) for text in out.split("\n\n") if text.startswith("# /")]
        if not files:
            return None, None, " ".join((out + err).split())
        return files[0]["args"], files[1]["services"]["server"], " ".join((out + err).split())

    return dry_run


def test_up_gives_a_split_model_its_memory_and_locked_pages(up, host, moe):
    host.geforce(RTX_4080)
    args, service, said = up()
    expected = api.check(moe, "rtx-4080", ram_gib=64)
    assert str(args[OPTION]) == expected.needs[OPTION] and "forbid" in said
    assert service["ulimits"] == {"memlock": {"soft": -1, "hard": -1}} and "cap_add" not in service
    reserved = service["deploy"]["resources"]["reservations"]["memory"]
    assert int(reserved[:-1]) << 20 == pytest.approx(expected.host_memory.needed, rel=0.001)
    assert up("--host-experts", "0")[0] is None


def test_a_rootless_engine_is_not_asked_for_what_it_cannot_give(up, host, engine):
    host.geforce(RTX_4080)
    engine["info"] |= {"SecurityOptions": ["name=rootless"], "MemoryLimit": False}
    args, service, _ = up()
    assert args[OPTION] and not {"ulimits", "deploy"} & service.keys()


@pytest.mark.parametrize(("ids", "is_free"), [("0 0 4294967295", True), ("0 100000 65536", False)])
def test_nor_is_an_engine_in_an_unprivileged_container(tmp_path, ids, is_free):
    Machine(tmp_path).write("proc/self/uid_map", ids)
    assert host_ram.may_lock(None, tmp_path) == is_free


def test_up_prefers_a_second_card(up, host):
    host.geforce(RTX_4080).geforce(RTX_4080)
    args, service, _ = up()
    assert args["tensor-parallel-size"] == 2 and OPTION not in args
    assert not {"ulimits", "deploy"} & service.keys()
    assert OPTION in up("--gpus", "1")[0]


def test_up_uses_every_card_to_keep_more_experts_there(up, host):
    host.geforce("10de:2808").geforce("10de:2808")
    both, one = up()[0], up("--gpus", "1")[0]
    assert both["tensor-parallel-size"] == 2 and both[OPTION] < one[OPTION]


def test_up_counts_the_engines_ram_and_other_servers_experts(up, host, engine):
    host.geforce(RTX_4080)
    engine["info"]["MemTotal"] = 8 * GIB
    args, _, said = up()
    assert args is None and "of RAM would do, and the host has 8.0" in said
    assert up("--ram", "32")[0][OPTION]

    other = records.Record("big", "m", "m", True, "127.0.0.1", 1, "rocm", [0], 1, "", "/")
    labels = {container.LABEL: replace(other, host_bytes=28 * GIB).to_json()}
    engine["containers/json"].append({"Id": "big", "Labels": labels})
    engine["containers/big/json"] = {"State": {"Status": "running"}}
    args, _, said = up("--ram", "32")
    assert args is None and "the experts of big hold" in said


def test_up_warns_if_the_ram_is_in_use(up, host):
    host.geforce(RTX_4080).write("proc/meminfo", f"MemAvailable: {2 << 20} kB")
    args, _, said = up()
    assert args[OPTION] and "2.0 are free now" in said


def served(host, model, gguf=None, **args):
    return split.added(Profile(str(model), None, args, {}), "cuda", gguf, host.root).args


def test_serve_adds_what_check_says_of_the_profile(moe, host, tmp_path, capsys):
    file = tmp_path / "moe.yaml"
    file.write_text(f"model: {moe}\nargs: {{max-num-seqs: 2}}")
    expected = needs.as_args(api.check(file, "rtx-4080").needs)
    assert OPTION in expected
    given = {"max-num-seqs": "2"}
    assert served(host.geforce(RTX_4080), moe, **given) == given | expected
    [line] = capsys.readouterr().err.splitlines()
    assert f"--host-experts {expected[OPTION]}" in line
    assert served(host, moe, **{OPTION: "0"}) == {OPTION: "0"}


def test_the_engine_that_serve_starts_gets_the_split(moe, host, monkeypatch):
    image = Manifest("cuda", "cuda", ["sm_89"], False, "", [], [], {}, {}, "")
    built = SimpleNamespace(vllm_command=list, environment=dict)
    monkeypatch.setattr(serve_command.manifest, "read", lambda: image)
    monkeypatch.setattr(serve_command.preflight, "require_card", lambda _: None)
    monkeypatch.setattr(serve_command.installed, "current", lambda: built)
    monkeypatch.setattr(serve_command.restarts, "run", lambda command, *_, **__: command)
    monkeypatch.setattr(split, "added", partial(split.added, root=host.geforce(RTX_4080).root))
    command = serve_command.main(argparse.ArgumentParser(), [moe, "--port", str(free_port())])
    assert f"--host-experts={api.check(moe, 'rtx-4080').needs[OPTION]}" in command


def test_serve_splits_a_gguf_file(host, tmp_path):
    [file] = large_moes.write_gguf(tmp_path / "gguf", ("Q4_K_M", "Q4_K")).iterdir()
    assert OPTION in served(host.geforce(RTX_4080), file, naming.find(str(file), None, None))


def test_serve_judges_the_card_that_the_engine_will_take(moe, host):
    host.geforce(RTX_4080).geforce(RTX_5090)
    assert OPTION in served(host, moe)
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    assert served(host, moe) == {}


def test_serve_goes_on_if_it_cannot_tell(moe, host, tmp_path, capsys):
    assert served(host, moe) == {}  # No card.
    assert served(host.geforce(RTX_5060_TI, bar=GIB // 4), moe) == {}  # It has 8 GB or 16.
    assert served(Machine(tmp_path / "other").geforce(RTX_4080), tmp_path) == {}  # No model.
    assert not capsys.readouterr().err


def test_serve_reads_only_the_config_of_a_dense_model(host, tmp_path, monkeypatch):
    folder = hollow.write(tmp_path / "dense", models.LLAMA_8B)
    monkeypatch.setattr(reader, "load", lambda *_: pytest.fail("its headers were read"))
    assert served(host.geforce(RTX_4080), folder) == {}


def test_the_router_plans_a_split_that_never_sleeps(moe, host):
    def planned():
        here = machine.find("cuda", Settings(), {}, host.root)
        return layouts.plan(Model("m", Profile(moe, None, {}, {}), 0, 0), here).layouts[0]

    host.geforce(RTX_4080)
    layout = planned()
    assert layout.profile.args[OPTION] and not layout.can_sleep
    assert 8 * GIB < layout.host_bytes < 16 * GIB
    host.geforce("10de:2c02")  # Two kinds of card hold it together.
    assert (planned().devices, planned().host_bytes) == ((0, 1), 0)


@pytest.mark.parametrize(
    ("ram_gib", "stopped"), [(128, []), (80, ["small"]), (64, ["big", "small"])]
)
def test_the_router_counts_experts_and_sleepers_against_the_ram(ram_gib, stopped):
    def layout(device, **more):
        return Layout((device,), 10 * GIB, Profile("", None, {}, {}), **more)

    residents = [
        Resident("big", layout(1, host_bytes=20 * GIB), last_used=2),
        Resident("small", layout(0, weights_bytes=12 * GIB, can_sleep=True), last_used=1),
    ]
    wanted = layout(0, host_bytes=50 * GIB)
    room = eviction.make_room([wanted], residents, [15 * GIB] * 2, None, ram_gib * GIB)
    assert [one.name for one in room.stopped] == stopped
    assert bool(room.put_to_sleep) == (not stopped)


def test_bench_gives_no_share_of_the_cards_bandwidth_for_a_split_server(moe):
    whole = Placement(True, catalog.gpu_named("rtx-4080"))
    assert ceiling.find(ceiling.Given(), whole, moe).gb_per_s == 717
    found = ceiling.find(ceiling.Given(), replace(whole, is_split=True), moe)
    assert found.gb_per_s is None and "the host's RAM" in found.notes[0]


def test_a_pod_requests_the_ram_of_its_experts(moe, tmp_path, capsys):
    def requests(args, *words):
        file = tmp_path / "moe.yaml"
        file.write_text(yaml.safe_dump({"model": "org/moe", "target": "cuda", "args": args}))
        assert cli.main(["render", "kubernetes", str(file), *words]) == 0
        *_, servers = yaml.safe_load_all(capsys.readouterr().out)
        return servers["spec"]["template"]["spec"]["containers"][0]["resources"].get("requests")

    found = reader.load(moe)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "load", lambda *_: found)
        assert requests({OPTION: 32}) == {"memory": "25Gi"}
        assert requests({OPTION: 32}, "--memory", "40Gi") == {"memory": "40Gi"}
        assert requests({}) is None
    assert cli.main(["render", "kubernetes", "--memory", "lots"]) == 2
