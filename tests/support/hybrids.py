"""A hybrid 27B and a hybrid MoE with their vision towers, at full size and without torch."""

from support import drafters, hollow, models

_WHOLE = models.FULL_SIZE["Qwen3.5-27B"]
TEXT = _WHOLE["text_config"] | {
    "model_type": "qwen3_5_text",
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "attn_output_gate": True,
    "max_position_embeddings": 262144,
    "mamba_ssm_dtype": "float32",
}
IGNORED = ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]$", "re:^mtp.*"]
QUANTIZED = r"language_model.*(_proj|_qkv|_z)$"


def _tower(hidden):
    width, inner, merged = 1152, 4304, 4608
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    block |= {"norm1": (width,), "norm2": (width,)}
    modules = {f"blocks.{n}.{name}": shape for n in range(27) for name, shape in block.items()}
    modules |= {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (hidden, merged)}
    modules |= {"merger.norm": (width,), "patch_embed.proj": (width, 3, 2, 16, 16)}
    found = {"model.visual.pos_embed.weight": (2304, width)}
    for name, shape in modules.items():
        found |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return found


def qwen_27b(format="w4a16", mtp=False):
    """The config and the tensors."""
    text = TEXT | {"mtp_num_hidden_layers": 1} if mtp else TEXT
    named = _shapes(text) | (drafters.qwen_mtp(text) if mtp else {})
    config, tensors = hollow.pack(_WHOLE | {"text_config": text}, named, format, QUANTIZED)
    config["quantization_config"] = config["quantization_config"] | {"ignore": IGNORED}
    return config, tensors


def qwen_35b():
    """Qwen3.6-35B-A3B as AutoRound saves it in 4 bits: the config and the tensors."""
    text = TEXT | {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "layer_types": TEXT["layer_types"][:40],
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "rope_parameters": {
            "rope_type": "default",
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }
    del text["intermediate_size"]
    named = _shapes(text | {"n_shared_experts": 1})
    named = {name.replace("shared_experts", "shared_expert"): one for name, one in named.items()}
    for number in range(40):
        named[f"model.language_model.layers.{number}.mlp.shared_expert_gate.weight"] = (1, 2048)
    whole = _WHOLE | {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": text,
        "vision_config": _WHOLE["vision_config"] | {"out_hidden_size": 2048},
    }
    config, tensors = hollow.pack(whole, named, "gptq", QUANTIZED)
    config["quantization_config"] = {
        "quant_method": "auto-round",
        "packing_format": "auto_round:auto_gptq",
        "block_name_to_quantize": "model.language_model.layers",
        "bits": 4,
        "group_size": 128,
        "sym": True,
        "data_type": "int",
    }
    return config, {name: one for name, one in tensors.items() if not name.endswith("g_idx")}


def _shapes(text):
    shapes = hollow.shapes(text)
    for number, kind in enumerate(text["layer_types"]):
        if kind == "linear_attention":
            shapes[f"model.layers.{number}.linear_attn.norm.weight"] = (128,)
    named = {name.replace("model.", "model.language_model.", 1): s for name, s in shapes.items()}
    return named | _tower(text["hidden_size"])
