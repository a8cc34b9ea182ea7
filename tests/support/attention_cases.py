"""Launches that an attention backend refuses, and their nearest neighbours that it takes."""

from dataclasses import dataclass, field

from support import hollow, models

KV_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
KV_SCHEME |= {"symmetric": True}
# The format of a checkpoint that asks for an FP8 cache, and how its config does so.
CACHES = {
    None: (None, {}),
    "modelopt": ("nvfp4", {"kv_cache_scheme": KV_SCHEME}),
    "compressed-tensors": ("w4a16", {"kv_cache_scheme": KV_SCHEME}),
    "asymmetric": ("w4a16", {"kv_cache_scheme": KV_SCHEME | {"symmetric": False}}),
    "no wish": ("nvfp4", {}),
    "by head": ("w4a16", {"kv_cache_scheme": KV_SCHEME | {"strategy": "attn_head"}}),
}
_GEMMA4 = {"model_type": "gemma4_text", "architectures": ["Gemma4ForCausalLM"], "head_dim": 256}
_GEMMA4 |= {"global_head_dim": 512, "hidden_size_per_layer_input": 0, "sliding_window": 64}
MODELS = {
    "llama": models.CONFIGS["llama"],
    "heads of 96": models.CONFIGS["llama"] | {"head_dim": 96},
    "mla": models.CONFIGS["mla"],
    "odd mla": models.CONFIGS["mla"] | {"v_head_dim": 64},
    "gemma4": models.TINY | _GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"]},
    "sinks": models.CONFIGS["gpt_oss"],
}


@dataclass(frozen=True)
class Launch:
    card: str  # A stand-in.
    model: str
    options: dict = field(default_factory=dict)
    code: str | None = None  # None: it starts.
    said: str = ""
    cache: str | None = None
    config: dict = field(default_factory=dict)

    def checkpoint(self):
        config = MODELS[self.model] | self.config
        format, settings = CACHES[self.cache]
        config, tensors = hollow.pack(config, _shapes(config), format)
        if format:
            config["quantization_config"] = config["quantization_config"] | settings
        return config, tensors


def _shapes(config):
    found = hollow.shapes(config)
    if config["model_type"] == "gemma4_text":  # The last layer has larger heads.
        larger = hollow.shapes(config | {"head_dim": config["global_head_dim"]})
        found |= {name: shape for name, shape in larger.items() if "layers.1." in name}
    if config["model_type"] == "gpt_oss":
        found |= {f"model.layers.{number}.self_attn.sinks": (4,) for number in (0, 1)}
    return found


FP8, E5M2 = {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_e5m2"}
BF16 = {"kv_cache_dtype": "bfloat16"}
TRITON, FLASHINFER = {"attention_backend": "TRITON_ATTN"}, {"attention_backend": "FLASHINFER"}
DTYPE, KERNEL = "dtype-unsupported", "wrong-kernel-for-card"
ALL = {
    "Llama, FP8": Launch("sm_86", "llama", FP8),
    "Llama, FP8, on Triton": Launch("sm_86", "llama", FP8 | TRITON, DTYPE, "Triton attention"),
    "heads that FlashInfer lacks, FP8": Launch("sm_86", "heads of 96", FP8, DTYPE, "Triton attention"),
    "sinks, FP8": Launch("sm_86", "sinks", FP8, DTYPE, "Triton attention"),
    "Gemma 4": Launch("sm_86", "gemma4"),
    "Gemma 4, FP8": Launch("sm_86", "gemma4", FP8, DTYPE, "Use --kv-cache-dtype bfloat16"),
    "Gemma 4, FP8, on FlashInfer": Launch("sm_86", "gemma4", FP8 | FLASHINFER),
    "Gemma 4 on FlashAttention": Launch("sm_86", "gemma4", {"attention_backend": "FLASH_ATTN"}, KERNEL, "size 512"),
    "Gemma 4, ModelOpt's cache": Launch("sm_86", "gemma4", {}, DTYPE, "config asks for one", "modelopt"),
    "Gemma 4, ModelOpt's cache, overruled": Launch("sm_86", "gemma4", BF16, cache="modelopt"),
    "Gemma 4, a cache scheme": Launch("sm_86", "gemma4", {}, DTYPE, "config asks for one", "compressed-tensors"),
    "Gemma 4, a cache scheme, overruled": Launch("sm_86", "gemma4", BF16, cache="compressed-tensors"),
    "MLA": Launch("sm_86", "mla"),
    "MLA, FP8": Launch("sm_86", "mla", FP8, DTYPE, "Triton MLA"),
    "MLA, ModelOpt's cache": Launch("sm_86", "mla", {}, DTYPE, "config asks for one", "modelopt"),
    "MLA, a cache scheme": Launch("sm_86", "mla", cache="compressed-tensors"),
    "MLA in float32": Launch("sm_86", "mla", {"dtype": "float32"}, DTYPE, "--dtype bfloat16"),
    "MLA with odd heads": Launch("sm_86", "odd mla", {}, KERNEL, "v_head_dim 64"),
    "a scale for each head": Launch("sm_86", "llama", BF16, KERNEL, "scale for each head", "by head"),
    "an asymmetric cache": Launch("sm_86", "llama", BF16, DTYPE, "only a symmetric", "asymmetric"),
    "ModelOpt, E5M2": Launch("sm_86", "llama", E5M2, DTYPE, "with this checkpoint", "no wish"),
    "Llama, E5M2": Launch("sm_86", "llama", E5M2),
    "another 16-bit cache": Launch("sm_86", "llama", BF16 | {"dtype": "float16"}, DTYPE, "--kv-cache-dtype float16"),
    "blocks of 24": Launch("sm_86", "llama", {"block_size": 24}, KERNEL, "Drop --block-size"),
    "blocks of 48": Launch("sm_86", "llama", {"block_size": 48}),
    "Radeon, Gemma 4, FP8": Launch("gfx1201", "gemma4", FP8),
    "Radeon, MLA, FP8": Launch("gfx1201", "mla", FP8),
    "Radeon, MLA, E5M2": Launch("gfx1201", "mla", E5M2, DTYPE, "Use --kv-cache-dtype fp8"),
    "Arc, Gemma 4, FP8": Launch("bmg", "gemma4", FP8),
    "Arc on FlashInfer": Launch("bmg", "llama", FLASHINFER, KERNEL, "Drop --attention-backend"),
}  # fmt: skip
