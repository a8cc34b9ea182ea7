"""Writes safetensors checkpoints with seeded random weights. It runs in the engine's Python."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from anycard.checkpoint.encodings import E2M1
from comparison import shapes
from comparison.shapes import GROUP, SHAPES, VOCABULARY, Shape

SEED = 0
EMBEDDING_SPREAD = 0.02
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
    _write_model(folder, shape, matrix, {"quant_method": "gptq", **settings})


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
    _write_model(folder, shape, matrix, quantization)


def _write_model(folder: Path, shape: Shape, matrix: MatrixMaker, quantization: object) -> None:
    import torch
    from safetensors.torch import save_file

    rng = np.random.default_rng(SEED)
    table = rng.standard_normal((VOCABULARY, shape.hidden), np.float32) * EMBEDDING_SPREAD
    plain = {"model.embed_tokens.weight": table, "model.norm.weight": _neutral(shape, shape.hidden)}
    tensors = {}
    mlps = [f"mlp.experts.{expert}" for expert in range(shape.experts)] or ["mlp"]
    for layer in range(shape.layers):
        stem = f"model.layers.{layer}"
        plain |= {f"{stem}.{name}": one for name, one in unquantized(rng, shape, layer).items()}
        inputs = [*shape.attention(layer), *(one for m in mlps for one in shape.feed_forward(m))]
        for columns, readers in inputs:
            # The order comes from the input's statistics, so its readers share one.
            order = rng.permutation(columns)
            for name, rows in readers.items():
                for part, values in matrix(rng, rows, columns, order).items():
                    tensors[f"{stem}.{name}.{part}"] = torch.as_tensor(values)
    tensors |= {name: torch.from_numpy(values).bfloat16() for name, values in plain.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(_config(shape, quantization), indent=2))


def _neutral(shape: Shape, width: int) -> np.ndarray:
    """The weights of a norm that scales by one. Qwen3.5 stores them less one."""
    return np.full(width, 0 if shape.linear_heads else 1, np.float32)


def unquantized(rng: np.random.Generator, shape: Shape, layer: int) -> dict[str, np.ndarray]:
    """The tensors of a layer that quantizers leave in 16 bits."""

    def normal(*sizes: int) -> np.ndarray:
        return rng.standard_normal(sizes, np.float32) * sizes[-1] ** -0.5

    norms = ("input_layernorm", "post_attention_layernorm")
    found = {f"{norm}.weight": _neutral(shape, shape.hidden) for norm in norms}
    if shape.experts:
        found["mlp.gate.weight"] = normal(shape.experts, shape.hidden)
    if shape.is_linear(layer):
        heads = shape.linear_heads
        found |= {
            "linear_attn.in_proj_a.weight": normal(heads, shape.hidden),
            "linear_attn.in_proj_b.weight": normal(heads, shape.hidden),
            "linear_attn.conv1d.weight": normal(3 * shape.linear_width, 1, shapes.CONVOLUTION),
            "linear_attn.A_log": np.full(heads, -2, np.float32),
            "linear_attn.dt_bias": np.zeros(heads, np.float32),
            "linear_attn.norm.weight": np.ones(shapes.LINEAR_HEAD_SIZE, np.float32),
        }
    elif shape.experts or shape.linear_heads:
        found |= {f"self_attn.{of}_norm.weight": _neutral(shape, shape.head_size) for of in "qk"}
    return found


def _config(shape: Shape, quantization: object) -> dict[str, object]:
    config: dict[str, object] = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.mlp,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_size,
        "hidden_act": "silu",
        "vocab_size": VOCABULARY,
        "tie_word_embeddings": True,
        "max_position_embeddings": shapes.LONGEST,
        "rope_theta": shapes.ROPE_BASE,
        "rms_norm_eps": shapes.NORM_EPSILON,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "quantization_config": quantization,
    }
    if shape.experts:
        config |= {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.chosen,
            "moe_intermediate_size": shape.mlp,
            "norm_topk_prob": True,
        }
    if shape.linear_heads:
        kinds = ("full_attention", "linear_attention")
        config |= {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "layer_types": [kinds[shape.is_linear(layer)] for layer in range(shape.layers)],
            "linear_num_key_heads": shape.linear_heads,
            "linear_num_value_heads": shape.linear_heads,
            "linear_key_head_dim": shapes.LINEAR_HEAD_SIZE,
            "linear_value_head_dim": shapes.LINEAR_HEAD_SIZE,
            "linear_conv_kernel_dim": shapes.CONVOLUTION,
            "attn_output_gate": True,
            "mamba_ssm_dtype": "float32",
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": config.pop("rope_theta"),
                "partial_rotary_factor": shape.rotary_size / shape.head_size,
                "mrope_section": shape.mrope_sections,
                "mrope_interleaved": True,
            },
        }
    return config


def main(folder: str, shape: str, kind: str) -> None:
    if kind in FLOAT_FORMATS:
        write_floats(Path(folder), SHAPES[shape], kind)
    else:
        write_gptq(Path(folder), SHAPES[shape], 8 if kind == "8bit" else 4, kind == "act-order")


if __name__ == "__main__":
    main(*sys.argv[1:])
