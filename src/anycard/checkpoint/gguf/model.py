"""A GGUF file as the transformers checkpoint that it was converted from."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import configs, header, ollama_files, tensors
from anycard.checkpoint.gguf.architectures import ARCHITECTURES, WITH_EXPERTS, Architecture
from anycard.checkpoint.gguf.header import Header
from anycard.checkpoint.gguf.metadata import CONVERT_AGAIN, Metadata
from anycard.checkpoint.gguf.origins import Origin
from anycard.checkpoint.headers import Headers
from anycard.checkpoint.storage import Storage
from anycard.findings import Finding

# What a file is if it is not a model, by its general.type or its general.architecture.
NOT_MODELS = {
    "mmproj": "a model's image or audio encoder (mmproj)",
    "clip": "a model's image or audio encoder (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "controlvector": "a control vector",
}
GEMMA3_TEXT_ONLY_LAYERS = (18, 26)  # The 270M and 1B models.


@dataclass(frozen=True)
class GgufModel:
    header: Header  # With llama.cpp's keys and names, even if Ollama wrote the file.
    config: dict[str, Any]
    origins: Mapping[str, Origin]  # By transformers' names.
    warnings: tuple[Finding, ...]

    @cached_property
    def headers(self) -> Headers:
        return {name: origin.header for name, origin in self.origins.items()}


def read(storage: Storage, name: str) -> GgufModel:
    """Reads the header, and no weights but the few values that stand for RoPE's settings."""
    found = ollama_files.translated(header.read(storage, name))
    keys = Metadata(storage, found, _architecture_name(found, storage.path(found.files[0])))
    architecture = _architecture(keys, found)
    config = configs.common(keys)
    config |= architecture.configure(keys, config)
    _check_attention(keys, config)
    origins = tensors.origins(keys, architecture, config)
    config |= {"architectures": [architecture.model_class], "model_type": architecture.model_type}
    config |= _token_ids(keys, found.metadata, config["vocab_size"])
    if any(origin.header.dtype == "U8" for origin in origins.values()):
        config["quantization_config"] = {"quant_method": "gguf"}
    return GgufModel(found, config, origins, tuple(_notes(architecture, config)))


def _architecture_name(found: Header, path: str) -> str:
    name = found.metadata.get("general.architecture")
    for stated in (found.metadata.get("general.type"), name):
        if isinstance(stated, str) and stated in NOT_MODELS:
            cause = f"{path} is {NOT_MODELS[stated]}, not a language model"
            raise Unreadable("bad-config", cause, "Name the model's own GGUF file.")
    if not isinstance(name, str):
        raise Unreadable("bad-config", f"{path} does not name its architecture", CONVERT_AGAIN)
    if name not in ARCHITECTURES:
        raise Unreadable(
            "unsupported-architecture",
            f"{path} has the architecture {name!r:.60}, which this engine does not serve from GGUF",
            "Use the model's safetensors release, or a GGUF of one of these: "
            f"{', '.join(sorted(ARCHITECTURES))}.",
        )
    if not found.tensors:
        cause = f"{path} holds no tensors"
        raise Unreadable("bad-shard", cause, "Name a GGUF file that has the model's weights.")
    return name


def _architecture(keys: Metadata, found: Header) -> Architecture:
    """Refuses the variants that have the usual tensors, and would run to give wrong answers."""
    if any(key.startswith("prism.hadamard.") for key in found.metadata):
        raise keys.unsupported("has weights that are rotated by a Hadamard transform")
    if keys.size("pooling_type", 0, least=0) or not keys.flag("attention.causal", True):
        raise keys.unsupported("is an embedding or reranking model")
    if keys.size("expert_count", 0, least=0) and keys.architecture in WITH_EXPERTS:
        return WITH_EXPERTS[keys.architecture]
    return ARCHITECTURES[keys.architecture]


def _check_attention(keys: Metadata, config: Mapping[str, Any]) -> None:
    heads, head_size = (
        config["num_attention_heads"],
        config.get("global_head_dim", config["head_dim"]),
    )
    for kv_heads in (config["num_key_value_heads"], config.get("num_global_key_value_heads") or 1):
        if not kv_heads or heads % kv_heads:
            raise keys.malformed("attention.head_count_kv", f"a divisor of its {heads} heads")
    if head_size % 2:
        raise keys.malformed("attention.key_length", "an even number")
    rotated = keys.size("rope.dimension_count", head_size)
    if rotated != int(head_size * config.get("partial_rotary_factor", 1)):
        raise keys.unsupported("rotates only a part of each head")


def _token_ids(keys: Metadata, values: Mapping[str, Any], rows: int) -> dict[str, int | None]:
    """An absent one is None, since transformers' defaults are those of other vocabularies."""
    tokens = values.get("tokenizer.ggml.tokens")
    if isinstance(tokens, list) and len(tokens) > rows:
        raise keys.damaged(f"has {len(tokens):,} tokens, and an embedding for only {rows:,}")
    found: dict[str, int | None] = {"pad_token_id": None}
    for name in ("bos_token_id", "eos_token_id"):
        value = values.get(f"tokenizer.ggml.{name}")
        found[name] = value if type(value) is int and 0 <= value < rows else None
    return found


def _notes(architecture: Architecture, config: Mapping[str, Any]) -> Iterator[Finding]:
    is_gemma3 = architecture is ARCHITECTURES["gemma3"]
    is_small = is_gemma3 and config["num_hidden_layers"] in GEMMA3_TEXT_ONLY_LAYERS
    if architecture.has_vision and not is_small:
        message = "from GGUF, this model serves text only: its vision encoder is not loaded"
        yield Finding("text-only", message, "For images, use its safetensors release.", "note")
