"""Tiny GGUF files with random blocks, written and read back by the `gguf` package.

A case's format is "gguf" and a type, such as "gguf Q4_K". Its overrides name other types.
The package is imported only when it is needed, so that other formats do without it.
"""

import re

import numpy as np
import torch

ARCHITECTURES = {
    "qwen2": "QWEN2",
    "qwen3_moe": "QWEN3MOE",
    "gpt_oss": "GPT_OSS",
}
MATRIX = re.compile(r"(_proj|embed_tokens|lm_head)\.weight$")
EXPERT = re.compile(r"(.*\.experts)\.\d+\.(.*)")
SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
MIN_OVER_SCALE = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}  # These centre the weights.


def is_gguf(case):
    return case.format.startswith("gguf")


def type_of(case, name):
    """None for a tensor that stays in float32."""
    if not MATRIX.search(name):
        return None
    usual = case.format.split()[1]
    return next((kind for rule, kind in case.overrides if re.search(rule, name)), usual)


def pack(kind, rows, columns, spread, rng):
    """The type with the matrix's bytes, and its weights."""
    import gguf

    own = gguf.GGMLQuantizationType[kind]
    block, size = gguf.GGML_QUANT_SIZES[own]
    data = rng.integers(256, size=(rows * columns // block, size), dtype=np.uint8)

    def weights_with(scales):
        if kind == "MXFP4":
            data[:, 0] = np.log2(scales).round() + 127
        else:
            halves = [scales, scales * MIN_OVER_SCALE[kind]] if kind in MIN_OVER_SCALE else [scales]
            stored, at = (
                np.stack(halves, 1).astype(np.float16).view(np.uint8),
                SCALE_AT.get(kind, 0),
            )
            data[:, at : at + stored.shape[1]] = stored
        return gguf.dequantize(data.reshape(rows, -1), own)

    unit = spread / weights_with(np.ones(len(data))).std()
    weights = weights_with(unit * rng.uniform(0.7, 1.3, len(data)))
    return (own, data.reshape(rows, -1)), torch.from_numpy(weights.copy())


def save(folder, config, tensors):
    """`tensors` are by transformers' names: torch's, or what `pack` gives."""
    import gguf

    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config["model_type"]]]
    writer = gguf.GGUFWriter(folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    _add_config(writer, config)
    _add_tokenizer(writer, config["vocab_size"])
    names, found = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"]), {}
    for name, tensor in tensors.items():
        kind, data = tensor if isinstance(tensor, tuple) else (None, tensor.float().numpy())
        stacked = EXPERT.sub(r"\1.\2", name.replace(".sinks", ".sinks.weight"))
        own = names.get_name(stacked, try_suffixes=(".weight", ".bias"))
        found.setdefault(own, (kind, []))[1].append(data)
    for name, (kind, parts) in found.items():
        writer.add_tensor(name, np.stack(parts) if "_exps" in name else parts[0], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_config(writer, config):
    import gguf
    import transformers

    built = transformers.AutoConfig.for_model(
        **config | {"rope_parameters": dict(config.get("rope_parameters", {}))}
    )
    rope = built.rope_parameters
    writer.add_block_count(built.num_hidden_layers)
    writer.add_context_length(built.max_position_embeddings)
    writer.add_embedding_length(built.hidden_size)
    writer.add_feed_forward_length(built.intermediate_size)
    writer.add_head_count(built.num_attention_heads)
    writer.add_head_count_kv(built.num_key_value_heads)
    writer.add_layer_norm_rms_eps(built.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if "head_dim" in config:
        writer.add_key_length(built.head_dim)
        writer.add_value_length(built.head_dim)
    if experts := config.get("num_experts") or config.get("num_local_experts"):
        writer.add_expert_count(experts)
        writer.add_expert_used_count(built.num_experts_per_tok)
        writer.add_expert_feed_forward_length(
            config.get("moe_intermediate_size", built.intermediate_size)
        )
    if built.model_type == "gpt_oss":
        writer.add_sliding_window(built.sliding_window)
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_bool("gpt-oss.rope.scaling.yarn_truncate", rope.get("truncate", True))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_tokenizer(writer, size):
    from gguf.vocab import bytes_to_unicode

    single = list(bytes_to_unicode().values())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*single, *(f"a{letter}" for letter in single[: size - len(single)])])
    writer.add_token_merges([f"a {letter}" for letter in single[: size - len(single)]])
    writer.add_eos_token_id(0)
