"""The real engine on CPU, against transformers on the plain weights."""

import json
import subprocess
from dataclasses import replace

import pytest
import requests
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from support import cases, checkpoints, evidence, generating, jobs, perplexity
from support.checkpoints import Case
from support.nats import TOLERANCE
from support.packers import Layout
from support.servers import ANYCARD, free_port, serving, user_env


def serve_command(folder, port):
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(504)}, "w0"))
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    options = ["--max-model-len=128", "--kv-cache-memory-bytes=64M"]
    return [ANYCARD, "vllm", "serve", folder, "--host=127.0.0.1", f"--port={port}", *options]


def refusal(folder, **env):
    """What a start that must fail prints, once it is known to hold no traceback."""
    done = subprocess.run(
        serve_command(folder, free_port()),
        env=user_env(**env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=300,
    )
    assert done.returncode != 0
    assert "Traceback" not in done.stdout, done.stdout[-4000:]
    [line] = [line for line in done.stdout.splitlines() if "anycard: " in line]
    return line


@pytest.mark.parametrize("name", cases.NAMED)
def test_checkpoint_matches_the_reference(name):
    result = evidence.served()[name]
    assert result.get("traceback") is None
    assert result["nats"].is_right()


def test_sym_int4_matches_the_reference():
    """Two ranks, on a machine that may have one NUMA node, with biases."""
    assert evidence.served()["sym_int4, 2 ranks"]["nats"].is_right()


def test_other_architectures_and_options_match_the_reference():
    ordered = Layout(bits=2, group=32, symmetric=False, act_order=True)
    work = {
        "llama": (Case(cases.CT, "llama", ordered, head=True), {"dtype": "float16"}),
        "phi3": (Case("awq", "phi3", cases.ASYMMETRIC, tp=2), {}),
        "mixtral": (Case("gptq", "mixtral"), {"quantization": "moe_wna16"}),
        "qwen2_moe": (Case("sym_int4", "qwen2_moe"), {}),
        "W8A8": (cases.W8A8["experts"], {}),
    }
    results = jobs.run([(generating.serve, arguments) for arguments in work.values()])
    for name, result in zip(work, results, strict=True):
        assert "nats" in result and result["nats"].is_right(), (name, result)


def test_baseline_serves_a_plain_checkpoint():
    dense, mla = jobs.run(
        [(generating.serve, (Case("plain", model),)) for model in ("dense", "mla")], baseline=True
    )
    assert dense["nats"].is_right()
    assert mla["error"] > TOLERANCE, "stock's rotary fault on MLA is gone: drop that patch"


def with_lora(folder, case):
    from vllm.lora.request import LoRARequest

    config, stored, dense = checkpoints.generate(case)
    adapter, merged = {}, dict(dense)
    for name in (name for name in dense if name.endswith(("v_proj.weight", "down_proj.weight"))):
        rows, columns = dense[name].shape
        down, up = torch.randn(8, columns) / columns**0.5, torch.randn(rows, 8) / 4
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}
        merged[name] = dense[name] + up @ down
    save_file(adapter, folder / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    llm = generating.engine(
        checkpoints.save(folder / "model", config, stored), case, enable_lora=True
    )
    plain = checkpoints.save(folder / "plain", config | {"quantization_config": None}, merged)
    request = LoRARequest("adapter", 1, str(folder))
    return generating.error(llm, plain), generating.error(llm, plain, lora_request=request)


def test_lora_works_on_lowered_layers_or_is_refused():
    mixed = cases.NAMED["GPTQ, v in 8 bits and up in 16"]
    tied = Case("gguf Q4_K", "tied", overrides=(("down_proj", "Q5_0"),))
    work = [(with_lora, (case,)) for case in (replace(mixed, head=True), tied)]
    *dense, experts = jobs.run(
        [*work, (generating.serve, (Case("gptq", "moe"), {"enable_lora": True}))]
    )
    for result in dense:
        assert isinstance(result, tuple), result["traceback"]
        without, with_adapter = result
        assert with_adapter.is_right() and without.quartile > TOLERANCE
    assert "LoRA cannot run on model.layers.0.mlp.experts" in experts["failed"]


def test_a_healthy_start_logs_the_plan_and_no_traceback(tmp_path):
    config, stored, _ = checkpoints.generate(cases.NAMED["GPTQ 8-bit"])
    config["quantization_config"]["bits"] = 4  # The shapes say otherwise, and settle it.
    port, folder = free_port(), checkpoints.save(tmp_path / "model", config, stored)
    with serving(serve_command(folder, port), port, tmp_path / "log") as url:
        assert requests.get(f"{url}/v1/models", timeout=60).ok
        log = (tmp_path / "log").read_text()
    assert "Traceback" not in log
    assert "8 x down_proj, gate_up_proj, o_proj, qkv_proj  gptq 8-bit g128 sym" in log
    assert "have 8 bits, not 4 as the config says" in log


def test_engine_refuses_to_serve_without_the_plugin(tmp_path):
    folder = checkpoints.save(tmp_path, *checkpoints.generate(Case("gptq"))[:2])
    assert "plugin did not load" in refusal(folder, VLLM_PLUGINS="")


def test_a_cut_shard_gets_one_line(tmp_path):
    folder = checkpoints.save(tmp_path, *checkpoints.generate(Case("gptq"))[:2])
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    assert "model.safetensors is cut short" in refusal(folder)


def test_an_unknown_format_gets_one_line(tmp_path):
    config, stored, _ = checkpoints.generate(Case("gptq"))
    folder = checkpoints.save(
        tmp_path, config | {"quantization_config": {"quant_method": "exl9"}}, stored
    )
    assert "exl9" in refusal(folder)


def test_a_refusal_in_a_worker_gets_one_line(tmp_path):
    config, stored, _ = checkpoints.generate(Case("gptq"))
    kept = {name: tensor for name, tensor in stored.items() if "1.self_attn.q_proj.b" not in name}
    # The check of the headers would refuse this before any worker started.
    line = refusal(checkpoints.save(tmp_path, config, kept), ANYCARD_CHECKPOINT_CHECK="0")
    assert "layers.1.self_attn.qkv_proj.bias" in line


def test_a_real_models_perplexity_is_that_of_its_weights_dequantized():
    work = [(job, (perplexity.MODEL, 4)) for job in (perplexity.served, perplexity.dequantized)]
    ours, reference = jobs.run(work, HF_HUB_OFFLINE="0")
    assert isinstance(ours, list) and isinstance(reference, list), (ours, reference)
    assert perplexity.of(ours) == pytest.approx(perplexity.of(reference), rel=0.01)
