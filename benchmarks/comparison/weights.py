"""Writes checkpoints with seeded random weights. It runs in the engine's Python."""

import json
import sys
from pathlib import Path

import numpy as np

from comparison.shapes import GROUP, LONGEST, NORM_EPSILON, ROPE_BASE, SHAPES, VOCABULARY, Shape

SEED = 0
EMBEDDING_SPREAD = 0.02
GGUF_BLOCK = 32
GGUF_NAMES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
GGUF_NAMES |= {"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}


def random_codes(rng: np.random.Generator, count: int, bits: int) -> np.ndarray:
    """`count` packed codes, as bytes. Code 0 becomes the zero point, for a mean weight of zero."""
    table = np.arange(256)
    for shift in range(0, 8, bits):
        is_zero = (table >> shift) % (1 << bits) == 0
        table += is_zero << (shift + bits - 1)
    return table.astype(np.uint8)[np.frombuffer(rng.bytes(count * bits // 8), np.uint8)]


def random_scales(rng: np.random.Generator, count: int, bits: int, spread: float) -> np.ndarray:
    """Scales that give evenly drawn codes about the standard deviation `spread`."""
    return (rng.uniform(0.75, 1.25, count) * spread * 12**0.5 / (1 << bits)).astype(np.float16)


def write_gptq(folder: Path, shape: Shape, bits: int, act_order: bool) -> None:
    import torch
    from safetensors.torch import save_file

    rng = np.random.default_rng(SEED)
    table = rng.standard_normal((VOCABULARY, shape.hidden), np.float32) * EMBEDDING_SPREAD
    tensors = {"model.embed_tokens.weight": torch.from_numpy(table).bfloat16()}
    norms = ["model.norm"]
    # GPTQ stores each zero point less one.
    zero_word = 0x77777777 if bits == 4 else 0x7F7F7F7F
    for layer in range(shape.layers):
        stem = f"model.layers.{layer}"
        norms += [f"{stem}.input_layernorm", f"{stem}.post_attention_layernorm"]
        for columns, readers in shape.linears():
            # The order comes from the input's statistics, so its readers share one.
            shuffled = rng.permutation(columns)
            g_idx = (shuffled if act_order else np.arange(columns)) // GROUP
            groups = columns // GROUP
            for name, rows in readers.items():
                block = "self_attn" if name in ("q", "k", "v", "o") else "mlp"
                scales = random_scales(rng, groups * rows, bits, columns**-0.5)
                codes = random_codes(rng, columns * rows, bits)
                parts = {
                    "qweight": codes.view(np.int32).reshape(-1, rows),
                    "qzeros": np.full((groups, rows * bits // 32), zero_word, np.int32),
                    "scales": scales.reshape(groups, rows),
                    "g_idx": g_idx.astype(np.int32),
                }
                for part, values in parts.items():
                    tensors[f"{stem}.{block}.{name}_proj.{part}"] = torch.from_numpy(values)
    tensors |= {f"{norm}.weight": torch.ones(shape.hidden).bfloat16() for norm in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_config(shape, bits, act_order), indent=2))


def _config(shape: Shape, bits: int, act_order: bool) -> dict[str, object]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "hidden_act": "silu",
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
        "max_position_embeddings": LONGEST,
        "rope_theta": ROPE_BASE,
        "rms_norm_eps": NORM_EPSILON,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "quantization_config": {
            "quant_method": "gptq",
            "bits": bits,
            "group_size": GROUP,
            "sym": True,
            "desc_act": act_order,
        },
    }


def write_gguf(folder: Path, shape: Shape) -> None:
    """Q4_0 with a tied Q8_0 head. The benchmark programs feed token ids, so it has no tokenizer."""
    import gguf

    rng = np.random.default_rng(SEED)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_context_length(LONGEST)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")

    def add_matrix(name: str, rows: int, columns: int, bits: int, spread: float) -> None:
        blocks = rows * columns // GGUF_BLOCK
        codes = random_codes(rng, rows * columns, bits)
        if bits == 8:
            codes ^= 0x80  # Q8_0's codes are signed.
        scales = random_scales(rng, blocks, bits, spread).view(np.uint8)
        data = np.hstack([scales.reshape(blocks, -1), codes.reshape(blocks, -1)])
        kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
        writer.add_tensor(f"{name}.weight", data.reshape(rows, -1), raw_dtype=kind)

    ones = np.ones(shape.hidden, np.float32)
    add_matrix("token_embd", VOCABULARY, shape.hidden, 8, EMBEDDING_SPREAD)
    writer.add_tensor("output_norm.weight", ones)
    for layer in range(shape.layers):
        writer.add_tensor(f"blk.{layer}.attn_norm.weight", ones)
        writer.add_tensor(f"blk.{layer}.ffn_norm.weight", ones)
        for columns, readers in shape.linears():
            for name, rows in readers.items():
                add_matrix(f"blk.{layer}.{GGUF_NAMES[name]}", rows, columns, 4, columns**-0.5)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main(folder: str, shape: str, kind: str) -> None:
    if kind == "gguf":
        write_gguf(Path(folder), SHAPES[shape])
    else:
        write_gptq(Path(folder), SHAPES[shape], 8 if kind == "8bit" else 4, kind == "act-order")


if __name__ == "__main__":
    main(*sys.argv[1:])
