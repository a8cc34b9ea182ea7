"""`anycard check` on folders. tests/engine/test_check.py holds it to the real engine."""

import codecs
import json
import subprocess
import sys

import pytest

from anycard.check import verdict
from anycard.checkpoint import reader
from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.profile import profiles
from support import faults, hollow, models
from support.servers import ROOT, user_env

GIB = 1 << 30
TINY = models.CONFIGS["llama"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return hollow.write(tmp_path_factory.mktemp("llama"), models.LLAMA_8B)


def judge(folder, *cards, **args):
    typed = {
        name.replace("_", "-"): v if isinstance(v, bool | tuple) else str(v)
        for name, v in args.items()
    }
    return verdict.judge(reader.load(str(folder)), list(map(catalog.gpu_named, cards)), typed)


def check(*words, python=()):
    command = [sys.executable, *python, "-m", "anycard", "check", *map(str, words)]
    env = user_env(PYTHONPATH=str(ROOT / "src"), HF_HUB_OFFLINE="1")
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_the_json_has_exact_sizes_and_needs_no_engine(llama):
    done = check(llama, "--card", "rtx-5090", "--json", python=["-X", "importtime"])
    said = json.loads(done.stdout)
    assert (done.returncode, said["ok"], said["evidence"]) == (0, True, "predicted")
    assert said["weights_bytes_per_gpu"] == 2 * 8_030_261_248  # Its parameters, in 16 bits.
    assert said["kv_bytes_per_token_per_gpu"] == 32 * 2 * 8 * 128 * 2
    assert said["max_context"] == pytest.approx(said["memory"][0]["kv_cache"] / 131072, abs=64)
    assert {finding["severity"] for finding in said["findings"]} == {"warning"}
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "anycard.plan.model" in imported
    assert not imported & {"torch", "vllm", "docker"}


def test_a_no_is_one_screen_with_what_would_work(llama):
    done = check(llama, "--card", "ARC_B580")
    assert done.returncode == 1
    assert done.stdout.startswith("No: ")
    assert len(done.stdout.splitlines()) <= 24
    assert "--quantization sym_int4" in done.stdout
    assert "2 cards" in done.stdout


@pytest.mark.parametrize(
    ("cards", "args", "code", "changed"),
    [
        (["arc-b580"], {}, "oom", "quantization"),
        (["rtx-3090"], {"max_model_len": 65536}, "kv-cache-too-small", "kv-cache-dtype"),
        (["rtx-3090"], {"max_model_len": 131072}, "kv-cache-too-small", "max-model-len"),
        (["r9700"] * 3, {}, "tp-vs-heads", "pipeline-parallel-size"),
    ],
)
def test_each_alternative_is_a_yes(llama, cards, args, code, changed):
    refused = judge(llama, *cards, **args)
    assert (refused.answer, refused.findings[0].code) == ("no", code)
    assert any(changed in alternative.args for alternative in refused.alternatives)
    for alternative in refused.alternatives:
        assert judge(llama, *cards[:1] * alternative.cards, **args | alternative.args).ok


@pytest.mark.parametrize(
    ("ranks", "args", "heads", "width"),
    [(2, {}, 4, 2), (8, {}, 1, 2), (16, {}, 1, 2), (1, {"kv_cache_dtype": "fp8"}, 8, 1)],
)
def test_the_cache_follows_ranks_and_its_type(llama, ranks, args, heads, width):
    found = judge(llama, *["r9700"] * ranks, **args)
    assert found.kv_bytes_per_token_per_gpu == 32 * 2 * heads * 128 * width


def test_the_smallest_card_of_a_mixed_set_decides(llama):
    mixed = judge(llama, "r9700", "rx-9070-xt").max_context
    assert mixed == judge(llama, "rx-9070-xt", "rx-9070-xt").max_context
    assert mixed < judge(llama, "r9700", "r9700").max_context
    assert judge(llama, "r9700", "rtx-5090").findings[0].code == "wrong-platform-build"


@pytest.mark.parametrize("name", faults.ALL)
def test_a_fault_is_named(name, tmp_path):
    fault = faults.ALL[name]
    folder = hollow.save(tmp_path, *fault.checkpoint())
    found = judge(folder, *["r9700"] * fault.ranks, **fault.options)
    assert found.answer == ("no" if fault.code else "yes"), found.findings[0]
    if fault.code:
        assert found.findings[0].code == fault.code
        assert fault.said in found.findings[0].message


@pytest.mark.parametrize(
    ("config", "args"),
    [({"index_topk": 2048}, {}), ({}, {"speculative_config": '{"method": "dspark"}'})],
)
def test_what_cannot_be_judged_is_never_a_yes(config, args, tmp_path):
    found = judge(hollow.write(tmp_path, TINY | config), "r9700", **args)
    assert (found.answer, found.ok) == ("not checked", False)


def test_nvfp4_is_weighed_and_has_a_kernel_on_any_card(tmp_path):
    folder = hollow.write(tmp_path, models.LLAMA_8B, "nvfp4")
    blackwell = judge(folder, "rtx-5090")
    assert blackwell.ok
    assert blackwell.weights_bytes_per_gpu == pytest.approx(blackwell.download_bytes, rel=0.001)
    arc = judge(folder, "arc-pro-b60")
    assert arc.ok and "PortableTriton" in {kind.kernel for kind in arc.layers}
    assert arc.weights_bytes_per_gpu == pytest.approx(arc.download_bytes, rel=0.01)


def test_fp8_at_load_needs_one_of_vllms_own_kernels(tmp_path):
    folder = hollow.write(tmp_path, models.LLAMA_8B)
    assert judge(folder, "rtx-5090", quantization="fp8_per_tensor").ok
    refusal = judge(folder, "rx-7900-xtx", quantization="fp8_per_tensor").findings[0]
    assert refusal.code == "wrong-kernel-for-card" and "sym_int4" in refusal.fix


def _cut(file, size):
    with file.open("r+b") as opened:
        opened.truncate(size)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda shard, config: _cut(shard, shard.stat().st_size - 1), "safetensors"),
        (lambda shard, config: _cut(shard, 20), "safetensors"),
        (lambda shard, config: shard.write_bytes(b"\xff" * 64), "safetensors"),
        (lambda shard, config: shard.write_text("version https://git-lfs.github.com/"), "LFS"),
        (lambda shard, config: shard.unlink(), "missing"),
        (lambda shard, config: config.unlink(), "no config.json"),
        (lambda shard, config: config.write_text("{"), "not valid JSON"),
        (lambda shard, config: config.write_text("[]"), "no JSON object"),
        (lambda shard, config: config.write_text("[" * 200_000), "nested too deeply"),
        (lambda shard, config: _cut(config, GIB), "the limit is"),
    ],
)
def test_a_damaged_file_gets_one_error(damage, said, tmp_path):
    folder = hollow.write(tmp_path, TINY, "gptq")
    damage(next(folder.glob("*.safetensors")), folder / "config.json")
    with pytest.raises(AnycardError, match=said):
        reader.load(str(folder))


@pytest.mark.parametrize("value", [None, "many", -1, 0, [], {}, 1.5, 10**30, True])
@pytest.mark.parametrize(
    "key", ["hidden_size", "num_hidden_layers", "num_key_value_heads", "quantization_config"]
)
def test_a_strange_value_in_the_config_is_no_traceback(key, value, tmp_path):
    config, tensors = hollow.pack(TINY, hollow.shapes(TINY), "gptq")
    folder = hollow.save(tmp_path, config | {key: value}, tensors)
    try:
        assert not judge(folder, "r9700").ok
    except AnycardError as error:
        assert "config" in error.cause


def test_a_config_saved_on_windows_gives_the_same_figures(tmp_path):
    folder = hollow.write(tmp_path, TINY, "gptq")
    clean, config = judge(folder, "r9700"), folder / "config.json"
    text = json.dumps(json.loads(config.read_text()), indent=2).replace("\n", "\r\n")
    config.write_bytes(codecs.BOM_UTF8 + text.encode())
    saved = judge(folder, "r9700")
    assert (saved.answer, saved.layers, saved.memory) == (clean.answer, clean.layers, clean.memory)


def test_a_profile_is_judged_as_it_is_written(llama, tmp_path):
    profile = tmp_path / f"mine{profiles.SUFFIXES[0]}"
    profile.write_text(f"model: {llama}\nargs: {{max-model-len: 8192}}\n")
    assert check(profile, "--card", "rtx-3090").returncode == 0
    profile.write_text(f"model: {llama}\n")  # vLLM would want all 131,072 tokens.
    refused = json.loads(check(profile, "--card", "rtx-3090", "--json").stdout)
    assert refused["findings"][0]["code"] == "kv-cache-too-small"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--card", "rtx-5091"], "rtx-5090"),
        (["--card", "r9700", "--gpus", "0"], "--gpus"),
        (["--card", "r9700", "--gpus", "100000"], "too many"),
        (["--card", "r9700", "--max-model-length", "9"], "max-model-len"),
    ],
)
def test_an_unusable_call_exits_with_2(llama, words, said):
    done = check(llama, *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr
    assert "Traceback" not in done.stderr


def test_a_model_of_an_unknown_kind_is_not_checked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "unheard-of"}')
    (tmp_path / "pytorch_model.bin").touch()
    assert judge(tmp_path, "r9700").answer == "not checked"
