"""Gives the files that Ollama's own converter wrote the keys and names of llama.cpp's.

Ollama makes the same changes when it runs its published models on llama.cpp. The weights need none:
both converters reorder the same rows and fold 1 into the same norms.
"""

import re
from collections.abc import Mapping
from typing import Any

from anycard.checkpoint.gguf.header import Header

ARCHITECTURES = {"gptoss": "gpt-oss"}
# By llama.cpp's name for the architecture: Ollama's names, and llama.cpp's.
KEYS = {
    "gemma3": {
        "rope.global.freq_base": "rope.freq_base",
        "rope.local.freq_base": "rope.freq_base_swa",
    },
    "mistral3": {
        "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
        "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
        "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
        "rope.scaling_beta": "attention.temperature_scale",
    },
}
TENSORS = {
    "gemma4": {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"},
    "gpt-oss": {
        "attn_out.weight": "attn_output.weight",
        "attn_out.bias": "attn_output.bias",
        "attn_sinks": "attn_sinks.weight",
        "ffn_norm.weight": "post_attention_norm.weight",
    },
    "qwen35": {"ssm_dt": "ssm_dt.bias"},
    "qwen35moe": {"ssm_dt": "ssm_dt.bias"},
}
IN_BLOCK = re.compile(r"(blk\.[0-9]+\.)(.*)")
GEMMA3_MARKS = (
    "gemma3.mm.tokens_per_image",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
)
GEMMA3_EPSILON = "gemma3.attention.layer_norm_rms_epsilon"
GEMMA3_1B_LAYERS, GEMMA3_SCALED_LAYERS = 26, (34, 48, 62)
GEMMA3_SCALED_LENGTH = 131_072  # Only the smallest models have less, and they have no scaling.
TOKEN_LISTS = ("tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type")


def translated(header: Header) -> Header:
    """A file of llama.cpp's comes back the same."""
    values = dict(header.metadata)
    stated = values.get("general.architecture")
    if not isinstance(stated, str):
        return header
    name = values["general.architecture"] = ARCHITECTURES.get(stated, stated)
    if name != stated:
        own = (key for key in header.metadata if key.startswith(f"{stated}."))
        values |= {name + key.removeprefix(stated): values[key] for key in own}
    for theirs, ours in KEYS.get(name, {}).items():
        if value := values.get(f"{name}.{theirs}"):  # Ollama writes 0 for what a config lacks.
            values.setdefault(f"{name}.{ours}", value)
    has_encoder = any(tensor.startswith(("v.", "mm.")) for tensor in header.tensors)
    if stated == "gptoss":
        values.setdefault("gpt-oss.rope.scaling.type", "yarn")
        _name_splits(values, "gpt-4o")
    elif name == "gemma3":
        if has_encoder or GEMMA3_EPSILON not in values or values.keys() & GEMMA3_MARKS:
            _complete_gemma3(values, header)
    elif name == "gemma4":
        if values.get("tokenizer.ggml.model") == "llama":
            values["tokenizer.ggml.model"] = "gemma4"
    elif name == "mistral3":
        _complete_mistral3(values, has_encoder)
    tensors = {_renamed(key, TENSORS.get(name, {})): one for key, one in header.tensors.items()}
    is_ambiguous = len(tensors) < len(header.tensors)  # Its surplus tensor is then refused.
    return Header(values, header.tensors if is_ambiguous else tensors, header.files)


def _renamed(tensor: str, names: Mapping[str, str]) -> str:
    found = IN_BLOCK.fullmatch(tensor)
    return found[1] + names.get(found[2], found[2]) if found else tensor


def _complete_gemma3(values: dict[str, Any], header: Header) -> None:
    values.setdefault(GEMMA3_EPSILON, 1e-6)
    values.setdefault("gemma3.rope.freq_base", 1e6)
    length = values.get("gemma3.context_length")
    layers = values.get("gemma3.block_count")
    # The first files of the larger models state a short context, so Ollama goes by their layers.
    if layers in GEMMA3_SCALED_LAYERS or (
        isinstance(length, int) and length >= GEMMA3_SCALED_LENGTH
    ):
        values.setdefault("gemma3.rope.scaling.factor", 8.0)
    if layers == GEMMA3_1B_LAYERS:  # Its file has a soft cap that the model lacks.
        values.pop("gemma3.final_logit_softcapping", None)
    # It lists the tokens for images too, which the embedding has no rows for.
    if embedding := header.tensors.get("token_embd.weight"):
        for key in TOKEN_LISTS:
            if isinstance(values.get(key), list):
                values[key] = values[key][: embedding.shape[0]]


def _complete_mistral3(values: dict[str, Any], has_encoder: bool) -> None:
    if values.get("mistral3.rope.scaling.type") in ("", "default"):
        values["mistral3.rope.scaling.type"] = "none"
    if has_encoder or "mistral3.rope.scaling.beta_fast" in values:
        _name_splits(values, "tekken")


def _name_splits(values: dict[str, Any], name: str) -> None:
    """Ollama's own engine knew by the architecture how to split text, so its files do not say."""
    if values.get("tokenizer.ggml.pre", "") in ("", "default"):
        values["tokenizer.ggml.pre"] = name
