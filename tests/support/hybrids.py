"""A hybrid 27B with its vision tower, at full size and without torch."""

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


def _tower():
    width, inner, merged = 1152, 4304, 4608
    block = {"attn.qkv": (3 * width, width), "attn.proj": (width, width)}
    block |= {"mlp.linear_fc1": (inner, width), "mlp.linear_fc2": (width, inner)}
    block |= {"norm1": (width,), "norm2": (width,)}
    modules = {f"blocks.{n}.{name}": shape for n in range(27) for name, shape in block.items()}
    modules |= {"merger.linear_fc1": (merged, merged), "merger.linear_fc2": (5120, merged)}
    modules |= {"merger.norm": (width,), "patch_embed.proj": (width, 3, 2, 16, 16)}
    found = {"model.visual.pos_embed.weight": (2304, width)}
    for name, shape in modules.items():
        found |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return found


def qwen_27b(format="w4a16", mtp=False):
    """The config and the tensors."""
    text = TEXT | {"mtp_num_hidden_layers": 1} if mtp else TEXT
    shapes = hollow.shapes(text)
    for number, kind in enumerate(TEXT["layer_types"]):
        if kind == "linear_attention":
            shapes[f"model.layers.{number}.linear_attn.norm.weight"] = (128,)
    named = {name.replace("model.", "model.language_model.", 1): s for name, s in shapes.items()}
    if mtp:
        named |= drafters.qwen_mtp(text)
    pattern = r"language_model.*(_proj|_qkv|_z)$"
    config, tensors = hollow.pack(_WHOLE | {"text_config": text}, named | _tower(), format, pattern)
    config["quantization_config"] = config["quantization_config"] | {"ignore": IGNORED}
    return config, tensors
