"""What `up` decides, on machines that we describe and checkpoints that hold only headers."""

import argparse
import json
import os
import pty
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from anycard.build.images import identity
from anycard.commands import up as command
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect
from anycard.pick import catalogue, ranking
from anycard.profile import profiles
from anycard.serve import devices
from anycard.serve.servers import container, records
from support import gguf_files, gguf_stores, hollow, hybrids
from support.daemon import described_engine
from support.servers import free_port
from support.sized_models import TEMPLATE, checkpoint
from support.sysfs import GIB, Machine

TENSOR, PIPELINE = "tensor-parallel-size", "pipeline-parallel-size"


@pytest.fixture
def host(tmp_path):
    return Machine(tmp_path / "root").nvidia_toolkit()


@pytest.fixture
def model(tmp_path):
    return lambda gib=0, name="Model", **more: checkpoint(tmp_path / name, gib, **more)


@pytest.fixture(autouse=True)
def engine(monkeypatch, tmp_path):
    kept = {name: os.environ[name] for name in ("PATH", "HOME")}
    places = {"XDG_STATE_HOME": str(tmp_path / "state"), "ANYCARD_CACHE": str(tmp_path / "cache")}
    monkeypatch.setattr(os, "environ", kept | places)
    monkeypatch.chdir(tmp_path)
    with described_engine(monkeypatch, tmp_path / "bin") as answers:
        yield answers


@pytest.fixture
def up(host, capsys, tmp_path):
    """A dry run, with the files that it would write read back."""

    def dry_run(*argv):
        status = command.main(argparse.ArgumentParser(), [*argv, "--dry-run"], host.root)
        out, err = capsys.readouterr()
        assert not (tmp_path / "state").exists() or not list(tmp_path.glob("state/*/servers"))
        *texts, line = out.strip().split("\n\n") if status == 0 else [""]
        files = {
            Path(text.split("\n")[0]).name: yaml.safe_load(text.replace("!override", ""))
            for text in texts
            if text.startswith("# /")
        }
        service = files.get("compose.yaml", {}).get("services", {}).get("server", {})
        return SimpleNamespace(
            status=status,
            out=out,
            err=err,
            line=line,
            variables=dict(word.split("=", 1) for word in shlex.split(line) if "=" in word),
            profile=files.get("up.yaml"),
            args=files.get("up.yaml", {}).get("args"),
            service=service,
            env=service.get("environment", {}),
        )

    return dry_run


def already_up(engine, name, cards, share=1.0, port=8000):
    record = records.Record(
        name, name, name, True, "127.0.0.1", port, "cuda", cards, share, "", "/"
    )
    labels = {container.LABEL: json.dumps(asdict(record))}
    engine["containers/json"].append({"Id": name, "Labels": labels})
    engine[f"containers/{name}/json"] = {"State": {"Status": "running"}}


def test_with_no_card_it_serves_on_the_cpu_with_a_bounded_cache(up, model):
    run = up(model())
    assert (run.variables["TARGET"], run.variables["RESTART"]) == ("cpu", "unless-stopped")
    assert run.variables["RUN_AS"] == f"{os.getuid()}:{os.getgid()}"
    assert run.args["max-model-len"] == 8192
    four_requests = 4 * 8192 * (2 * 8 * 128 * 2)
    assert four_requests <= int(run.args["kv-cache-memory-bytes"][:-1]) << 20 < GIB
    assert (run.args["tool-call-parser"], run.args["reasoning-parser"]) == ("hermes", "qwen3")
    assert "anycard image cpu" in run.out


def test_tools_in_a_syntax_that_we_do_not_know_get_a_warning(up, model):
    folder = model()
    assert "warning" not in up(folder).err
    Path(folder, "chat_template.jinja").write_text("{% for tool in tools %}<<call>>{% endfor %}")
    run = up(folder)
    assert run.status == 0 and "tool-call-parser" not in run.args
    assert "warning: the chat template takes tools" in run.err


def test_an_embedder_gets_no_parsers_from_its_base_models_template(up, model):
    run = up(model(), "--runner", "pooling")
    assert not [name for name in run.args if "parser" in name]
    assert "warning" not in run.err


def test_with_no_engine_it_serves_natively_and_says_what_the_card_needs(up, model, host, tmp_path):
    os.environ["DOCKER_HOST"] = f"unix://{tmp_path}/none"
    host.arc()
    run = up(folder := model())
    assert " -m anycard serve " in run.line and run.profile["target"] == "cpu"
    assert "To use the cards: Start it" in run.err
    with pytest.raises(AnycardError, match="no container engine answers"):
        command.main(argparse.ArgumentParser(), [folder, "--target", "xpu"], host.root)


@pytest.mark.parametrize(
    ("cards", "gib", "sizes", "visible"),
    [
        (4, 8, (None, None), "0"),
        (4, 20, (2, None), "0,1"),  # One card holds it, but with under 32k tokens.
        (4, 48, (4, None), "0,1,2,3"),  # Three would too, but 32 heads do not divide.
        (3, 48, (1, 3), "0,1,2"),
    ],
)
def test_it_takes_the_fewest_cards_that_give_a_useful_context(
    up, model, host, cards, gib, sizes, visible
):
    for _ in range(cards):
        host.geforce("10de:2204")
    run = up(model(gib))
    assert (run.args.get(TENSOR), run.args.get(PIPELINE)) == sizes
    assert run.env == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(("gib", "context"), [(4, 40960), (19, "auto")])
def test_near_the_limit_the_engine_fits_the_context(up, model, host, gib, context):
    host.arc()
    run = up(model(gib))
    assert (run.variables["TARGET"], run.args["max-model-len"], run.env) == ("xpu", context, {})


@pytest.fixture
def hybrid(tmp_path):
    return str(hollow.save(tmp_path / "hybrid", *hybrids.qwen_27b(mtp=True)))


def test_a_hybrid_27b_gets_room_and_its_mtp_layer_on_one_card(up, hybrid, host):
    host.geforce("10de:2204")
    run = up(hybrid)
    assert run.args["speculative-config"]["method"] == "mtp"
    assert run.args["max-model-len"] == "auto" and run.args["max-num-seqs"] <= 32
    assert "language-model-only" not in run.args
    assert "MTP layer is on" in run.err and "[settings-chosen]" in run.out
    assert "tokens with it, and " in run.err


def test_a_free_card_is_taken_before_anything_is_given_up(up, hybrid, host):
    for _ in range(2):
        host.geforce("10de:2204")
    run = up(hybrid)
    assert run.args[TENSOR] == 2 and "settings-chosen" not in run.out
    assert run.args["speculative-config"]["method"] == "mtp"


def test_mtp_stays_off_where_it_would_cost_the_context(up, hybrid):
    run = up(hybrid, "--card", "rx-7900-xtx", "--max-model-len", "56k")
    assert run.status == 0 and "speculative-config" not in run.args
    assert "MTP layer is left off, since" in run.err


def test_the_users_own_choice_of_speculation_is_kept(up, hybrid, model, tmp_path):
    ngram = ["--spec-method", "ngram", "--spec-tokens", "3"]
    assert "speculative-config" not in up(hybrid, "--card", "r9700", *ngram).args
    assert "MTP" not in up(model(), "--card", "r9700").err
    assert "MTP" not in up(hybrid, "--card", "r9700", "--no-speculation", "--save", "my.yaml").err
    assert "MTP" not in up("my.yaml", "--card", "r9700").err
    with pytest.raises(SystemExit):
        up(hybrid, "--no-speculation", *ngram)


def test_a_mixed_radeon_host_gives_its_largest_card_and_hides_the_igpu(up, model, host):
    host.radeon_igpu().radeon().radeon("1002:7551", 120001, gib=32)
    folder = model(8)
    assert up(folder).env == {"HIP_VISIBLE_DEVICES": "2"}
    assert up(folder, "--gpus", "2").env == {"HIP_VISIBLE_DEVICES": "2,1"}
    assert up(folder, "--card", "rx-7900-xtx").env == {"HIP_VISIBLE_DEVICES": "1"}
    chosen = up(folder, "--device-ids", "1")
    assert chosen.env == {"HIP_VISIBLE_DEVICES": "1"} and "device-ids" not in chosen.args
    os.environ["HIP_VISIBLE_DEVICES"] = "1,2"
    assert up(folder).args[TENSOR] == 2
    with pytest.raises(AnycardError, match=r"--device-ids is '0'.*1 \(Radeon RX 7900 XTX\)"):
        up(folder, "--device-ids", "0")


def has_image(engine, name, archs, left_out="", source=None):
    labels = {"anycard.archs": archs, "anycard.left-out": left_out}
    labels["anycard.source"] = source or identity.of_this_source()
    engine[f"images/anycard:{name}/json"] = {"Id": name, "Config": {"Labels": labels}}


def test_an_image_that_is_there_is_used_and_never_replaced(up, model, host, engine):
    host.geforce()
    folder = model()
    has_image(engine, "cuda", "sm_86")
    with pytest.raises(AnycardError, match="anycard:cuda was built without sm_120"):
        up(folder)
    has_image(engine, "cuda", "sm_86 sm_120")
    run = up(folder)
    assert run.variables["TARGET"] == "cuda" and "anycard image" not in run.out + run.err
    has_image(engine, "blackwell", "sm_120", source="another")
    run = up(folder)
    assert run.variables["TARGET"] == "blackwell" and "Build the image" not in run.out
    assert "warning: the image anycard:blackwell was built by another version" in run.err


@pytest.mark.parametrize(
    ("fit", "command", "gain"),
    [
        (lambda m: m.geforce("10de:2204"), "anycard image cuda", "would gain nothing"),
        (lambda m: m.geforce(), "anycard image cuda", "`anycard image blackwell` (roughly"),
        (lambda m: m.geforce("10de:2330", bar=128 * GIB), "anycard image cuda", "--archs sm_90"),
        (lambda m: m.radeon(), "anycard image rocm --prebuilt", "would gain nothing"),
        (lambda m: m.arc(), "anycard image xpu", ""),
    ],
)
def test_a_missing_image_is_built_with_no_compile(up, model, host, fit, command, gain):
    fit(host)
    run = up(model())
    assert command in run.out.splitlines()
    assert "compiles nothing" in run.out
    assert gain in run.err


def test_a_compile_starts_only_when_it_is_asked_for(up, model, host):
    host.radeon("1002:7480", 110002, gib=16)
    with pytest.raises(AnycardError, match=r"image rocm --compile --archs gfx1102` \(roughly"):
        up(folder := model())
    host.geforce()
    assert "compiles kernels for sm_120" in up(folder, "--target", "blackwell").out


def test_kernels_that_are_only_ptx_need_a_new_driver(up, model, host, engine):
    host.geforce(version="580.65.06")
    run = up(folder := model())
    assert run.status == 1 and "need R595" in run.err and "TARGET=blackwell" in run.err
    has_image(engine, "cuda", "sm_120", left_out="cuda-marlin-on-blackwell")
    assert up(folder).status == 1
    has_image(engine, "cuda", "sm_120")
    run = up(folder)
    assert run.status == 0 and "R595" not in run.err


def test_a_model_that_cannot_fit_is_refused_with_what_would(up, model, host):
    host.geforce("10de:2204").geforce("10de:2204")
    run = up(folder := model(64))
    assert run.status == 1 and "will not run on 2 x GeForce RTX 3090" in run.out
    assert "sym_int4" in run.out
    assert up(folder, "--quantization", "sym_int4").status == 0
    assert up(folder, "--force").args[TENSOR] == 2


def test_a_fault_of_the_host_stops_it_before_the_download(up, model, host):
    host.geforce(version="570.86.10")
    run = up(model())
    assert run.status == 1 and "needs R580" in run.err


def test_a_card_with_no_driver_is_not_passed_over_for_the_cpu(up, model, host):
    host.pci("10de:2504", "nouveau")
    run = up(model())
    assert run.status == 1 and "held by nouveau" in run.err


def test_an_unlisted_card_is_served_and_can_be_given_its_size(up, model, host):
    host.geforce("10de:2717", bar=16 * GIB)
    guessed, told = up(folder := model()), up(folder, "--card", "sm_89:16")
    assert "taken to have 10 GiB" in guessed.err and guessed.variables["TARGET"] == "cuda"
    assert "sm_89 card of 16 GiB" in told.out and "nothing says" not in told.err


@pytest.mark.parametrize(
    ("name", "index"), [("rtx-5060-ti", 1), ("rtx-5060-ti-16gb", 0), ("sm_120:16", 0)]
)
def test_a_named_size_picks_that_card(up, model, host, name, index):
    host.geforce("10de:2d04", bar=16 * GIB).geforce("10de:2d04", bar=8 * GIB)
    assert up(model(), "--card", name).env["CUDA_VISIBLE_DEVICES"] == str(index)


def test_a_bare_name_still_picks_the_larger_size_where_that_is_the_only_one(host):
    cards = detect.cards(host.geforce("10de:2d04", bar=16 * GIB).geforce().root)
    [device] = devices.usable(cards, "cuda", [catalog.gpu_named("rtx-5060-ti")])
    assert device.product.id == "rtx-5060-ti-16gb"


def test_the_owner_of_a_780m_is_told_why_it_is_not_used(up, model, host):
    host.radeon("1002:15bf", 110003, gib=2)
    on_cpu, refused = up(folder := model()), up(folder, "--target", "rocm")
    assert (on_cpu.variables["TARGET"], refused.status) == ("cpu", 1)
    assert all("but anycard builds no image" in run.err for run in (on_cpu, refused))


def test_only_several_arcs_get_ptrace_host_ipc_and_oneccls_settings(up, model, host):
    host.arc().arc()
    one, two = up(folder := model()), up(folder, "--gpus", "2")
    assert not {"cap_add", "ipc"} & one.service.keys() and "env" not in one.profile
    assert (two.service["cap_add"], two.service["ipc"]) == (["SYS_PTRACE"], "host")
    assert two.service["shm_size"] == 0
    assert two.profile["env"]["CCL_SYCL_ALLREDUCE_SIMPLE_THRESHOLD"] == "4294967296"


def test_several_radeons_get_rccls_settings_unless_the_user_has_chosen(up, model, host, tmp_path):
    host.radeon().radeon()
    run = up(folder := model(), "--gpus", "2")
    assert run.profile["env"] == {"HSA_ENABLE_IPC_MODE_LEGACY": "0", "NCCL_P2P_DISABLE": "1"}
    assert not {"cap_add", "ipc"} & run.service.keys()
    (tmp_path / "p.yaml").write_text(f"model: {folder}\nenv: {{NCCL_P2P_DISABLE: 0}}")
    assert up("p.yaml", "--gpus", "2").profile["env"]["NCCL_P2P_DISABLE"] == "0"


def test_under_selinux_the_users_folders_are_not_relabelled(up, model, engine):
    folder = model()
    assert "security_opt" not in up(folder).service
    engine["info"]["SecurityOptions"] = ["name=seccomp,profile=builtin", "name=selinux"]
    run = up(folder)
    assert run.service["security_opt"] == ["label:disable"]
    assert not any("selinux" in volume["bind"] for volume in run.service["volumes"])


def test_a_second_model_gets_a_free_card_and_port(up, model, host, engine):
    host.geforce().geforce()
    already_up(engine, "first", [0])
    run = up(model())
    assert run.env["CUDA_VISIBLE_DEVICES"] == "1" and run.variables["PORT"] != "8000"


def test_models_share_a_card_only_when_each_has_a_share(up, model, host, engine):
    host.geforce()
    already_up(engine, "first", [0], share=0.5)
    refused = up(folder := model())
    assert refused.status == 1 and "the rest serve first" in refused.err
    assert up(folder, "--gpu-memory-utilization", "0.6").status == 1
    assert up(folder, "--gpu-memory-utilization", "0.45").status == 0


def test_an_up_that_is_still_downloading_holds_its_card_and_port(up, model, host):
    host.geforce().geforce()
    port = free_port()
    with records.claim(
        records.Record("a", "a", "a", True, "127.0.0.1", port, "cuda", [0], 1, "", "/")
    ):
        folder = model()
        assert up(folder).env["CUDA_VISIBLE_DEVICES"] == "1"
        with pytest.raises(AnycardError, match=f"port {port} belongs to a"):
            up(folder, "--port", str(port))
    assert up(folder).env["CUDA_VISIBLE_DEVICES"] == "0"


def test_flags_pass_through_and_win(up, model):
    flags = "--max_model_len=4k --no-enable-prefix-caching --tool-call-parser xlam -q sym_int4"
    args = up(*flags.split(), model(), "--", "--seed", "3").args
    assert (args["max-model-len"], args["enable-prefix-caching"], args["seed"]) == ("4k", False, 3)
    assert (args["tool-call-parser"], args["quantization"]) == ("xlam", "sym_int4")


def test_a_saved_profile_runs_the_same_and_is_never_overwritten(up, model, tmp_path):
    first = up(folder := model(), "--card", "rtx-3090", "--gpus", "2", "--save")
    assert profiles.load(tmp_path / "model.yaml", "cuda").target == "cuda"
    assert up("model.yaml", "--card", "rtx-3090").profile == first.profile
    saved = (tmp_path / "model.yaml").read_text()
    with pytest.raises(AnycardError, match=r"model\.yaml exists"):
        up(folder, "--save")
    assert (tmp_path / "model.yaml").read_text() == saved


def test_secrets_are_passed_on_and_never_written(up, model, tmp_path):
    env = "{HF_TOKEN: hf_one, WANDB_API_KEY: number-two, OMP_NUM_THREADS: 4}"
    (tmp_path / "p.yaml").write_text(f"model: {model()}\nenv: {env}")
    os.environ["VLLM_API_KEY"] = "number-three"
    run = up("p.yaml", "--save", "saved.yaml")
    everything = run.out + run.err + (tmp_path / "saved.yaml").read_text()
    assert not any(secret in everything for secret in ("hf_one", "number-two", "number-three"))
    assert run.profile["env"] == {"OMP_NUM_THREADS": "4"}
    assert run.env == {"HF_TOKEN": None, "WANDB_API_KEY": None}


def test_only_a_flag_opens_the_port_to_the_network(up, model, tmp_path):
    (tmp_path / "p.yaml").write_text(f"model: {model()}\nargs: {{host: 0.0.0.0}}")
    assert "BIND=127.0.0.1 " in up("p.yaml").out
    with pytest.raises(AnycardError, match="with no key, anyone"):
        up("p.yaml", "--host", "0.0.0.0", "--force")
    os.environ["ANYCARD_ALLOW_UNAUTHENTICATED"] = "yes"
    run = up("p.yaml", "--host", "0.0.0.0")
    assert "BIND=0.0.0.0 " in run.out and "Set VLLM_API_KEY" in run.err


def test_a_key_from_a_file_is_mounted_and_not_passed(up, model, tmp_path):
    (tmp_path / "key").write_text("from-a-file\n")
    os.environ["VLLM_API_KEY_FILE"] = "key"
    run = up(model(), "--host", "0.0.0.0")
    assert f"VLLM_API_KEY_FILE={tmp_path}/key " in run.out
    assert "from-a-file" not in run.out + run.err and "anyone" not in run.err


def test_the_files_that_it_names_are_mounted_read_only(up, model, tmp_path):
    weights = Path(model(name="a $b/m"), "model.safetensors")
    weights.rename(tmp_path / "blob")
    weights.symlink_to("../../blob")
    (tmp_path / "lora").mkdir()
    run = up("a $b/m", "--enable-lora", "--lora-modules", "mine=lora")
    mounts = {bind["target"] for bind in run.service["volumes"] if bind.get("read_only")}
    assert mounts == {f"{tmp_path}/{name}" for name in ("a $$b/m", "blob", "lora")}
    assert run.args["lora-modules"] == f"mine={tmp_path}/lora"
    assert (run.args["served-model-name"], run.variables["HF_HUB_OFFLINE"]) == ("a $b/m", "1")
    assert "HF_HUB_OFFLINE" not in up("a $b/m", "--tokenizer", "org/other").variables


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--max-modl-len 5", "Did you mean 'max-model-len'"),
        ("--api-key abc", "VLLM_API_KEY"),
        ("--target rocm", "no AMD card"),
        ("--gpus 2", "take 2 cards, and there are 1"),
        ("--native --target xpu", "both cpu and xpu"),
        ("--uds /tmp/s", "plain HTTP"),
        ("--host my.name", "Use an address"),
        ("--port 99999", "not a port"),
    ],
)
def test_an_unusable_call(up, model, host, flags, said):
    host.arc()
    with pytest.raises(AnycardError, match=said):
        up(model(), *flags.split())


def read_only(ran):
    volumes = ran.service["volumes"]
    return {one["target"]: one["source"] for one in volumes if one.get("read_only")}


def test_every_part_of_a_gguf_model_is_mounted(up, tmp_path):
    chat = {"tokenizer.chat_template": TEMPLATE}
    first = gguf_files.hollow(tmp_path / "m/Qwen3-Q4_K_M.gguf", "qwen3", parts=2, metadata=chat)
    second = first.with_name("Qwen3-Q4_K_M-00002-of-00002.gguf")
    second.symlink_to(second.rename(tmp_path / "blob"))
    ran = up(f"m/{second.name}", "--card", "rtx-3090")
    assert read_only(ran) == {str(first): str(first), str(second): str(tmp_path / "blob")}
    assert (ran.profile["model"], ran.args["served-model-name"]) == (
        str(first),
        f"m/{second.name}",
    )
    assert (ran.args["tool-call-parser"], ran.args["reasoning-parser"]) == ("hermes", "qwen3")
    assert "servers/qwen3-q4-k-m/" in ran.line


def test_an_ollama_model_is_mounted_as_its_blob_and_saved_by_its_name(up, tmp_path):
    os.environ["OLLAMA_MODELS"] = str(store := tmp_path / "ollama")
    weights = gguf_files.hollow(tmp_path / "m.gguf").read_bytes()
    blob = gguf_stores.pull(store, "registry.ollama.ai/library/qwen3/8b", model=weights)
    ran = up("qwen3:8b", "--card", "rtx-3090", "--save")
    assert (ran.profile["model"], read_only(ran)) == (str(blob), {str(blob): str(blob)})
    assert ran.args["served-model-name"] == "qwen3:8b"
    assert profiles.load(tmp_path / "qwen3-8b.yaml", "cuda").model == "ollama://qwen3:8b"
    assert up("qwen3-8b.yaml", "--card", "rtx-3090").profile == ran.profile


def test_a_gguf_of_another_architecture_gets_a_no(up, tmp_path):
    ran = up(str(gguf_files.hollow(tmp_path / "m.gguf", "rwkv7")), "--card", "rtx-3090")
    assert (ran.status, ran.out[:4], "'rwkv7'" in ran.out) == (1, "No: ", True)


def downloaded(name):
    """A release of the catalogue in a folder of its hub name, which `up` reads instead of the hub."""
    found = catalogue.named(name).checkpoint()
    folder = hollow.save(Path(name), found.config, found.headers)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(TEMPLATE)


@pytest.mark.parametrize(
    ("cards", "use"),
    [
        ("rx-7700-xt", "vision"),
        ("arc-b570,arc-b570,arc-b570", "coding"),
        ("rtx-3060-12gb,rtx-4080", "chat"),
        ("sm_86:10", "chat"),
    ],
)
def test_a_command_that_pick_prints_works_as_it_is(up, cards, use, monkeypatch):
    monkeypatch.setattr(ranking, "MODELS_FOR_ONE_USE", 1)
    [choice] = ranking.pick(catalog.gpus_named([cards]), use, name_cards=True).choices
    downloaded(choice.model)
    run = up(*shlex.split(choice.command)[2:])
    assert (run.status, run.out[:4]) == (0, "Yes:")
    assert int(run.args.get(TENSOR, 1)) * int(run.args.get(PIPELINE, 1)) == len(cards.split(","))
    assert use != "vision" or run.args["language-model-only"] is False


@pytest.fixture
def default_model(model, monkeypatch, tmp_path):
    """The default profile's model is a folder, so that the hub is not asked."""
    (tmp_path / f"{profiles.DEFAULT}.yaml").write_text(f"model: {model(name='Small')}")
    monkeypatch.setitem(os.environ, "ANYCARD_PROFILES", str(tmp_path))


@pytest.fixture
def type_in(monkeypatch):
    """Puts the user at a terminal, and types there."""
    keyboard, terminal = pty.openpty()
    with os.fdopen(terminal) as stdin:

        def type_in(text):
            monkeypatch.setattr(sys, "stdin", stdin)
            monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
            os.write(keyboard, text)

        yield type_in
    os.close(keyboard)


def test_with_no_model_a_script_gets_the_choices_and_the_default(up, host, default_model):
    assert "Best for" not in up().err
    host.arc("8086:e20b")
    run = up()
    assert run.profile["model"].endswith("/Small")
    assert "On Arc B580:" in run.err and "\n  anycard up " in run.err
    assert "Best for" not in run.out + up(profiles.DEFAULT).err


def test_with_no_model_a_terminal_gets_a_menu(up, host, default_model, type_in):
    host.arc("8086:e20b")
    second = ranking.pick([catalog.gpu_named("arc-b580")]).choices[1]
    downloaded(second.model)
    type_in(b"\n99\n\xff\n 2 \n")
    run = up("--seed", "7")
    assert run.err.count("Start which?") == 4
    assert (run.profile["model"].endswith(second.model), run.args["seed"]) == (True, 7)
    type_in(b"0\n")
    assert up().profile["model"].endswith("/Small")
    type_in(b"\x04")
    with pytest.raises(AnycardError, match="no model was chosen"):
        up()
