"""`list` and `rm` on a cache of our own, with real processes as the models' users."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import _shared_blobs

from anycard import cli
from anycard.serve.servers import native, records
from support import gguf_stores
from support.http import local_server
from support.hub_caches import CONFIG, MODEL, gguf, private_places, process, store, tree

NAME, QUANTS = "org/Some-Model", "org/Other-GGUF"
RECORD = records.Record("mine", NAME, NAME, True, "127.0.0.1", 1, "cpu", [], 1.0, "", "/")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    cache = private_places(monkeypatch, tmp_path)
    store(cache, NAME, MODEL)
    files = {f"Other-{tag}.gguf": gguf(tag) for tag in ("Q4_K_M", "Q8_0")}
    store(cache, QUANTS, files | {"mmproj-F16.gguf": gguf("projector")})
    return cache


@pytest.fixture
def anycard(cache, capsys):
    def run(*words):
        status = cli.main(list(map(str, words)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def listed(anycard):
    def rows(*words):
        return {
            row["name"]: row for row in json.loads(anycard("list", "--json", *words).out)["models"]
        }

    return rows


@pytest.fixture
def refused(anycard, tmp_path):
    """Runs `rm`, which must change nothing, and returns its one line."""

    def run(*words, status=2):
        before = tree(tmp_path)
        done = anycard("rm", *words)
        assert (done.status, done.out, done.err.count("\n")) == (status, "", 1), done
        assert tree(tmp_path) == before
        return done.err

    return run


def weights(cache):
    return next(cache.glob("models--org--Some-Model/snapshots/*/model.safetensors"))


def test_the_table(anycard, cache, tmp_path):
    gguf_stores.pull(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/8b", model=gguf("q"))
    awq = json.dumps({"quantization_config": {"quant_method": "awq"}}).encode()
    snapshot = store(cache, "org/awq", MODEL | {"config.json": awq})
    for file in snapshot.iterdir():
        os.utime(file, (0, file.stat().st_mtime - 3 * 86_400 - 60))
    store(cache, "org/half", {"config.json": CONFIG, "model-00001-of-00002.safetensors": b"1"})
    store(cache, "org/tokenizer", {"tokenizer.json": b"{}"})
    assert [" ".join(line.split()) for line in anycard("list").out.splitlines()] == [
        "NAME FORMAT SIZE MODIFIED STATE",
        "ollama://qwen3:8b GGUF 0 MiB just now -",
        "org/awq awq 0 MiB 3 days ago -",
        "org/half - 0 MiB just now partial",
        "org/Other-GGUF:Q4_K_M GGUF Q4_K_M 0 MiB just now -",
        "org/Other-GGUF:Q8_0 GGUF Q8_0 0 MiB just now -",
        "org/Some-Model BF16 0 MiB just now -",
    ]


def test_what_is_no_model_shows_only_with_all_and_goes_only_by_its_full_name(
    anycard, listed, refused, cache
):
    store(cache, "org/lora", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"1"})
    assert listed("lora") == {}
    assert listed("LORA", "--all")["org/lora"]["state"] == "other"
    assert "no model called" in refused("lora")
    assert anycard("rm", "org/lora").status == 0
    assert not (cache / "models--org--lora").exists()


def test_a_model_goes_with_every_revision_and_its_unfinished_files(anycard, listed, cache):
    snapshot = store(cache, NAME, MODEL | {"model.safetensors": b"x" * (3 << 20)}, "d" * 40)
    (snapshot.parents[1] / "blobs/ab.12345678.incomplete").write_bytes(b"x" * (2 << 20))
    row = listed()[NAME]
    assert (row["state"], row["partial_bytes"]) == ("complete", 2 << 20)
    assert row["size_bytes"] == (5 << 20) + sum(map(len, MODEL.values()))
    assert anycard("rm", "some_model").out == f"Removed {NAME}, which freed 5 MiB.\n"
    assert [path.name for path in cache.iterdir()] == ["models--org--Other-GGUF"]


def test_one_quant_goes_and_the_cache_stays_sound(anycard, listed, cache):
    store(cache, QUANTS, {"Other-Q8_0.gguf": gguf("Q8_0")}, "d" * 40)
    assert anycard("rm", "other-gguf:q8_0").status == 0
    assert list(listed()) == [f"{QUANTS}:Q4_K_M", NAME]
    assert len(list(cache.glob("*GGUF/blobs/*"))) == 2
    assert huggingface_hub.scan_cache_dir(cache).warnings == []
    assert anycard("rm", QUANTS).status == 0  # The projector goes with the last quant.
    assert not list(cache.glob("*GGUF"))


def test_a_blob_that_another_quant_links_to_stays(anycard, listed, cache):
    store(cache, QUANTS, {"Other-Q4_K_S.gguf": gguf("Q4_K_M")})
    assert anycard("rm", f"{QUANTS}:Q4_K_S").status == 0
    assert listed()[f"{QUANTS}:Q4_K_M"]["state"] == "complete"


def test_a_blob_that_repositories_share_goes_with_the_last_of_them(anycard, listed, cache):
    data = b"x" * (2 << 20)
    for name in ("org/one", "org/two"):
        blob = (
            store(cache, name, MODEL | {"model.safetensors": data}) / "model.safetensors"
        ).resolve()
        assert _shared_blobs.publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash="a" * 64, cache_dir=cache, expected_size=len(data)
        )
    assert "freed 0 MiB" in anycard("rm", "org/one").out
    assert listed()["org/two"]["state"] == "complete"
    assert "freed 2 MiB" in anycard("rm", "org/two").out


def test_a_quant_beside_safetensors_and_an_unlisted_file_are_not_taken_along(
    anycard, listed, cache
):
    store(cache, NAME, {"Some-Q4_0.gguf": gguf("4"), "Some-lora-F16.gguf": gguf("lora")})
    assert anycard("rm", NAME).status == 0
    assert anycard("rm", f"{NAME}:Q4_0").status == 0
    assert [file.name for file in cache.glob("*Some*/snapshots/*/*")] == ["Some-lora-F16.gguf"]


def test_an_ambiguous_or_unknown_name_removes_nothing(anycard, listed, refused, cache):
    store(cache, "else/Some-Model", MODEL)
    assert f"else/Some-Model or {NAME}" in refused("some-model", "--all")
    assert "add --all" in refused(QUANTS)
    assert f"Did you mean '{NAME}'" in refused(f"{QUANTS}:Q8_0", "org/Some-Modle")
    assert "no model called ''" in refused("")
    assert "anycard rm HuggingFaceTB/SmolLM2-360M-Instruct" in refused("smollm2-360m")
    assert anycard("rm", QUANTS, f"{QUANTS}:Q8_0", "--all").status == 0
    assert list(listed()) == ["else/Some-Model", NAME]


def test_what_is_not_ours_is_never_removed(anycard, refused, cache, tmp_path):
    gguf_stores.pull(tmp_path / "ollama", "registry.ollama.ai/library/qwen3/8b", model=gguf("q"))
    assert "Run `ollama rm qwen3:8b`" in refused("qwen3")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/Mine-Q4_0.gguf").write_bytes(gguf("mine"))
    for path in ("mine", "./mine/Mine-Q4_0.gguf", tmp_path, ".", ".."):
        assert "delete it yourself" in refused(path)
    assert f"`anycard rm {NAME}`" in refused(weights(cache).parent)
    moved = (cache / "models--org--Some-Model").rename(tmp_path / "moved")
    (cache / "models--org--Some-Model").symlink_to(moved)
    assert f"a link to your own {moved}" in refused(NAME)


def test_a_link_from_the_cache_to_the_users_file_goes_and_the_file_stays(anycard, cache, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/Other-Q5_0.gguf").write_bytes(gguf("5"))
    (tmp_path / "own.gguf").write_bytes(gguf("6"))
    [snapshot] = cache.glob("*GGUF/snapshots/*")
    (snapshot / "Other-Q6_K.gguf").symlink_to(tmp_path / "own.gguf")
    snapshot.with_name("linked").symlink_to(tmp_path / "mine")
    assert anycard("rm", f"{QUANTS}:Q6_K").status == 0
    assert "your own" in anycard("rm", f"{QUANTS}:Q5_0").err
    assert (tmp_path / "own.gguf").exists() and (tmp_path / "mine/Other-Q5_0.gguf").exists()


def test_a_model_that_is_starting_or_served_stays(anycard, listed, refused):
    with records.claim(RECORD):
        assert "Run `anycard down mine` first" in refused(f"{QUANTS}:Q8_0", NAME, status=1)
    native.Native(RECORD).adopt()
    assert listed()[NAME]["used_by"] == ["mine"]
    assert "in use by mine" in anycard("list").out
    assert anycard("rm", f"{QUANTS}:Q8_0").status == 0
    (records.folder("mine") / "process").write_text("ended")
    assert anycard("rm", NAME).status == 0


@pytest.mark.parametrize(
    "words",
    [
        ["/opt/bin/vllm", "serve", NAME],
        ["-m", "vllm.entrypoints.openai.api_server", f"--model={NAME.lower()}"],
        ["vllm", "serve", "x/y", "--speculative-config", json.dumps({"model": NAME})],
        ["vllm", "serve", "SNAPSHOT"],
        ["-m", "anycard", "serve", "--port", "8001", "mine.yaml"],
        ["-m", "anycard", "pull", NAME],
    ],
)
def test_a_server_with_no_record_is_found_by_its_command_line(anycard, refused, cache, words):
    (cache.parents[1] / "mine.yaml").write_text(f"model: {NAME}\n")
    snapshot = str(weights(cache).parent)
    with process(*(word.replace("SNAPSHOT", snapshot) for word in words)) as server:
        assert f"in use by process {server.pid}" in refused(NAME, status=1)
        assert anycard("rm", QUANTS, "--all").status == 0
        assert anycard("rm", NAME, "--force").status == 0


@pytest.mark.parametrize(
    "use",
    [
        "file = open({!r})",
        "import ctypes, os; fd = os.open({!r}, 0); ctypes.CDLL(None).mmap(0, 8, 1, 1, fd, 0); os.close(fd)",
    ],
)
def test_any_process_that_has_the_weights_open_or_mapped_counts(refused, cache, use):
    with process(code=use.format(str(weights(cache)))) as reader:
        assert f"in use by process {reader.pid}" in refused(NAME, status=1)


def test_clients_and_servers_on_another_cache_do_not_count(anycard, tmp_path):
    elsewhere = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    with (
        process("vllm", "serve", NAME, env=elsewhere),
        process("vllm", "bench", "serve", "--model", NAME),
        process("-m", "anycard", "chat", NAME),
        process("-m", "anycard", "router", NAME),
    ):
        assert anycard("rm", NAME).status == 0


@contextmanager
def router(models, key):
    class Router(BaseHTTPRequestHandler):
        def do_GET(self):
            is_let_in = self.headers.get("Authorization") == f"Bearer {key}"
            self.send_response(200 if is_let_in and self.path == "/router/status" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"models": models}).encode())

    with local_server(Router) as url:
        port = int(url.rpartition(":")[2])
        native.Native(replace(RECORD, model="", port=port, is_router=True)).adopt()
        yield


@pytest.mark.parametrize("state", ["loading", "loaded", "asleep", "unloading"])
def test_a_router_holds_only_what_it_has_loaded(anycard, refused, cache, monkeypatch, state):
    in_container = f"/models/hub/{weights(cache).parent.relative_to(cache)}"
    models = [
        {"name": "a-profile", "state": state, "path": in_container},
        {"name": f"{QUANTS}:Q8_0", "state": "unloaded", "path": None},
    ]
    with router(models, "sesame"):
        assert "Set VLLM_API_KEY" in refused(f"{QUANTS}:Q8_0", status=1)
        monkeypatch.setenv("VLLM_API_KEY", "sesame")
        assert "in use by mine" in refused(NAME, status=1)
        assert anycard("rm", f"{QUANTS}:Q8_0").status == 0
