"""What vLLM logged on real cards, and checkpoints of those models made from their sizes.

The figures of ROWS are from kyuz0/amd-r9700-vllm-toolboxes, lipaul/MixedInt4-AutoRound, vLLM's issue
19098, vllm-project/recipes' pull request 810 and ai-coding.wiselychen.com. Each of HYBRIDS names its
source. Which matrices are quantized, and in what groups, is assumed from each release's name.
"""

import json
import re
from dataclasses import dataclass, field

from anycard.check import verdict
from anycard.checkpoint import reader
from anycard.hardware import catalog
from support import checkpoints, drafters, hollow, models

GIB = 1 << 30
LONG = {"max_position_embeddings": 131072}
MROPE = {"rope_type": "default", "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
QWEN3_5 = {"max_position_embeddings": 262144, "mamba_ssm_dtype": "float32"}
QWEN3_5 |= {"mtp_num_hidden_layers": 1, "rope_parameters": MROPE}
DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "head_dim": 256}
DELTA_NET |= {"moe_intermediate_size": 512}
GPT_OSS = models.sizes(2880, 2880, 24, 64, 8, 201088, head_dim=64, num_local_experts=32) | {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    **LONG,
}


def _packed(config, format=None, pattern=hollow.LINEAR):
    return lambda: hollow.pack(config, checkpoints.tensor_shapes(config), format, pattern)


def _qwen_27b(format=None, pattern=hollow.LINEAR, **settings):
    config = models.FULL_SIZE["Qwen3.5-27B"]
    config = config | {"text_config": config["text_config"] | QWEN3_5}

    def make():
        shapes = checkpoints.tensor_shapes(config) | drafters.qwen_mtp(config["text_config"])
        packed, tensors = hollow.pack(config, shapes, format, pattern)
        if settings:
            packed["quantization_config"] = packed["quantization_config"] | settings
        return packed, tensors

    return make


def _qwen_35b():
    """As NVIDIA releases it: attention in FP8, and the experts and the head in NVFP4."""
    text = models.sizes(2048, 512, 40, 16, 2, 248320, num_experts=256, num_experts_per_tok=8)
    text |= QWEN3_5 | DELTA_NET | {"shared_expert_intermediate_size": 512}
    config = models.FULL_SIZE["Qwen3.5-27B"] | {"model_type": "qwen3_5_moe", "text_config": text}
    config["architectures"] = ["Qwen3_5MoeForConditionalGeneration"]
    config["vision_config"] = config["vision_config"] | {"out_hidden_size": 2048}
    _, tensors = _packed(config, "nvfp4", r"experts?\..*_proj$|^lm_head")()
    layers = {}
    for name, (dtype, shape) in list(tensors.items()):
        module = name.removesuffix(".weight")
        if dtype == "U8":
            layer = re.sub(r"(?<=experts)\.\d+.*", "", module)
            layers[layer] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        elif re.search(hollow.LINEAR, module):
            layers[module], tensors[name] = {"quant_algo": "FP8"}, ("F8_E4M3", shape)
            tensors |= {f"{module}.{kind}_scale": ("F32", ()) for kind in ("weight", "input")}
    mixed = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": layers,
    }
    return config | {"quantization_config": mixed}, tensors


def _qwen_next():
    config = {"model_type": "qwen3_next", "architectures": ["Qwen3NextForCausalLM"], **DELTA_NET}
    config |= models.sizes(2048, 5120, 48, 16, 2, 151936, num_experts=512, num_experts_per_tok=10)
    config |= {"shared_expert_intermediate_size": 512, "max_position_embeddings": 262144}
    config, tensors = _packed(config, "gptq-4-32", r"experts\.\d+\..*_proj$")()
    config["quantization_config"] = config["quantization_config"] | {
        "dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}
    }
    return config, tensors


def _mistral():
    config = models.FULL_SIZE["Mistral-Small-3.1-24B"]
    config, tensors = _packed(config | {"text_config": config["text_config"] | LONG}, "w4a16")()
    ignored = {"ignore": ["lm_head", "re:.*vision_tower.*", "re:.*multi_modal_projector.*"]}
    return config | {"quantization_config": config["quantization_config"] | ignored}, tensors


def _gpt_oss():
    config, tensors = _packed(GPT_OSS)()
    tensors = {name: one for name, one in tensors.items() if ".experts." not in name}
    for layer in range(24):
        for leaf, rows in (("gate_up_proj", 5760), ("down_proj", 2880)):
            name = f"model.layers.{layer}.mlp.experts.{leaf}"
            tensors[f"{name}_blocks"] = "U8", (32, rows, 90, 16)
            tensors[f"{name}_scales"] = "U8", (32, rows, 90)
            tensors[f"{name}_bias"] = "BF16", (32, rows)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, tensors


def _auto_round(format):
    return _qwen_27b(format, dynamic={"-:.*visual.*": {}, "-:.*in_proj_[ab]": {}})


CHECKPOINTS = {
    "Llama-3.1-8B": _packed(models.LLAMA_8B),
    "Mistral-Small-3.1 W4": _mistral,
    "Qwen3-Coder-30B W4": _packed(models.FULL_SIZE["Qwen3-Coder-30B-A3B"] | LONG, "w4a16"),
    "gpt-oss-20b": _gpt_oss,
    "Qwen3.5-27B W4 g32": _auto_round("gptq-4-32"),
    "Qwen3.5-27B W2 g32": _auto_round("gptq-2-32"),
    "Qwen3.6-27B W4": _auto_round("gptq"),
    "Qwen3.6-35B-A3B NVFP4": _qwen_35b,
    "Qwen3-Next-80B W4": _qwen_next,
    "Qwen3.5-27B, FP8 at load": _qwen_27b(),
    "Qwen3.8-27B FP8": _qwen_27b("fp8-block"),
    "Qwen3.8-27B NVFP4": _qwen_27b("nvfp4"),
    "Qwen3.6-27B GPTQ": _qwen_27b(
        "gptq", r"language_model.*mlp.*_proj$", dynamic={"-:.*attn.*": {}, "-:.*visual.*": {}}
    ),
}


@dataclass(frozen=True)
class Row:
    model: str
    card: str
    ranks: int
    weights: float | None  # GiB on each card.
    utilization: float | None = None
    length: int | None = None
    caches: tuple[float, ...] = ()  # GiB on each card, for each version of vLLM that was logged.
    args: dict = field(default_factory=dict, repr=False)  # The launch's other options.
    source: str = field(default="", repr=False)


ROWS = [
    Row("Llama-3.1-8B", "r9700", 1, 15.0586, 0.98, 65536, (15.33, 12.73)),
    Row("Llama-3.1-8B", "r9700", 2, 7.582, 0.98, 65536, (22.92, 20.81)),
    Row("Llama-3.1-8B", "rtx-3090", 1, 14.9889, 0.95, 31800, (6.95,)),
    Row("Llama-3.1-8B", "rtx-4090", 1, 14.9889, 0.95, 31800, (6.93,)),
    Row("Llama-3.1-8B", "rtx-5090", 1, 14.9889, 0.95, 65536, (14.31,)),
    Row("Mistral-Small-3.1 W4", "b200", 1, 14.0463, length=8192),  # Logged on an H100.
    Row("Qwen3-Coder-30B W4", "r9700", 1, 16.2266, 0.98, 24576, (14.08, 11.81)),
    Row("Qwen3-Coder-30B W4", "r9700", 2, 8.1992, 0.98, 24576, (22.22,)),
    Row("Qwen3-Coder-30B W4", "r9700", 2, 8.1992, 0.95, 24576, (19.36,)),
    Row("Qwen3-Coder-30B W4", "rtx-3090", 1, 15.6116, 0.9, 24576, (5.08,)),
    Row("Qwen3-Coder-30B W4", "rtx-4090", 1, 15.6116, 0.9, 24576, (5.07,)),
    Row("Qwen3-Coder-30B W4", "rtx-5090", 1, 15.6117, 0.9, 24576, (12.06,)),
    Row("gpt-oss-20b", "r9700", 1, 14.3066, 0.98, 32768, (15.77, 13.34)),
    Row("gpt-oss-20b", "r9700", 2, 7.4551, 0.98, 32768, (22.75,)),
    Row("gpt-oss-20b", "r9700", 2, 7.4551, 0.95, 32768, (19.83,)),
    Row("gpt-oss-20b", "rtx-3090", 1, 13.7194, 0.9, 16384, (7.12,)),
    Row("gpt-oss-20b", "rtx-4090", 1, 13.7194, 0.9, 16384, (7.11,)),
    Row("gpt-oss-20b", "rtx-5090", 1, 13.7194, 0.95, 32768, (15.37,)),
    Row("Qwen3.5-27B W2 g32", "arc-pro-b70", 1, 12.84, length=4096),
    Row("Qwen3.5-27B, FP8 at load", "arc-pro-b70", 1, 27.99, length=4096),
    Row("Qwen3.8-27B FP8", "rtx-5090", 2, 14.28, length=262144),
    Row("Qwen3.8-27B NVFP4", "rtx-5090", 2, 12.02, length=262144),
    Row("Qwen3.6-27B GPTQ", "rtx-5090", 1, 27.51),
]

CLUB = "https://github.com/noonghunna/club-3090"
TWO_LONG = {"kv-cache-dtype": "fp8", "max-num-seqs": 2, "max-num-batched-tokens": 8192}
MTP = {"speculative-config": json.dumps({"method": "mtp", "num_speculative_tokens": 3})}
# HIDDEN_COPIES, FEW_GRAPHS, COLLECTIVES and VISIBLE in `anycard.check` were taken from these logs.
FITTED = [
    # The same launch held 270,930 tokens, by models/qwen3.8-27b/vllm/compose/dual/fp8/mtp.yml there.
    Row("Qwen3.8-27B FP8", "rtx-3090", 2, None, 0.92, 262144, (4.76,), TWO_LONG | MTP,
        f"{CLUB}/pull/1139"),
    Row("Qwen3.5-27B W4 g32", "arc-pro-b70", 1, 18.52, 0.95, 8192, (3.99,),
        {"max-num-seqs": 16, "max-num-batched-tokens": 4096},
        "https://github.com/lipaul/MixedInt4-AutoRound/blob/69cde95/logs/xpu_vllm_smoke.log"),
    # Its options are assumed to be those of that project's launch above.
    Row("Qwen3.8-27B FP8", "rtx-5090", 2, None, 0.92, 262144, (12.26,), TWO_LONG | MTP,
        f"{CLUB}/issues/1087"),
]  # fmt: skip
HELD_OUT = [
    Row("Qwen3.8-27B FP8", "rtx-3090", 2, None, 0.92, 131072, (4.99,), TWO_LONG,
        "https://github.com/mitchross/talos-argocd-proxmox/pull/1995"),
    # Qwen3.6-27B, which has the same shapes, on vLLM 0.24. The weights are from issue 602. In this
    # row and the next, three drafted tokens are inferred from the cache's bytes for each token.
    Row("Qwen3.8-27B FP8", "rtx-3090", 2, 14.68, 0.92, 262144, (5.33,), TWO_LONG | MTP,
        f"{CLUB}/pull/594"),
    Row("Qwen3.6-27B W4", "rtx-3090", 2, None, 0.92, 262144, (11.05,), TWO_LONG | MTP,
        f"{CLUB}/issues/642"),
    Row("Qwen3.6-35B-A3B NVFP4", "rtx-5090", 1, None, 0.92, 131072, (5.98,),
        TWO_LONG | {"max-num-seqs": 1, "limit-mm-per-prompt": '{"image": 2, "audio": 0}'},
        f"{CLUB}/issues/612"),
    Row("Qwen3-Next-80B W4", "r9700", 2, 23.502, 0.98, 16384, (7.09,), {"max-num-seqs": 32},
        "https://github.com/kyuz0/amd-r9700-vllm-toolboxes/tree/18a88f1/benchmarks"),
]  # fmt: skip
HYBRIDS = FITTED + HELD_OUT


def judge(row, scratch, reserve=True):
    """Without `reserve`, nothing is kept free beyond the utilization, as in the logged versions."""
    folder = scratch / row.model
    if not folder.exists():
        hollow.save(folder, *CHECKPOINTS[row.model]())
    args = {
        "max-model-len": row.length,
        "gpu-memory-utilization": row.utilization,
        "quantization": "fp8" * row.model.endswith("at load"),
    }
    given = {name: str(value) for name, value in (args | row.args).items() if value}
    if not reserve:
        given["enable-extensible-kv-cache"] = False
    cards = [catalog.gpu_named(row.card)] * row.ranks
    return verdict.judge(reader.load(str(folder)), cards, given, as_written=True)
