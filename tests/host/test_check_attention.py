"""`check` on attention backends. tests/engine/test_attention_backends.py holds it to the engine."""

import pytest

from anycard.check import attention_backends, footprint, verdict
from anycard.checkpoint import reader
from anycard.hardware import catalog
from support import attention_cases, hollow, models
from support.attention_cases import ALL, FP8, KV_SCHEME, MODELS


def judge(folder, card, as_written=False, **args):
    typed = {name.replace("_", "-"): v if v is True else str(v) for name, v in args.items()}
    return verdict.judge(reader.load(str(folder)), [catalog.gpu_named(card)], typed, as_written)


@pytest.mark.parametrize("name", ALL)
def test_each_launch(name, tmp_path):
    launch = ALL[name]
    folder = hollow.save(tmp_path, *launch.checkpoint())
    card = "arc-pro-b70" if launch.card == "bmg" else f"{launch.card}:80"
    found = judge(folder, card, as_written=True, **launch.options)
    errors = [finding for finding in found.findings if finding.severity == "error"]
    assert [finding.code for finding in errors] == ([launch.code] if launch.code else [])
    assert all(launch.said in f"{finding.message}. {finding.fix}" for finding in errors)


@pytest.mark.parametrize(("stored", "wanted"), [("bfloat16", "bfloat16"), ("float16", "float16")])
def test_a_cache_that_only_the_config_asks_for_becomes_a_need(stored, wanted, tmp_path):
    launch = attention_cases.Launch("sm_86", "gemma4", cache="modelopt", config={"dtype": stored})
    folder = hollow.save(tmp_path, *launch.checkpoint())
    old, new = judge(folder, "rtx-3090"), judge(folder, "rtx-4090")
    assert (old.answer, old.needs) == ("yes", {"kv-cache-dtype": wanted})
    assert (new.answer, new.needs) == ("yes", {})
    assert old.kv_bytes_per_token_per_gpu == 2 * new.kv_bytes_per_token_per_gpu


@pytest.mark.parametrize(
    ("model", "has_avx512", "is_needed"),
    [("llama", True, False), ("llama", False, True), ("mla", True, True)],
)
def test_a_cpu_overrules_a_cache_that_it_cannot_keep(
    model, has_avx512, is_needed, tmp_path, monkeypatch
):
    monkeypatch.setattr(footprint, "has_avx512", lambda: has_avx512)
    launch = attention_cases.Launch("cpu", model, cache="modelopt")
    folder = hollow.save(tmp_path, *launch.checkpoint())
    found = judge(folder, "cpu")
    assert found.ok
    assert found.needs.get("kv-cache-dtype") == ("bfloat16" if is_needed else None)
    assert judge(folder, "cpu", **FP8).ok != is_needed


def test_mla_keeps_16_bits_under_a_compressed_tensors_scheme(tmp_path):
    config, tensors = hollow.pack(MODELS["mla"], hollow.shapes(MODELS["mla"]), "w4a16")
    config["quantization_config"] = config["quantization_config"] | {"kv_cache_scheme": KV_SCHEME}
    found = judge(hollow.save(tmp_path, config, tensors), "rtx-3090")
    assert (found.answer, found.needs) == ("yes", {})
    assert found.kv_bytes_per_token_per_gpu == 2 * 576 * 2


@pytest.mark.parametrize(("card", "is_offered"), [("rtx-3090", False), ("rtx-4090", True)])
def test_an_fp8_cache_is_offered_only_where_it_runs(card, is_offered, tmp_path):
    config = MODELS["mla"] | {"num_hidden_layers": 32, "max_position_embeddings": 1 << 20}
    found = judge(hollow.write(tmp_path, config), card, max_model_len=800_000)
    assert found.answer == "no"
    assert any(one.args == {"kv-cache-dtype": "fp8"} for one in found.alternatives) == is_offered
    assert any("fp8" in one.fix for one in found.findings) == is_offered


@pytest.mark.parametrize(
    "args",
    [
        {"attention_backend": "FLASHMLA"},
        {"attention_config": '{"flash_attn_version": 3}'},
    ],
)
def test_what_was_not_recorded_is_not_checked(args, tmp_path):
    folder = hollow.write(tmp_path, models.CONFIGS["llama"])
    assert judge(folder, "rtx-3090", **args).answer == "not checked"


@pytest.mark.parametrize(
    "args",
    [
        {"attention_backend": "triton_attn"},
        {"attention_config": '{"backend": "TRITON_ATTN"}'},
        {"attention_config.backend": "TRITON_ATTN"},
    ],
)
def test_each_way_to_name_a_backend(args, tmp_path):
    folder = hollow.write(tmp_path, models.CONFIGS["llama"])
    assert judge(folder, "rtx-3090", **FP8, **args).findings[0].code == "dtype-unsupported"


def test_every_family_of_gpus_is_recorded():
    gpus = (arch for arch in catalog.architectures().values() if arch.target != "cpu")
    usual = attention_backends.Layer(head=128)
    assert {attention_backends.refusal(arch.kernels, usual) for arch in gpus} == {None}
