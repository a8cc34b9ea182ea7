"""Makes a transformers config from a GGUF file's keys.

`common` gives what every architecture has. Each other function gives what one architecture adds to
that or changes. Defaults for absent keys are llama.cpp's.
"""

from typing import Any

from anycard.checkpoint.gguf import rope
from anycard.checkpoint.gguf.metadata import Metadata

Config = dict[str, Any]
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# llama.cpp has the same limit on layers, and a lower one on experts.
MAX_LAYERS, MAX_EXPERTS, MAX_HEADS, MAX_HEAD_SIZE = 512, 4096, 4096, 4096
WINDOW_PATTERN = "attention.sliding_window_pattern"
GEMMA3_27B_LAYERS = 62


def common(keys: Metadata) -> Config:
    blocks = keys.size("block_count", most=MAX_LAYERS)
    layers = blocks - keys.size("nextn_predict_layers", 0, least=0, most=blocks - 1)
    hidden = keys.size("embedding_length")
    heads = keys.size("attention.head_count", most=MAX_HEADS)
    head_size = keys.size("attention.key_length", hidden // heads, least=2, most=MAX_HEAD_SIZE)
    if keys.size("attention.value_length", head_size) != head_size:
        raise keys.unsupported("has keys and values of different sizes")
    ropes = rope.parameters(keys, head_size)
    length = keys.size("context_length", most=1 << 30)
    if ropes["rope_type"] == "yarn":  # vLLM computes no positions beyond this.
        length = min(length, int(ropes["factor"] * ropes["original_max_position_embeddings"]))
    config = {
        "dtype": "bfloat16",
        "vocab_size": keys.rows("token_embd.weight"),
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        # A layer without attention may be listed with none. The tensors' shapes check the others.
        "num_key_value_heads": max(keys.sizes("attention.head_count_kv", layers, heads, least=0)),
        "head_dim": head_size,
        "max_position_embeddings": length,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": ropes,
        "tie_word_embeddings": "output.weight" not in keys.tensors,
    }
    # A model with only experts may have no such width.
    if keys.has("feed_forward_length") or not keys.size("expert_count", 0, least=0):
        config["intermediate_size"] = keys.sizes("feed_forward_length", layers, least=0)[0]
    return config


def nothing(keys: Metadata, config: Config) -> Config:
    return {}


def llama(keys: Metadata, config: Config) -> Config:
    def has_bias(*matrices: str) -> bool:
        return any(f"blk.0.{matrix}.bias" in keys.tensors for matrix in matrices)

    return {
        "attention_bias": has_bias("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"),
        "mlp_bias": has_bias("ffn_gate", "ffn_up", "ffn_down"),
    }


def mixtral(keys: Metadata, config: Config) -> Config:
    count, used = _experts(keys)
    return {"num_local_experts": count, "num_experts_per_tok": used, "sliding_window": None}


def mistral3(keys: Metadata, config: Config) -> Config:
    own = llama(keys, config) | {"sliding_window": None}
    if beta := keys.number("attention.temperature_scale", 0, may_be_zero=True):
        length = rope.trained_length(keys)
        own["llama_4_scaling"] = {"beta": beta, "original_max_position_embeddings": length}
    return own


def granite(keys: Metadata, config: Config) -> Config:
    usual_scale = config["head_dim"] ** -0.5
    own = llama(keys, config) | {
        "attention_multiplier": keys.number("attention.scale", 0, may_be_zero=True) or usual_scale,
        "embedding_multiplier": keys.number("embedding_scale", 0, may_be_zero=True) or 1.0,
        "residual_multiplier": keys.number("residual_scale", 0, may_be_zero=True) or 1.0,
        "logits_scaling": keys.number("logit_scale"),
    }
    if not keys.flag("rope.scaling.finetuned", True):  # Granite's switch for RoPE itself.
        own["layer_rope_theta"] = [0] * config["num_hidden_layers"]
    return own


def smollm3(keys: Metadata, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    has_pattern = keys.has("attention.rope_pattern")
    rotates = keys.flags("attention.rope_pattern", layers) if has_pattern else _all_but(4, layers)
    # Despite its name, this has a 1 for each layer with RoPE.
    return {"no_rope_layers": [int(flag) for flag in rotates]}


def qwen3(keys: Metadata, config: Config) -> Config:
    return {"attention_bias": llama(keys, config)["attention_bias"]}


def qwen3_moe(keys: Metadata, config: Config) -> Config:
    count, used = _experts(keys)
    width = keys.size("expert_feed_forward_length", config.get("intermediate_size", 0) // used)
    return {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": width,
        "norm_topk_prob": True,
    }


def qwen3_5(keys: Metadata, config: Config) -> Config:
    layers, head_size = config["num_hidden_layers"], config["head_dim"]
    if keys.has("attention.recurrent_layers"):
        is_linear = keys.flags("attention.recurrent_layers", layers)
    else:
        is_linear = _all_but(keys.size("full_attention_interval", 4), layers)
    key_heads = keys.size("ssm.group_count", most=MAX_HEADS)
    value_heads = keys.size("ssm.time_step_rank", most=MAX_HEADS)
    if value_heads % key_heads:
        raise keys.malformed("ssm.time_step_rank", f"a multiple of its {key_heads} key heads")
    if not keys.flag("ssm.v_head_reordered", True):  # Only Ollama writes this key.
        raise keys.unsupported("keeps its value heads in another order than llama.cpp's")
    rotated = keys.size("rope.dimension_count", head_size, least=2, most=head_size)
    ropes = config["rope_parameters"] | {"partial_rotary_factor": rotated / head_size}
    sections = keys.sizes("rope.dimension_sections", 3, 0, least=0)
    if 2 * sum(sections) == rotated:  # They tell only an image's axes apart, so text needs none.
        ropes |= {"mrope_section": sections, "mrope_interleaved": True}
    return {
        "layer_types": [LINEAR if flag else FULL for flag in is_linear],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": keys.size("ssm.inner_size", least=value_heads) // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "mamba_ssm_dtype": "float32",  # As in llama.cpp, and in every release's own config.
        "rope_parameters": ropes,
        "partial_rotary_factor": rotated / head_size,
    }


def qwen3_5_moe(keys: Metadata, config: Config) -> Config:
    shared = keys.size("expert_shared_feed_forward_length", config.get("intermediate_size"))
    own = qwen3_5(keys, config) | qwen3_moe(keys, config)
    return own | {"shared_expert_intermediate_size": shared}


def gemma3(keys: Metadata, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    window = keys.size("attention.sliding_window", 0, least=0)
    slides = _sliding_layers(keys, layers, 6) if window else [False] * layers
    # No key has this. llama.cpp knows the one model that differs by its count of layers.
    scalar = config["head_dim"]
    if layers == GEMMA3_27B_LAYERS:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return _gemma(keys, config, slides) | {
        "sliding_window": window if any(slides) else None,
        "query_pre_attn_scalar": scalar,
    }


def gemma4(keys: Metadata, config: Config) -> Config:
    layers = config["num_hidden_layers"]
    slides = keys.flags(WINDOW_PATTERN, layers)
    shared = keys.size("attention.shared_kv_layers", 0, least=0, most=layers - 1)
    if slides[-1] or len(set(slides[: layers - shared])) < 2:
        raise keys.unsupported("has an unusual order of sliding and global layers")
    if rope.DIVISORS not in keys.tensors:  # Nothing else says how much of a head is rotated.
        raise keys.damaged(f"has no tensor {rope.DIVISORS}")
    sliding, full = slides.index(True), slides.index(False)
    kv_heads = keys.sizes("attention.head_count_kv", layers, config["num_attention_heads"])
    has_values = any(f"blk.{full}.attn_{name}.weight" in keys.tensors for name in ("v", "qkv"))
    head_size = keys.size("attention.key_length_swa", least=2, most=MAX_HEAD_SIZE)
    if keys.size("rope.dimension_count_swa", head_size) != head_size:
        raise keys.unsupported("rotates only a part of each head")
    widths = keys.sizes("feed_forward_length", layers)
    per_layer = keys.size("embedding_length_per_layer_input", 0, least=0)
    own = _gemma(keys, config, slides) | {
        "sliding_window": keys.size("attention.sliding_window"),
        "head_dim": head_size,
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads[sliding],
        # transformers reads this only if the keys serve as the values.
        "num_global_key_value_heads": None if has_values else kv_heads[full],
        "attention_k_eq_v": not has_values,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": widths[-1] == 2 * widths[0],
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": config["vocab_size"],
    }
    if keys.size("expert_count", 0, least=0):
        count, used = _experts(keys)
        own |= {"enable_moe_block": True, "num_experts": count, "top_k_experts": used}
        own["moe_intermediate_size"] = keys.size("expert_feed_forward_length")
    return own


def gpt_oss(keys: Metadata, config: Config) -> Config:
    layers, ropes = config["num_hidden_layers"], config["rope_parameters"]
    slides = _sliding_layers(keys, layers, 2)
    if ropes["rope_type"] == "default":  # vLLM always applies YaRN, and a factor of 1 is none.
        ropes = ropes | {"rope_type": "yarn", "factor": 1.0, "beta_fast": 32.0, "beta_slow": 1.0}
        ropes["original_max_position_embeddings"] = config["max_position_embeddings"]
    if not keys.has("rope.scaling.yarn_truncate"):  # Older converters drop OpenAI's setting.
        ropes = ropes | {"truncate": False}
    # vLLM's model has all of these built in, and would ignore the config.
    is_usual = (
        slides == _all_but(2, layers)
        and config["rms_norm_eps"] == 1e-5
        and not config["tie_word_embeddings"]
        and ropes["rope_type"] == "yarn"
        and "attention_factor" not in ropes
        and keys.number("rope.freq_base_swa", ropes["rope_theta"]) == ropes["rope_theta"]
    )
    if not is_usual:
        raise keys.unsupported("is a gpt-oss with other windows, norms, head or RoPE than OpenAI's")
    count, used = _experts(keys)
    return {
        "intermediate_size": keys.rows("blk.0.ffn_gate_exps.weight"),  # Ollama gives it no key.
        "num_local_experts": count,
        "num_experts_per_tok": used,
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "sliding_window": keys.size("attention.sliding_window"),
        "rope_parameters": ropes,
        "attention_bias": True,
    }


def _gemma(keys: Metadata, config: Config, slides: list[bool]) -> Config:
    local = rope.unscaled(keys.number("rope.freq_base_swa", rope.USUAL_THETA))
    return {
        "layer_types": [SLIDING if flag else FULL for flag in slides],
        "rope_parameters": {FULL: config["rope_parameters"], SLIDING: local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0, may_be_zero=True)
        or None,
    }


def _experts(keys: Metadata) -> tuple[int, int]:
    """How many a layer has, and how many each token uses."""
    count = keys.size("expert_count", most=MAX_EXPERTS)
    return count, keys.size("expert_used_count", most=count)


def _sliding_layers(keys: Metadata, layers: int, usual_period: int) -> list[bool]:
    if isinstance(keys.get(WINDOW_PATTERN, usual_period), list):
        return keys.flags(WINDOW_PATTERN, layers)
    return _all_but(keys.size(WINDOW_PATTERN, usual_period), layers)


def _all_but(period: int, layers: int) -> list[bool]:
    """True for each layer but the last of every `period`."""
    return [(layer + 1) % period != 0 for layer in range(layers)]
