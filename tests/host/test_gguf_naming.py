"""Which file a GGUF model's name leads to, on this machine and in Ollama's store."""

import json
import subprocess

import pytest

from anycard import api
from anycard.bench import traffic
from anycard.checkpoint.gguf import naming, ollama, quants
from anycard.errors import AnycardError
from anycard.serve import source
from support import gguf_files, gguf_stores

LIBRARY = "registry.ollama.ai/library"
REPOSITORY = {
    "README.md": 1,
    "imatrix_unsloth.gguf": 2,
    "mmproj-F16.gguf": 3,
    "MTP/mtp-Name-Q8_0.gguf": 4,
    "Name-Q2_K.gguf": 20,
    "Name-Q2_K_L.gguf": 21,
    "Name.i1-IQ3_XXS.gguf": 30,
    "Name-Q4_K_S.gguf": 40,
    "Name-Q4_K_M.gguf": 41,
    "Name-UD-Q4_K_M.gguf": 42,
    "Name-UD-Q4_K_XL.gguf": 43,
    "Name-Q5_0-imatrix.gguf": 50,
    "Name-Q5_0.gguf": 51,
    "Q8_0/Name-00001-of-00002.gguf": 40,
    "Q8_0/Name-00002-of-00002.gguf": 40,
    "Name-BF16.gguf": 160,
    "name_fp16.GGUF": 161,
    "name_fp16-00001-of-00002.gguf": 81,
    "name_fp16-00002-of-00002.gguf": 81,
}


def local_file(name):
    """The model's first file, as `serve` gets it. None if the name is not GGUF."""
    source = naming.find(name, None)
    return naming.fetch(source) if source else None


@pytest.fixture(autouse=True)
def store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS", raising=False)
    monkeypatch.setattr(ollama, "SERVICE_STORE", tmp_path / "service")
    return tmp_path / ".ollama/models"


@pytest.fixture
def weights(tmp_path):
    return gguf_files.hollow(tmp_path / "made/model.gguf").read_bytes()


def refusal(name):
    with pytest.raises(AnycardError) as raised:
        api.check(name, "r9700")
    return str(raised.value)


def test_only_models_are_listed_as_quants_and_each_only_once():
    assert [(one.tag, one.bytes) for one in quants.among(REPOSITORY)] == [
        *[("Q2_K", 20), ("Q2_K_L", 21), ("I1-IQ3_XXS", 30), ("Q4_K_S", 40), ("Q4_K_M", 41)],
        *[("UD-Q4_K_M", 42), ("UD-Q4_K_XL", 43), ("Name-Q5_0-imatrix.gguf", 50)],
        *[("Name-Q5_0.gguf", 51), ("Q8_0", 80), ("BF16", 160), ("FP16", 161)],
    ]
    for one in quants.among(REPOSITORY):
        assert quants.tagged(REPOSITORY, one.tag, "org/name") == one
    assert len(quants.among({"Name-MTP-Q4_0.gguf": 1, "Name-MTP-Q8_0.gguf": 2})) == 2


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("q4_k_m", "Name-Q4_K_M.gguf"),
        ("Q4_K_XL", "Name-UD-Q4_K_XL.gguf"),
        ("Q2_K", "Name-Q2_K.gguf"),
        ("iq3_xxs", "Name.i1-IQ3_XXS.gguf"),
        ("F16", "name_fp16.GGUF"),
        ("name-q5_0", "Name-Q5_0.gguf"),
        ("Name-00002-of-00002.gguf", "Q8_0/Name-00001-of-00002.gguf"),
    ],
)
def test_a_tag_names_one_quant(tag, file):
    assert quants.tagged(REPOSITORY, tag, "org/name").files[0] == file


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        ("Q4_K", "has no quant 'Q4_K'. Use one of these tags: Q2_K, Q2_K_L, "),
        ("Q5_0", "names 2 quants .* Name-Q5_0-imatrix.gguf, Name-Q5_0.gguf"),
    ],
)
def test_a_wrong_tag_lists_the_right_ones(tag, said):
    with pytest.raises(AnycardError, match=said):
        quants.tagged(REPOSITORY, tag, "org/name")


def test_a_file_is_found_however_it_is_named(tmp_path):
    file = gguf_files.hollow(tmp_path / "a: b/Model.GGUF")
    blob = gguf_files.hollow(tmp_path / "blobs/sha256-1")
    first = gguf_files.hollow(tmp_path / "split/m.gguf", parts=3)
    (tmp_path / "link.gguf").symlink_to("split/m-00003-of-00003.gguf")
    meanings = {
        "~/a: b/Model.GGUF": file,
        "a: b": file,
        "blobs/sha256-1": blob,
        "split/m-00002-of-00003.gguf": first,
        "link.gguf": first,
        "split/": first,
    }
    for name, meant in meanings.items():
        assert local_file(name).resolve() == meant
        assert source.load(name, "cpu").model == name
        found = api.check(name, "r9700")
        assert (found.answer, list(found.quants)) == ("yes", [])
        parts = first.parent.iterdir() if meant == first else [meant]
        assert found.download_bytes == sum(part.stat().st_size for part in parts)
        assert not {"tokenizer-missing", "chat-template-missing"} & {f.code for f in found.findings}
    with pytest.raises(AnycardError, match="is a GGUF model, not a profile"):
        api.profile(file)


def test_a_folder_takes_a_tag_and_its_safetensors_come_first(tmp_path):
    snapshot = tmp_path / "models--org--name/snapshots/abc"
    gguf_files.hollow(snapshot / "m-Q4_K_M.gguf")
    split = gguf_files.hollow(snapshot / "Q8_0/m-Q8_0.gguf", kind="Q8_0", parts=2)
    (snapshot / "config.json").write_text("{}")
    assert local_file(f"{tmp_path}/models--org--name:q8_0") == split
    with pytest.raises(AnycardError, match=r"holds 2 quants: Q4_K_M, Q8_0\. Name one, as in"):
        local_file(str(snapshot))
    assert api.check(snapshot, "r9700").model == str(split)
    (snapshot / "model.safetensors").touch()
    assert local_file(str(snapshot)) is None
    assert local_file(f"{snapshot}:Q8_0") == split


def test_bad_files_get_one_line(tmp_path, weights):
    gguf_files.hollow(tmp_path / "two/llama-Q4_0.gguf")
    gguf_files.hollow(tmp_path / "two/qwen-Q8_0.gguf")
    gguf_files.hollow(tmp_path / "part/m.gguf", parts=2).unlink()
    gguf_files.hollow(tmp_path / "eyes/mmproj-F16.gguf", "clip")
    (tmp_path / "cut.gguf").write_bytes(weights[:-1000])
    (tmp_path / "gone.gguf").symlink_to("nowhere")
    assert "holds several models: llama-Q4_0.gguf, qwen-Q8_0.gguf" in refusal("two")
    assert "m-00001-of-00002.gguf, one of the model's 2 parts, is missing" in refusal("part")
    assert "holds no language model" in refusal("eyes")
    assert "takes no tag" in refusal("cut.gguf:Q4_K_M")
    assert "is cut short" in refusal("cut.gguf")
    assert "a link to a file that is gone" in refusal("gone.gguf")
    assert "the GGUF file two/typo.gguf is not there" in refusal("two/typo.gguf")


@pytest.mark.parametrize(
    ("made", "code"),
    [
        ({"architecture": "rwkv7"}, "unsupported-architecture"),
        ({"types": {"ffn_up": 34}}, "unknown-quantization"),
    ],
)
def test_what_the_engine_does_not_read_gets_a_no(tmp_path, made, code):
    found = api.check(gguf_files.hollow(tmp_path / "m.gguf", **made), "r9700").as_json()
    assert (found["ok"], found["answer"], found["findings"][0]["code"]) == (False, "no", code)


@pytest.mark.parametrize(
    ("path", "names"),
    [
        (f"{LIBRARY}/llama3.2/latest", ["llama3.2", "Llama3.2:latest", "ollama://llama3.2"]),
        (
            f"{LIBRARY}/qwen3/8b-q4_K_M",
            ["qwen3:8b-q4_k_m", "https://ollama.com/library/qwen3:8b-q4_K_M"],
        ),
        ("registry.ollama.ai/user/model/tag", ["user/model:tag"]),
        (
            "hf.co/org/name-GGUF/Q4_K_M",
            ["hf.co/org/name-GGUF:Q4_K_M", "huggingface.co/org/name-GGUF:q4_k_m"],
        ),
        ("localhost:5000/team/model/v1", ["localhost:5000/team/model:v1"]),
    ],
)
def test_ollamas_names_lead_to_its_blob(store, weights, path, names):
    blob = gguf_stores.pull(store, path, model=weights, license=b"text")
    for name in names:
        found = naming.evident(name, None)
        assert naming.fetch(found) == local_file(found.name) == blob


def test_ollamas_stores_are_searched_in_order(store, tmp_path, monkeypatch):
    def pull(where):
        return gguf_stores.pull(where, f"{LIBRARY}/m/1b", model=where.name.encode())

    assert pull(tmp_path / "service") == local_file("m:1b")
    assert pull(store) == local_file("m:1b")
    monkeypatch.setenv("OLLAMA_MODELS", "~/disk")
    assert "Ollama has no model m:1b in" in refusal("m:1b")
    assert pull(tmp_path / "disk") == local_file("m:1b")
    assert "Name one that it has (m:1b)" in refusal("m")


def test_bench_finds_the_weights_by_the_same_names(store, weights):
    gguf_stores.pull(store, f"{LIBRARY}/m/1b", model=weights)
    [step_bytes] = {traffic.of(name).step_bytes for name in ("made", "m:1b", "ollama://m:1b")}
    assert 0.9 * len(weights) < step_bytes < len(weights)  # Only a row of the embedding is read.


def test_a_manifest_list_in_the_newer_tree_wins(store, weights):
    gguf_stores.pull(store, f"{LIBRARY}/m/latest", model=b"older")
    built = gguf_stores.manifest(store, model=weights)
    builds = [
        {"runner": "mlx", "digest": "sha256:" + "0" * 64},
        {"runner": "llamacpp", "digest": gguf_stores.blob(store, json.dumps(built).encode())},
    ]
    digest = gguf_stores.blob(store, json.dumps({"manifests": builds}).encode())
    link = store / "manifests-v2/ollama.com/library/m/latest"
    link.parent.mkdir(parents=True)
    link.symlink_to(store / "blobs" / digest.replace(":", "-"))
    assert local_file("m").read_bytes() == weights


def test_older_meanings_of_a_name_win_over_ollamas(store, weights, tmp_path):
    for name in ("gpt2", "smollm2-360m", "mine"):
        gguf_stores.pull(store, f"{LIBRARY}/{name}/latest", model=weights)
        assert naming.evident(f"ollama://{name}", None)
    gguf_stores.pull(store, "registry.ollama.ai/org/name/latest", model=weights)
    (tmp_path / "mine").mkdir()
    assert [naming.evident(name, None) for name in ("gpt2", "mine", "org/name")] == [None] * 3
    assert source.load("smollm2-360m", "cpu").model.startswith("HuggingFaceTB/")


def test_ollamas_own_layers_are_reported_or_refused(store, weights):
    gguf_stores.pull(store, f"{LIBRARY}/m/pirate", model=weights, system=b"Arr", params=b"{}")
    gguf_stores.pull(store, f"{LIBRARY}/m/tuned", model=weights, adapter=b"GGUF")
    gguf_stores.pull(store, f"{LIBRARY}/m/mlx", tensor=b"safetensors")
    pirate, tuned, mlx = (api.check(f"m:{tag}", "r9700") for tag in ("pirate", "tuned", "mlx"))
    [warning] = [finding for finding in pirate.findings if finding.code == "ollama-layers"]
    assert (pirate.ok, pirate.model, warning.severity) == (True, "ollama://m:pirate", "warning")
    assert "not applied (system prompt, parameters)" in warning.message
    assert (tuned.answer, mlx.answer) == ("no", "no")
    assert "has a LoRA adapter" in tuned.findings[0].message
    with pytest.raises(AnycardError, match="has a LoRA adapter"):
        local_file("m:tuned")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"layers": 3}',
        '{"manifests": [1]}',
        json.dumps({"layers": [{"mediaType": f"{gguf_stores.LAYER}model", "digest": "md5:1"}]}),
    ],
)
def test_a_damaged_manifest_gets_one_line(store, weights, text):
    blob = gguf_stores.pull(store, f"{LIBRARY}/m/1b", model=weights)
    blob.unlink()
    assert f"cannot find {blob}" in refusal("m:1b")
    (store / "manifests" / LIBRARY / "m/1b").write_text(text)
    assert refusal("m:1b").endswith("Run `ollama pull m:1b` again.")


@pytest.mark.parametrize("endings", [(".part1of2", ".part2of2"), ("-split-a", "-split-b")])
def test_a_file_in_pieces_is_refused_with_the_command_that_joins_them(tmp_path, endings):
    data = gguf_files.hollow(tmp_path / "whole.gguf").read_bytes()
    folder = tmp_path / "pieces"
    folder.mkdir()
    pieces = [folder / f"My model.Q8_0.gguf{ending}" for ending in endings]
    pieces[0].write_bytes(data[:5000])
    pieces[1].write_bytes(data[5000:])

    def refusal(name):
        with pytest.raises(AnycardError, match="in pieces") as raised:
            local_file(str(name))
        return str(raised.value)

    for name in (*pieces, folder):
        refusal(name)
    other = gguf_files.hollow(folder / "My model.Q4_K_M.gguf")
    assert local_file(str(folder)) == other
    command = refusal(f"{folder}:q8_0").split("`")[1]
    subprocess.run(["sh", "-c", command], cwd=folder, check=True)
    assert local_file(f"{folder}:q8_0").read_bytes() == data
