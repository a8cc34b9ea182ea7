"""Writes what `anycard check` must know of the pinned vLLM and transformers: `make generate`."""

import ast
import inspect
import json
import re
import typing
from pathlib import Path
from typing import Any

import vllm
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from vllm.config import cache
from vllm.model_executor.layers.quantization import QuantizationMethods
from vllm.model_executor.models import interfaces, registry
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

from anycard.checkpoint import pinned
from anycard_engine import compat
from anycard_engine.generate import features

MODELS = compat.model_tables()
# Checkpoints leave out the settings that equal their config class's default.
DEFAULTED = (
    "head_dim hidden_size intermediate_size max_position_embeddings num_attention_heads "
    "num_hidden_layers num_key_value_heads sliding_window tie_word_embeddings vocab_size "
    "linear_key_head_dim linear_num_value_heads linear_value_head_dim mamba_d_state mamba_expand"
)
FLOAT_INTERNALS = re.compile(
    r"weight_scale_inv|weight_scale_2|weight_block_size|Fp8Config|QuarkConfig|ModelOpt\w+Config"
)
ONLY_RENAMES = ("mistral3",)  # It gives the scales other names, which lowered layers take too.


def _takes_pipeline(name: str) -> bool | None:
    """None if the model needs a package or a GPU that this engine lacks."""
    try:
        return bool(interfaces.supports_pp(registry.ModelRegistry.models[name].load_model_cls()))
    except (ImportError, NotImplementedError, AttributeError):
        return None


def _reads_scales(module: str) -> bool:
    """Whether the model's source names the tensors or the configs of vLLM's float layers."""
    root = Path(vllm.__file__).parent
    if module.startswith("vllm.models."):
        files = list(root.joinpath(*module.split(".")[1:3]).rglob("*.py"))
    else:
        files = [root / f"model_executor/models/{module}.py"]
    sources = (file.read_text(encoding="utf-8") for file in files if file.is_file())
    return module not in ONLY_RENAMES and any(map(FLOAT_INTERNALS.search, sources))


def _architectures() -> dict[str, Any]:
    generating = {**MODELS.text_generation, **MODELS.multimodal, **MODELS.in_transformers}
    pooling = MODELS.embedding.keys() - MODELS.text_generation.keys()
    pooling |= {name for name, (_, kind) in generating.items() if "Embedding" in kind}
    pooling -= MODELS.multimodal.keys()

    def describe(name: str) -> dict[str, Any]:
        if name not in generating or name in pooling:
            return {"generates": False}
        entry = {"generates": True, "pipeline": _takes_pipeline(name), **features.of_class(name)}
        if name in MODELS.in_transformers:
            entry["in_transformers"] = True
        elif _reads_scales(generating[name][0]):
            entry["reads_scales"] = True
        return entry

    return {name: describe(name) for name in MODELS.every}


def _multimodal() -> list[str]:
    borrowed = (name for name, (_, kind) in MODELS.in_transformers.items() if "MultiModal" in kind)
    return sorted({*MODELS.multimodal, *borrowed})


def _defaults(config: Any) -> dict[str, Any]:
    parameters = inspect.signature(config.__init__).parameters
    found = {key: parameters[key].default for key in DEFAULTED.split() if key in parameters}
    found = {key: value for key, value in found.items() if isinstance(value, int)}
    text = getattr(config.sub_configs.get("text_config"), "model_type", None)
    return found | ({"text_model_type": text} if text else {})


def _model_types() -> dict[str, Any]:
    classes = {name: CONFIG_MAPPING[name] for name in CONFIG_MAPPING}
    classes |= {name: MODELS.config_classes[name] for name in MODELS.config_classes}
    return {name: _defaults(config) for name, config in classes.items()}


def _platform_methods(target: str) -> list[str]:
    """Read from the source, since a platform's module loads its vendor's libraries."""
    source = (Path(vllm.__file__).parent / f"platforms/{target}.py").read_text(encoding="utf-8")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.AnnAssign) and ast.unparse(node.target) == "supported_quantization":
            assert node.value
            return sorted(ast.literal_eval(node.value))
    return sorted(typing.get_args(QuantizationMethods))


def render() -> str:
    tables = {
        "architectures": _architectures(),
        "removed_architectures": MODELS.removed,
        "model_types": _model_types(),
        "quantization_methods": {
            target: _platform_methods(target) for target in ("cpu", "cuda", "rocm", "xpu")
        },
        "speculation": features.speculation(),
        "limits": {
            "cpu_head_sizes": CPUAttentionBackend.get_supported_head_sizes(),
            "kv_cache_dtypes": typing.get_args(cache.CacheDType),
            "multimodal": _multimodal(),
            "quantize_at_load": compat.online_quantization_methods(),
            "no_float16": sorted(MODELS.without_float16),
        },
    }
    # One entry a line keeps an upgrade's diff readable.
    blocks = [
        f'"{title}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table))
        + "\n}"
        for title, table in tables.items()
    ]
    return "{\n" + ",\n".join(blocks) + "\n}\n"


if __name__ == "__main__":
    pinned.FILE.write_text(render(), encoding="utf-8")
