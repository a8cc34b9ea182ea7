"""Model configs: tiny ones that run, and real ones whose shapes are rehearsed."""

TINY = {
    "vocab_size": 504,  # vLLM pads the head to 512.
    "hidden_size": 256,
    "intermediate_size": 384,  # Two ranks split a group of 128.
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
}
MLA = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 0,
}
QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "norm_topk_prob": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"factor": 4.0, "original_max_position_embeddings": 64}

CONFIGS = {
    "dense": TINY | QWEN2,
    "moe": TINY
    | QWEN3_MOE
    | {"head_dim": 64, "moe_intermediate_size": 384, "num_experts": 4, "num_experts_per_tok": 2},
    "tied": TINY | QWEN2 | {"tie_word_embeddings": True},
    # Other ways to name, fuse and share layers.
    "llama": TINY | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
    "phi3": TINY
    | {
        "model_type": "phi3",
        "architectures": ["Phi3ForCausalLM"],
        "pad_token_id": 0,
        "eos_token_id": 1,
    },
    "mixtral": TINY
    | {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 4},
    "qwen2_moe": TINY
    | {"model_type": "qwen2_moe", "architectures": ["Qwen2MoeForCausalLM"], "num_experts": 4}
    | {
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 256,
    },
    "gpt_oss": TINY
    | {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "head_dim": 64}
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 352}
    | {"rope_parameters": YARN},
    # Its experts have no gate.
    "nemotron": TINY
    | {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "head_dim": 64}
    | {"layers_block_type": ["attention", "moe"], "mlp_hidden_act": "relu2"}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 480}
    | {"moe_shared_expert_intermediate_size": 256},
    "gemma4_moe": TINY
    | {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "head_dim": 64}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    "mla": TINY
    | MLA
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 256,
        "moe_intermediate_size": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
    },
}


def sizes(hidden, inner, layers, heads, kv_heads, vocabulary, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        **more,
    }


_QWEN3_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}

# Real sizes, in configs that are reconstructed and not the published files.
FULL_SIZE = {
    "DeepSeek-R1-Distill-Qwen-14B": QWEN2 | sizes(5120, 13824, 48, 40, 8, 152064),
    "DeepSeek-R1-Distill-Qwen-32B": QWEN2 | sizes(5120, 27648, 64, 40, 8, 152064),
    "Qwen3-235B-A22B": QWEN3_MOE
    | sizes(4096, 12288, 94, 64, 4, 151936, moe_intermediate_size=1536, **_QWEN3_EXPERTS),
    "Qwen3-Coder-30B-A3B": QWEN3_MOE
    | sizes(2048, 5472, 48, 32, 4, 151936, moe_intermediate_size=768, **_QWEN3_EXPERTS),
    "DeepSeek-V3.1": MLA
    | sizes(7168, 18432, 61, 128, 128, 129280, moe_intermediate_size=2048, q_lora_rank=1536)
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
    | {"first_k_dense_replace": 3, "routed_scaling_factor": 2.5},
    "Mistral-Small-3.1-24B": {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": sizes(5120, 32768, 40, 32, 8, 131072, head_dim=128, model_type="mistral"),
        "vision_config": {"model_type": "pixtral", "image_size": 1540, "patch_size": 14},
    },
    "Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "tie_word_embeddings": False,
        "text_config": sizes(5120, 17408, 64, 24, 4, 248320, head_dim=256)
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 48, "full_attention_interval": 4},
        "vision_config": _TOWER
        | {"depth": 27, "out_hidden_size": 5120, "deepstack_visual_indexes": []},
    },
    "Gemma-4-31B": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "tie_word_embeddings": True,
        "text_config": sizes(5376, 21504, 60, 32, 16, 262144, tie_word_embeddings=True)
        | {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 4}
        | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024},
        "vision_config": _TOWER
        | {"num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16}
        | {"head_dim": 72, "standardize": True},
    },
}

FULL_SIZE_FLOATS = {
    "Gemma-4-26B-A4B": CONFIGS["gemma4_moe"]
    | sizes(2816, 2112, 30, 16, 8, 262144, head_dim=256, global_head_dim=512)
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    | {"tie_word_embeddings": True},
    "gpt-oss-20b": {"model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"]}
    | sizes(2880, 2880, 24, 64, 8, 201088, head_dim=64, max_position_embeddings=131072)
    | {"num_local_experts": 32, "num_experts_per_tok": 4},
}

LLAMA_8B = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]} | sizes(
    4096, 14336, 32, 32, 8, 128256, max_position_embeddings=131072
)


def _few(model_type, architecture, layers=4, heads=16, kv_heads=4, **more):
    widths = sizes(2048, 4096, layers, heads, kv_heads, 32000, max_position_embeddings=32768)
    return {"model_type": model_type, "architectures": [architecture], **widths, **more}


_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 512}
_DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
_TIED = {"tie_word_embeddings": True}

# A few layers of real width, for each way to keep a cache or to name and share tensors.
KINDS = {
    "llama, tied": _few("llama", "LlamaForCausalLM", kv_heads=1, **_TIED),
    "mistral, windowed": _few("mistral", "MistralForCausalLM", sliding_window=4096),
    "phi3": _few("phi3", "Phi3ForCausalLM", pad_token_id=0, eos_token_id=1),
    "qwen3": _few("qwen3", "Qwen3ForCausalLM", head_dim=128),
    "mixtral": _few("mixtral", "MixtralForCausalLM", num_local_experts=4),
    "qwen2_moe": _few("qwen2_moe", "Qwen2MoeForCausalLM", num_experts=4, **_ROUTED),
    "glm4_moe": _few("glm4_moe", "Glm4MoeForCausalLM", n_routed_experts=4, head_dim=128, **_ROUTED),
    "gemma2": _few("gemma2", "Gemma2ForCausalLM", **_TIED),
    "gemma3": _few("gemma3_text", "Gemma3ForCausalLM", 14, sliding_window=1024, **_TIED),
    "gemma4": _few("gemma4_text", "Gemma4ForCausalLM", 12, kv_heads=8, **_TIED)
    | {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    | {"hidden_size_per_layer_input": 0, "sliding_window": 1024},
    "deepseek_v3": _few("deepseek_v3", "DeepseekV3ForCausalLM", kv_heads=16, q_lora_rank=512)
    | MLA
    | _ROUTED
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "qwen3_next": _few("qwen3_next", "Qwen3NextForCausalLM", 8, num_experts=4, **_ROUTED)
    | _DELTA_NET,
    "qwen3_5": _few("qwen3_5_text", "Qwen3_5ForCausalLM", 8, mamba_ssm_dtype="float32")
    | _DELTA_NET,
    "granite hybrid": _few("granitemoehybrid", "GraniteMoeHybridForCausalLM", num_local_experts=0)
    | {"layer_types": ["mamba", "mamba", "attention", "mamba"], "shared_intermediate_size": 4096}
    | {"mamba_n_heads": 64, "mamba_d_state": 128, "mamba_d_head": 64, "mamba_expand": 2},
}
