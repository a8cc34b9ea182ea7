"""Writes GGUF files with seeded random weights. It runs in the engine's Python."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from comparison import shapes, weights
from comparison.shapes import SHAPES, VOCABULARY, Shape

BLOCK = 32
NAMES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write(folder: Path, shape: Shape, is_quantized: bool) -> None:
    """Q4_0 with a tied Q8_0 head, or else float16 for llama.cpp's quantizer to work on.

    llama.cpp's benchmarks feed token ids, so the tokenizer is there only if `folder` holds one.
    """
    import gguf

    rng = np.random.default_rng(weights.SEED)
    architecture = "qwen3moe" if shape.experts else "qwen35" if shape.linear_heads else "llama"
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_0" if is_quantized else "MOSTLY_F16"])
    _add_sizes(writer, shape)
    _add_tokenizer(writer, folder / "tokenizer.json")

    def add_matrix(name: str, *sizes: int, bits: int = 4, spread: float | None = None) -> None:
        spread = spread or sizes[-1] ** -0.5
        if not is_quantized:
            values = rng.standard_normal(sizes, np.float32) * spread
            writer.add_tensor(f"{name}.weight", values.astype(np.float16))
            return
        blocks = math.prod(sizes) // BLOCK
        codes = weights.random_codes(rng, blocks * BLOCK, bits)
        if bits == 8:
            codes ^= 0x80  # Q8_0's codes are signed.
        scales = weights.random_scales(rng, blocks, bits, spread).view(np.uint8)
        data = np.hstack([scales.reshape(blocks, -1), codes.reshape(blocks, -1)])
        kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
        writer.add_tensor(f"{name}.weight", data.reshape(*sizes[:-1], -1), raw_dtype=kind)

    add_matrix("token_embd", VOCABULARY, shape.hidden, bits=8, spread=weights.EMBEDDING_SPREAD)
    writer.add_tensor("output_norm.weight", np.ones(shape.hidden, np.float32))
    suffix, stack = ("_exps", [shape.experts]) if shape.experts else ("", [])
    for layer in range(shape.layers):
        for name, values in _floats(rng, shape, layer).items():
            writer.add_tensor(f"blk.{layer}.{name}", values.astype(np.float32))
        for columns, readers in shape.attention(layer):
            for name, rows in readers.items():
                add_matrix(f"blk.{layer}.{NAMES[name]}", rows, columns)
        for name in ("ssm_alpha", "ssm_beta") if shape.is_linear(layer) else ():
            add_matrix(f"blk.{layer}.{name}", shape.linear_heads, shape.hidden)
        for columns, readers in shape.feed_forward():
            for name, rows in readers.items():
                add_matrix(f"blk.{layer}.{NAMES[name]}{suffix}", *stack, rows, columns)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _floats(rng: np.random.Generator, shape: Shape, layer: int) -> dict[str, np.ndarray]:
    """The tensors of a layer that llama.cpp's quantizer leaves in float32."""
    plain = weights.unquantized(rng, shape, layer)
    second = "post_attention_norm" if shape.linear_heads else "ffn_norm"
    found = {f"{norm}.weight": np.ones(shape.hidden) for norm in ("attn_norm", second)}
    if shape.experts:
        found["ffn_gate_inp.weight"] = plain["mlp.gate.weight"]
    if "self_attn.q_norm.weight" in plain:
        found |= {f"attn_{of}_norm.weight": np.ones(shape.head_size) for of in "qk"}
    if shape.is_linear(layer):
        found |= {
            "ssm_conv1d.weight": plain["linear_attn.conv1d.weight"][:, 0],
            "ssm_a": -np.exp(plain["linear_attn.A_log"]),
            "ssm_dt.bias": plain["linear_attn.dt_bias"],
            "ssm_norm.weight": plain["linear_attn.norm.weight"],
        }
    return found


def _add_sizes(writer: Any, shape: Shape) -> None:
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.rotary_size)
    writer.add_context_length(shapes.LONGEST)
    writer.add_rope_freq_base(shapes.ROPE_BASE)
    writer.add_layer_norm_rms_eps(shapes.NORM_EPSILON)
    writer.add_vocab_size(VOCABULARY)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.chosen)
        writer.add_expert_feed_forward_length(shape.mlp)
    if shape.linear_heads:
        writer.add_rope_dimension_sections([*shape.mrope_sections, 0])
        writer.add_full_attention_interval(shapes.FULL_ATTENTION_INTERVAL)
        writer.add_ssm_conv_kernel(shapes.CONVOLUTION)
        writer.add_ssm_inner_size(shape.linear_width)
        writer.add_ssm_state_size(shapes.LINEAR_HEAD_SIZE)
        writer.add_ssm_time_step_rank(shape.linear_heads)
        writer.add_ssm_group_count(shape.linear_heads)


def _add_tokenizer(writer: Any, file: Path) -> None:
    if not file.exists():
        writer.add_tokenizer_model("none")
        return
    model = json.loads(file.read_bytes())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in model["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)


if __name__ == "__main__":
    folder, shape, kind = sys.argv[1:]
    write(Path(folder), SHAPES[shape], is_quantized=kind == "gguf")
