"""Writes checkpoints with seeded random weights. It runs in the engine's Python."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from anycard.checkpoint.encodings import E2M1
from comparison.shapes import GROUP, LONGEST, NORM_EPSILON, ROPE_BASE, SHAPES, VOCABULARY, Shape

SEED = 0
EMBEDDING_SPREAD = 0.02
GGUF_BLOCK = 32
GGUF_NAMES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
GGUF_NAMES |= {"gate": "ffn_gate", "up": "ffn_up", "down": "ffn_down"}
# For each float encoding: compressed-tensors' format, and how it describes the weights.
FLOAT_FORMATS = {
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"num_bits": 4, "strategy": "tensor_group", "group_size": 16},
    ),
    "mxfp4": ("mxfp4-pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 32}),
    "fp8": ("float-quantized", {"num_bits": 8, "strategy": "channel"}),
}
FP4_SPREAD = float(np.mean(np.square(E2M1)) ** 0.5)  # Of evenly drawn codes.
# A matrix's tensors by suffix, given its rows, its columns and an order of those columns.
MatrixMaker = Callable[[np.random.Generator, int, int, np.ndarray], dict[str, Any]]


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
    # GPTQ stores each zero point less one.
    zero_word = 0x77777777 if bits == 4 else 0x7F7F7F7F

    def matrix(
        rng: np.random.Generator, rows: int, columns: int, order: np.ndarray
    ) -> dict[str, Any]:
        groups = columns // GROUP
        scales = random_scales(rng, groups * rows, bits, columns**-0.5)
        codes = random_codes(rng, columns * rows, bits)
        return {
            "qweight": codes.view(np.int32).reshape(-1, rows),
            "qzeros": np.full((groups, rows * bits // 32), zero_word, np.int32),
            "scales": scales.reshape(groups, rows),
            "g_idx": ((order if act_order else np.arange(columns)) // GROUP).astype(np.int32),
        }

    settings = {"bits": bits, "group_size": GROUP, "sym": True, "desc_act": act_order}
    _write_llama(folder, shape, matrix, {"quant_method": "gptq", **settings})


def write_floats(folder: Path, shape: Shape, encoding: str) -> None:
    """A compressed-tensors checkpoint in which only the weights are quantized."""
    import torch

    def matrix(rng: np.random.Generator, rows: int, columns: int, _: np.ndarray) -> dict[str, Any]:
        spread = columns**-0.5
        if encoding == "fp8":
            weights = torch.from_numpy(rng.standard_normal((rows, columns), np.float32) * spread)
            scales = (weights.abs().amax(1, keepdim=True) / 448).bfloat16()
            return {"weight": (weights / scales).to(torch.float8_e4m3fn), "weight_scale": scales}
        codes = rng.integers(256, size=(rows, columns // 2), dtype=np.uint8)
        variation = rng.uniform(0.75, 1.25, (rows, columns // layout["group_size"]))
        if encoding == "mxfp4":
            exponents = np.log2(variation * spread / FP4_SPREAD).round() + 127
            return {"weight_packed": codes, "weight_scale": exponents.astype(np.uint8)}
        return {
            "weight_packed": codes,
            "weight_scale": torch.from_numpy(variation * 256).to(torch.float8_e4m3fn),
            "weight_global_scale": np.array([256 * FP4_SPREAD / spread], np.float32),
        }

    name, layout = FLOAT_FORMATS[encoding]
    weights = {"type": "float", "symmetric": True, "dynamic": False, **layout}
    quantization = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": name,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head"],
    }
    _write_llama(folder, shape, matrix, quantization)


def _write_llama(folder: Path, shape: Shape, matrix: MatrixMaker, quantization: object) -> None:
    import torch
    from safetensors.torch import save_file

    rng = np.random.default_rng(SEED)
    table = rng.standard_normal((VOCABULARY, shape.hidden), np.float32) * EMBEDDING_SPREAD
    tensors = {"model.embed_tokens.weight": torch.from_numpy(table).bfloat16()}
    norms = ["model.norm"]
    for layer in range(shape.layers):
        stem = f"model.layers.{layer}"
        norms += [f"{stem}.input_layernorm", f"{stem}.post_attention_layernorm"]
        for columns, readers in shape.linears():
            # The order comes from the input's statistics, so its readers share one.
            order = rng.permutation(columns)
            for name, rows in readers.items():
                block = "self_attn" if name in ("q", "k", "v", "o") else "mlp"
                for part, values in matrix(rng, rows, columns, order).items():
                    tensors[f"{stem}.{block}.{name}_proj.{part}"] = torch.as_tensor(values)
    tensors |= {f"{norm}.weight": torch.ones(shape.hidden).bfloat16() for norm in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_config(shape, quantization), indent=2))


def _config(shape: Shape, quantization: object) -> dict[str, object]:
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
        "quantization_config": quantization,
    }


def write_gguf(folder: Path, shape: Shape, is_quantized: bool = True) -> None:
    """Q4_0 with a tied Q8_0 head, or else float16 for llama.cpp's quantizer to work on.

    llama.cpp's benchmarks feed token ids, so the tokenizer is there only if `folder` holds one.
    """
    import gguf

    rng = np.random.default_rng(SEED)
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_0" if is_quantized else "MOSTLY_F16"])
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.mlp)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_context_length(LONGEST)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_layer_norm_rms_eps(NORM_EPSILON)
    writer.add_vocab_size(VOCABULARY)
    _add_tokenizer(writer, folder / "tokenizer.json")

    def add_matrix(name: str, rows: int, columns: int, bits: int, spread: float) -> None:
        if not is_quantized:
            weights = rng.standard_normal((rows, columns), np.float32) * spread
            writer.add_tensor(f"{name}.weight", weights.astype(np.float16))
            return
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


def main(folder: str, shape: str, kind: str) -> None:
    if kind.startswith("gguf"):
        write_gguf(Path(folder), SHAPES[shape], is_quantized=kind == "gguf")
    elif kind in FLOAT_FORMATS:
        write_floats(Path(folder), SHAPES[shape], kind)
    else:
        write_gptq(Path(folder), SHAPES[shape], 8 if kind == "8bit" else 4, kind == "act-order")


if __name__ == "__main__":
    main(*sys.argv[1:])
