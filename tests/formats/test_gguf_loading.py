"""The engine's way into a GGUF file: its folder, the options that it takes, and what it refuses."""

import math
import os
from pathlib import Path

import pytest
import torch

from anycard.checkpoint.gguf.types import TYPES
from anycard_engine.verify.blocks import random_bytes
from rehearsal import rehearse
from support import gguf_files, gguf_models, gguf_stores, jobs, tiny_server
from support.checkpoints import Case

CASE = Case("plain")
NORM, UP = "blk.1.ffn_norm.weight", "blk.1.ffn_up.weight"


def contents(architecture="qwen3", kind="Q8_0", **sizes):
    values, tensors = gguf_files.contents(architecture, kind, **sizes)
    torch.manual_seed(0)
    for name, stored in tensors.items():
        rows, columns = math.prod(stored.shape[:-1]), stored.shape[-1]
        if TYPES[stored.kind].is_quantized:
            data = random_bytes(TYPES[stored.kind], rows, columns)
        else:
            data = -torch.rand(rows, columns).to(
                torch.float16 if stored.kind == "F16" else torch.float32
            )
        tensors[name] = stored._replace(data=stored.data or data.numpy().tobytes())
    return values, tensors


def write(folder, values=None, data=None, **model):
    """`data` replaces the bytes at the start of some tensors."""
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    usual, tensors = contents(**model)
    for name, start in (data or {}).items():
        whole = tensors[name].data
        tensors[name] = tensors[name]._replace(data=(start + whole[len(start) :])[: len(whole)])
    return gguf_files.write(folder / "model.gguf", usual | (values or {}), tensors)


def load(name, **options):
    return rehearse.load(name, CASE, **{"dtype": "auto", "skip_tokenizer_init": False} | options)


def an_old_launch_command(folder):
    file = write(folder, kind="F16")
    options = {"load_format": "gguf", "quantization": "gguf", "tokenizer": str(file)}
    _, config = load(file, hf_overrides={"rms_norm_eps": 0.5}, **options)
    assert config.model_config.served_model_name == str(file)
    assert config.model_config.quantization is None
    assert config.model_config.dtype == torch.bfloat16
    assert config.model_config.hf_config.rms_norm_eps == 0.5


def an_ollama_name_offline(folder):
    data = write(folder).read_bytes()
    gguf_stores.pull(folder / "store", "registry.ollama.ai/library/tiny/1b", model=data)
    os.environ["OLLAMA_MODELS"] = str(folder / "store")
    model, config = load("tiny:1b")
    assert config.model_config.served_model_name == "tiny:1b"
    assert model.model.embed_tokens.quant_method.matrix_names() == ["model.embed_tokens"]


def a_split_file_in_a_folder_that_is_left_alone(folder):
    write(folder)
    parts = gguf_files.write_split(folder / "split/model.gguf", *contents(), 3)
    model, _ = load(parts[0])
    assert sorted(parts[0].parent.iterdir()) == parts
    assert "split/model-0000" not in Path("/proc/self/maps").read_text()
    assert len(model.model.layers) == 2


def a_changed_file_gets_another_folder(folder):
    first = gguf_models.settled(write(folder))
    assert gguf_models.settled(folder / "model.gguf") == gguf_models.settled(first) == first
    assert gguf_models.settled(write(folder, data={NORM: bytes(4)})) != first


def another_tokenizer_for_one_that_we_cannot_build(folder):
    file = write(folder, {"tokenizer.ggml.model": "rwkv"})
    (folder / "base").mkdir()
    tiny_server.write_tokenizer(folder / "base")
    _, config = load(file, tokenizer=str(folder / "base"))
    assert config.model_config.tokenizer == str(folder / "base")


def granite_without_rope(folder):
    model, _ = load(
        write(folder, {"granite.rope.scaling.finetuned": False}, architecture="granite")
    )
    assert not any("Rotary" in type(module).__name__ for module in model.modules())


def gemma3_without_a_window(folder):
    values = {"gemma3.attention.sliding_window": None}
    model, _ = load(write(folder, values, architecture="gemma3", tied=True))
    assert [layer.self_attn.attn.sliding_window for layer in model.model.layers] == [None, None]


def value_heads_too_narrow_to_reorder_packed(folder):
    from anycard.checkpoint.gguf import model
    from anycard.checkpoint.storage import Folder
    from anycard_engine.checkpoint import gguf_weights
    from anycard_engine.formats import ggml

    values, tensors = contents("qwen35")
    # 32 value heads of 16, for 2 key heads.
    heads = {
        name: gguf_files.Stored("F32", (32, *tensors[f"blk.0.{name}"].shape[1:]))
        for name in ("ssm_a", "ssm_dt.bias", "ssm_alpha.weight", "ssm_beta.weight")
    }
    heads["ssm_norm.weight"] = gguf_files.Stored("F32", (16,))
    tensors |= {f"blk.0.{name}": stored for name, stored in heads.items()}
    file = gguf_files.write(
        folder / "model.gguf", values | {"qwen35.ssm.time_step_rank": 32}, tensors
    )
    ours = dict(gguf_weights.tensors(folder, model.read(Folder(folder), file.name)))
    data = torch.frombuffer(bytearray(tensors["blk.0.ssm_out.weight"].data), dtype=torch.uint8)
    stored = ggml.dequantize(data.view(256, -1), TYPES["Q8_0"]).view(256, 16, 2, 16)
    expected = stored.transpose(1, 2).flatten(1).bfloat16()
    assert torch.equal(ours["model.layers.0.linear_attn.out_proj.weight"], expected)


LOADS = (
    an_old_launch_command,
    an_ollama_name_offline,
    a_split_file_in_a_folder_that_is_left_alone,
    a_changed_file_gets_another_folder,
    another_tokenizer_for_one_that_we_cannot_build,
    granite_without_rope,
    gemma3_without_a_window,
    value_heads_too_narrow_to_reorder_packed,
)
NAN = b"\xff" * 4
MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
# The arguments of `write`, the engine's options, and what the message says.
REFUSED = {
    "NaN in a norm": ({"data": {NORM: NAN}}, {}, "layernorm.weight in model.gguf holds NaN"),
    "a NaN scale": ({"data": {UP: NAN}}, {}, "layers.1.mlp.up_proj hold NaN"),
    "NaN in 16 bits": (
        {"kind": "F16", "data": {UP: NAN}},
        {},
        "up_proj.weight in model.gguf holds NaN",
    ),
    "a matrix of zeros": (
        {"data": {UP: bytes(1 << 20)}},
        {},
        "ggml_q8_0 in model.gguf is all zeros",
    ),
    "another architecture": ({"architecture": "phi3"}, {}, "the architecture 'phi3'"),
    "another tokenizer": ({"values": {"tokenizer.ggml.model": "rwkv"}}, {}, "--tokenizer"),
    "a wrong override": ({}, {"hf_overrides": {"num_hidden_layers": 3}}, "no layer model.layers.2"),
    "another loader": ({}, {"load_format": "runai_streamer"}, "cannot read a GGUF file"),
    "Mistral's tokenizer": ({}, {"tokenizer_mode": "mistral"}, "needs Mistral's own files"),
    "a GGUF draft": ({}, {"spec_model": "draft.gguf"}, "loads only as the main model"),
    "its own draft": ({"architecture": "qwen35"}, MTP, "are not loaded from a GGUF file"),
}


def load_refused(folder, name):
    model, options, _ = REFUSED[name]
    load(write(folder, **model), **options)
    return {"failed": "it loaded"}


@pytest.fixture(scope="module")
def results():
    work = {job: (job, ()) for job in LOADS} | {name: (load_refused, (name,)) for name in REFUSED}
    return dict(zip(work, jobs.run(list(work.values())), strict=True))


@pytest.mark.parametrize("job", LOADS)
def test_it_loads(results, job):
    assert results[job] is None, results[job]["traceback"]


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_in_one_line(results, name):
    assert results[name]["failed"].startswith(("AnycardError", "Unreadable")), results[name]
    assert REFUSED[name][2] in results[name]["failed"]
