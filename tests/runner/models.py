"""The suite's checkpoints: the shared tiny models, and hybrids of gated delta nets and attention."""

import json
from unittest import mock

import torch
from safetensors.torch import save_file

from support import checkpoints, models

# Real hybrids have heads of 128 in the delta net, and vLLM chooses its kernels by that.
HYBRID = models.TINY | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [6, 5, 5],
    },
}
HYBRIDS = {
    "hybrid": HYBRID,
    "hybrid with MTP": HYBRID | {"mtp_num_hidden_layers": 1},
    # A block's keys and values must take as much room as one state. Here 64 tokens, the least, do.
    "hybrid with short blocks": HYBRID
    | {"mtp_num_hidden_layers": 1, "linear_num_value_heads": 1, "num_key_value_heads": 2},
    "hybrid moe": HYBRID
    | {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    | {"shared_expert_intermediate_size": 128},
}
HYBRIDS["hybrid moe with MTP"] = HYBRIDS["hybrid moe"] | {"mtp_num_hidden_layers": 1}
WINDOWED = models.TINY | {
    "model_type": "mistral",
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 8,
}


def generate(case):
    """The config, the stored tensors and the plain float32 weights."""
    with mock.patch.dict(models.CONFIGS, HYBRIDS | {"windowed": WINDOWED}):
        config, stored, dense = checkpoints.generate(case)

    def put(name, values):
        stored[name] = values.bfloat16()
        dense[name] = stored[name].float()

    if case.model in HYBRIDS:
        for name, values in list(dense.items()):
            if name.endswith("norm.weight") and "linear_attn" not in name:
                put(name, values - 1)  # These models multiply by one plus the weight.
            elif name.endswith("A_log"):
                put(name, values - 3)  # The state then remembers a whole prompt.
    if "mtp_num_hidden_layers" in config:
        put("model.embed_tokens.weight", dense["model.embed_tokens.weight"] * 4)
        stored |= _draft_layer(config, stored)
    return config, stored, dense


def _draft_layer(config, stored):
    """A copy of the last layer, quantized as it is, that sees the newest token alone.

    With large embeddings that token often settles the next, so some drafts are right and some wrong.
    """
    last, width = f"model.layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    tensors = {
        name.replace(last, "mtp.layers.0."): values.clone()
        for name, values in stored.items()
        if name.startswith(last)
    }
    plain = {
        "mtp.fc.weight": 4 * torch.eye(width, 2 * width),
        "mtp.norm.weight": stored["model.norm.weight"].clone(),
        "mtp.pre_fc_norm_embedding.weight": torch.zeros(width),
        "mtp.pre_fc_norm_hidden.weight": torch.zeros(width),
    }
    return tensors | {name: values.bfloat16() for name, values in plain.items()}


def save_adapter(folder, dense):
    """Writes a LoRA adapter, and returns the plain weights with it merged in."""
    targets, rank, random = ("v_proj", "down_proj"), 8, torch.Generator().manual_seed(0)
    adapter, merged = {}, dict(dense)
    for name, weight in dense.items():
        if (module := name.removesuffix(".weight")).endswith(targets):
            rows, columns = weight.shape
            down = torch.randn(rank, columns, generator=random) / columns**0.5
            up = torch.randn(rows, rank, generator=random) / 4
            adapter[f"base_model.model.{module}.lora_A.weight"] = down
            adapter[f"base_model.model.{module}.lora_B.weight"] = up
            merged[name] = weight + up @ down
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged
