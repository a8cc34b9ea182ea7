"""Which models count as being on this machine, and what a typed name means."""

import json
import os
from types import SimpleNamespace

import pytest

from anycard.checkpoint import library
from support import gguf_files, gguf_stores
from support.hub_caches import COMMIT, CONFIG, MODEL, gguf, private_places, store

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
TEXTS = {"config.json": CONFIG, "tokenizer.json": b"{}"}
DENSE = json.dumps([{"path": "2_Dense"}]).encode()


def index(*files):
    text = json.dumps({"weight_map": dict(enumerate(files))})
    return {"model.safetensors.index.json": text.encode()}


def weights(*files):
    return {file: file.encode() for file in files}


@pytest.fixture
def cache(monkeypatch, tmp_path):
    return private_places(monkeypatch, tmp_path)


def names():
    return [entry.name for entry in library.entries()]


def test_with_no_cache_and_no_store_there_are_no_models(cache):
    assert library.entries() == []


@pytest.mark.parametrize(
    "files",
    [
        MODEL,
        TEXTS | weights(*SHARDS) | index(*SHARDS),
        TEXTS | weights(*SHARDS),
        TEXTS | weights("pytorch_model.bin"),
        {"config.json": CONFIG} | weights("model.safetensors", "qwen.tiktoken"),
        {"params.json": b"{}"}
        | weights("tekken.json", "consolidated.safetensors")
        | index(*SHARDS),
        MODEL | {"modules.json": DENSE} | weights("2_Dense/model.safetensors"),
    ],
)
def test_a_whole_model_is_listed_even_with_no_ref(cache, files):
    snapshot = store(cache, "org/name", files, ref=None)
    [entry] = library.entries()
    assert (entry.name, entry.path, entry.revision) == ("org/name", snapshot, COMMIT)
    assert (entry.origin, entry.size_bytes) == ("hub", sum(map(len, files.values())))


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": CONFIG},
        TEXTS,
        {"config.json": CONFIG} | weights("model.safetensors"),
        TEXTS | weights("adapter_config.json", "adapter_model.safetensors"),
        TEXTS | weights(SHARDS[0]),
        TEXTS | weights(*SHARDS) | index(*SHARDS, "mtp.safetensors"),
        TEXTS | weights(*SHARDS) | {"model.safetensors.index.json": b"{"},
        TEXTS | weights("pytorch_model-00001-of-00002.bin"),
        MODEL | {"model.safetensors": b""},
        MODEL | {"config.json": b"<html>"},
        MODEL | {"modules.json": DENSE},
        {"Name-Q8_0-00001-of-00002.gguf": gguf("part")},
        {"Name-Q8_0.gguf": b"<html>"},
        {"mmproj-F16.gguf": gguf("projector")},
    ],
)
def test_what_would_not_serve_offline_is_left_out(cache, files):
    store(cache, "org/name", files)
    assert names() == []


def test_a_gguf_adapter_is_left_out(cache, tmp_path):
    keys = {"general.architecture": "llama", "general.type": "adapter"}
    gguf_files.write(tmp_path / "one.gguf", keys, {})
    gguf_files.write(tmp_path / "two.gguf", keys | {"general.type": "model"}, {})
    for name in ("one", "two"):
        store(cache, f"org/{name}", {"Name-F16.gguf": (tmp_path / f"{name}.gguf").read_bytes()})
    assert names() == ["org/two:F16"]


def test_damage_and_litter_hide_no_other_model(cache):
    store(cache, "org/good", MODEL)
    store(cache, "org/data", MODEL, kind="datasets")
    snapshot = store(cache, "org/lost-blob", MODEL)
    (snapshot / "model.safetensors").resolve().unlink()
    (snapshot / "loop").symlink_to("loop")
    (cache / "models--org--empty").mkdir()
    (cache / "models--org--file").touch()
    (cache / "models--org--good/snapshots/.DS_Store").touch()
    assert names() == ["org/good"]


def test_main_wins_unless_its_download_is_unfinished(cache):
    main = store(cache, "org/name", MODEL)
    other = store(cache, "org/name", MODEL, "d" * 40, ref="other")
    os.utime(main, (1, 1))
    assert library.entries()[0].path == main
    store(cache, "org/name", TEXTS, "e" * 40)
    assert library.entries()[0].path == other


def test_each_quant_is_an_entry_whichever_snapshot_holds_it(cache):
    parts = {f"Q8_0/Name-Q8_0-0000{n}-of-00002.gguf": gguf(str(n)) for n in (1, 2)}
    old = store(cache, "org/name-GGUF", parts | {"config.json": CONFIG})
    new = store(cache, "org/name-GGUF", {"Name-Q4_K_M.gguf": gguf("4")}, "d" * 40)
    assert [(entry.name, entry.path, entry.size_bytes) for entry in library.entries()] == [
        ("org/name-GGUF:Q4_K_M", new / "Name-Q4_K_M.gguf", 104),
        ("org/name-GGUF:Q8_0", old / next(iter(parts)), 208),
    ]


def test_the_models_of_ollama_that_we_can_serve(cache, tmp_path):
    ollama, shelf = tmp_path / "ollama", "registry.ollama.ai/library"
    blob = gguf_stores.pull(ollama, f"{shelf}/qwen3/8b", model=gguf("qwen"))
    gguf_stores.pull(ollama, f"{shelf}/tuned/latest", model=gguf("base"), adapter=b"lora")
    gguf_stores.pull(ollama, f"{shelf}/gone/latest", model=gguf("gone")).unlink()
    (ollama / "manifests" / shelf / "qwen3/damaged").write_text("{")
    [entry] = library.entries()
    assert (entry.name, entry.path, entry.origin) == ("ollama://qwen3:8b", blob, "ollama")


KNOWN = [
    "Qwen/Qwen3-8B",
    "unsloth/Qwen3-8B",
    "org/Name-GGUF:Q4_K_M",
    "org/Name-GGUF:Q8_0",
    "org/a_b",
    "org/a-b",
    "ollama://qwen3:8b",
    "ollama://qwen3:latest",
    "ollama://gemma3:4b",
    "ollama://hf.co/org/Other-GGUF:Q4_0",
]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((name, [name]) for name in KNOWN),
        (" qwen/qwen3_8b/\r\n", KNOWN[:1]),
        ("Qwen/Qwen3-8B:latest", KNOWN[:1]),
        ("https://huggingface.co/Qwen/Qwen3-8B", KNOWN[:1]),
        ("qwen3-8b", KNOWN[:2]),
        ("name-gguf:q4-k-m", KNOWN[2:3]),
        ("hf.co/org/Name-GGUF:Q8_0", KNOWN[3:4]),
        ("org/name-gguf", KNOWN[2:4]),
        ("name_gguf:latest", KNOWN[2:4]),
        ("ORG/A_B", ["org/a_b"]),
        ("QWEN3:8B", ["ollama://qwen3:8b"]),
        ("qwen3", ["ollama://qwen3:latest"]),
        ("library/gemma3", ["ollama://gemma3:4b"]),
        ("other-gguf", KNOWN[-1:]),
        *((name, []) for name in ("", "/", "qwen", "gemma3:27b", "other/Qwen3-8B", "../a-b")),
        ("ollama://qwen3-8b", []),
    ],
)
def test_what_a_name_means(typed, meant):
    known = [SimpleNamespace(name=name) for name in KNOWN]
    assert [entry.name for entry in library.matching(typed, known)] == meant
