"""Reads or reconstructs each release's config and headers, and writes what they have in common once."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

from anycard.checkpoint import hub, reader
from anycard.checkpoint.headers import Headers, Tensor
from anycard.pick import catalogue
from tools.catalogue import folding, packing

SOURCE = Path(__file__).with_name("releases.yaml")
MOST_SIZE_ERROR = 0.03
# Token ids and the like, which real configs have plenty of, change no verdict.
UNUSED_KEYS = ("_token_id", "_version", "_dropout", "_range", "_name_or_path", "label", "js_config")


def built(given: Mapping[str, Any]) -> tuple[dict[str, Any], Headers]:
    """The config with its layers' types written out, and the tensors of the 16-bit model."""
    config = copy.deepcopy(dict(given))
    settings = copy.deepcopy(config)
    parsed = transformers.AutoConfig.for_model(settings.pop("model_type"), **settings)
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(parsed)
    tensors = {name: Tensor("BF16", tuple(one.shape)) for name, one in model.state_dict().items()}
    text = config.get("text_config", config)
    text["layer_types"] = list(parsed.get_text_config().layer_types)
    if text.get("mtp_num_hidden_layers"):
        tensors |= _mtp_layer(text, tensors)
    return config, tensors


def _mtp_layer(text: Mapping[str, Any], tensors: Headers) -> Headers:
    """transformers leaves out Qwen's MTP module, which is a layer with full attention."""
    layer = f"model.language_model.layers.{text['layer_types'].index('full_attention')}."
    hidden = text["hidden_size"]
    found = {"mtp.fc.weight": Tensor("BF16", (hidden, 2 * hidden))}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        found[f"mtp.{norm}.weight"] = Tensor("BF16", (hidden,))
    own = (name for name in tensors if name.startswith(layer))
    return found | {name.replace(layer, "mtp.layers.0."): tensors[name] for name in own}


def reconstructed(
    config: dict[str, Any], plain: Headers, release: Mapping[str, Any]
) -> tuple[dict[str, Any], Headers, str]:
    tensors = dict(plain)
    if config["tie_word_embeddings"] and not release.get("stores_head"):
        del tensors["lm_head.weight"]
    if "quantized" not in release:
        return dict(config), tensors, "BF16"
    recipe = packing.Recipe(**release["quantized"])
    quantization, tensors = packing.pack(tensors, recipe)
    if recipe.method == "fp8-block":
        key = catalogue.LISTED_MODULES
        quantization[key] = folding.names(quantization[key])
    config = config | {"quantization_config": quantization}
    return config, tensors, packing.FORMAT_NAMES[recipe.method]


def read(name: str) -> tuple[dict[str, Any], Headers]:
    found = reader.load(str(hub.cached_copy(name, None) or name))
    return _without_unused_keys(found.config), found.headers


def _without_unused_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _without_unused_keys(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value is not None and not key.endswith(UNUSED_KEYS)
    }


def entry(model: Mapping[str, Any]) -> dict[str, Any]:
    base = built(model["config"]) if "config" in model else None
    releases = {}
    for name, release in model["releases"].items():
        if base and "format" not in release:
            config, headers, format = reconstructed(*base, release)
        else:
            (config, headers), format = read(name), release["format"]
        size = sum(tensor.bytes for tensor in headers.values())
        reported = release.get("reported_gb")
        print(f"{name}: {size / 1e9:.2f} GB" + (f", and {reported} reported" if reported else ""))
        if reported and abs(size / 1e9 / reported - 1) > MOST_SIZE_ERROR:
            raise SystemExit(f"The shapes of {name} do not add up to its size. Mend its entry.")
        releases[name] = {
            "format": format,
            "shapes": "read" if "format" in release else "reconstructed",
            "seen_at": release["seen_at"],
            "config": config,
            "tensors": folding.tensors(headers),
        }
    shared = {
        key: _take_shared([one[key] for one in releases.values()]) for key in ("config", "tensors")
    }
    for part in (shared, *releases.values()):
        part["tensors"] = folding.grouped(part["tensors"])
    return shared | {"releases": releases}


def _take_shared(tables: list[dict[str, Any]]) -> dict[str, Any]:
    """Moves the items that all of `tables` have into a table of their own."""
    shared = {k: v for k, v in tables[0].items() if all(t.get(k) == v for t in tables)}
    for table in tables:
        for key in shared:
            del table[key]
    return shared


def _text(value: Any, lines_in: bool = True) -> str:
    """JSON with a line for each config and each group of tensors, so that diffs can be read."""
    if not (lines_in and isinstance(value, dict) and value):
        return json.dumps(value, separators=(",", ":"))
    lines = (
        f'"{key}":{_text(item, key != "config" and not key.endswith("}") and key != "")}'
        for key, item in value.items()
    )
    return "{\n" + ",\n".join(lines) + "}"


def main() -> None:
    source = yaml.safe_load(SOURCE.read_bytes())
    models = {name: entry(model) for name, model in source["models"].items()}
    text = _text({"order": source["order"], "models": models})
    catalogue.FILE.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
