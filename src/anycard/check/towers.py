"""Whether the checkpoint has the vision and audio towers that vLLM will build."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anycard.check import images
from anycard.check.analysis import Analysis
from anycard.check.layer_index import Entry, LayerIndex
from anycard.check.needs import SWITCHED_ON, Need
from anycard.check.settings import Settings
from anycard.checkpoint import pinned
from anycard.checkpoint.config import Config, section
from anycard.checkpoint.formats import compressed_tensors
from anycard.plan import names
from anycard.plan.model import Module

_QWEN2, _SIGLIP = ("patch_embed", "merger"), ("patch_embedding", "position_embedding")
# We know the towers of these models: all their layers are alike, and these parts come with them.
PARTS: dict[str, Mapping[str, Sequence[str]]] = {
    "vision": {
        **dict.fromkeys(images.QWEN2_VL, _QWEN2),
        **dict.fromkeys(images.QWEN3_VL, (*_QWEN2, "pos_embed")),
        **dict.fromkeys(("idefics3", "smolvlm"), (*_SIGLIP, "post_layernorm", "connector")),
        "gemma3": (*_SIGLIP, "post_layernorm", "multi_modal_projector"),
        "gemma4": ("patch_embedder", "embed_vision"),
        "mistral3": ("patch_conv", "ln_pre", "multi_modal_projector"),
    },
    "audio": {"gemma4": ("subsample_conv_projection", "output_proj", "embed_audio")},
}
TOWER_STEP = 64  # vLLM quantizes some towers only if their widths are multiples of this.
TEXT_ONLY = {"language-model-only": SWITCHED_ON}
NO_AUDIO = {images.LIMITS: json.dumps({"audio": 0})}


def findings(study: Analysis, settings: Settings) -> Iterator[Need]:
    """At most one, since --language-model-only leaves out both towers."""
    config, known = study.config, pinned.table("limits")["multimodal"]
    if not any(name in known for name in config.architectures[:1]):
        return
    for kind, options, remedy in (
        ("vision", TEXT_ONLY, "--language-model-only, which serves text alone"),
        ("audio", NO_AUDIO, f"--{images.LIMITS} '{NO_AUDIO[images.LIMITS]}'"),
    ):
        is_loaded = _is_built(kind, config) and images.is_loaded(kind, config, settings)
        if not (is_loaded and study.inventory.blocks):
            continue
        towers = (entry for entry in study.inventory.entries if entry.place == "tower")
        own = [entry for entry in towers if ("audio" in entry.name) == (kind == "audio")]
        fault = _absence(kind, own, study.inventory, config)
        if fault := fault or next(_quantized_in_vain(kind, own, study), None):
            fix = f"Add {remedy}; or use another release."
            yield Need("bad-shard", fault, fix, options=options)
            return


def _is_built(kind: str, config: Config) -> bool:
    """From this checkpoint's tensors. Ultravox reads its tower from another repository."""
    key = f"{kind}_config"
    if kind == "vision" and key not in config.whole:
        return config.model_type in PARTS[kind]  # transformers fills in a default.
    return isinstance(config.whole.get(key), dict) and not config.whole.get(f"{kind}_model_id")


def _absence(kind: str, own: Sequence[Entry], inventory: LayerIndex, config: Config) -> str | None:
    parts = PARTS[kind].get(config.model_type)
    if not own and (parts or not _may_hide_a_tower(inventory)):
        return f"config.json describes a model with {_titled(kind)}, and the checkpoint has none"
    if not parts:
        return None
    others = [entry for entry in inventory.entries if entry.place == "top"]
    present = {word for entry in (*own, *others) for word in entry.name.split(".")}
    present |= {suffix for e in own for module in e.layer.parts for suffix in module.tensors}
    lacking = [part for part in parts if part not in present]
    sizes = section(config.whole, f"{kind}_config")
    if missing := next(iter(lacking), None) or next(_missing_from_layers(own, sizes), None):
        return f"the checkpoint's {kind} tower has no {missing}"
    return None


def _quantized_in_vain(kind: str, own: Sequence[Entry], study: Analysis) -> Iterator[str]:
    """Quantized modules for which vLLM builds a 16-bit layer, whatever the config says."""
    model_type, sizes = study.config.model_type, section(study.config.whole, f"{kind}_config")
    widths = (sizes.get("hidden_size"), sizes.get("intermediate_size"))
    is_ragged = any(isinstance(width, int) and width % TOWER_STEP for width in widths)
    for name, module in (named for entry in own for named in entry.modules()):
        if model_type == "gemma4":
            is_plain = is_ragged and study.method.name != compressed_tensors.NAME
        elif model_type == "gemma3":
            is_plain = is_ragged and module.leaf in ("fc1", "fc2")
        else:
            is_plain = (model_type, module.leaf) == ("mistral3", "merging_layer")
        if is_plain and module.is_quantized:
            yield f"{name} is quantized, and vLLM loads that layer only in 16 bits"


def _titled(kind: str) -> str:
    return "an audio tower" if kind == "audio" else "a vision tower"


def _may_hide_a_tower(inventory: LayerIndex) -> bool:
    """A tower under a name that we do not know shows as more matrices outside the decoder."""
    return any(
        names.axis(name) != "vocabulary" and len(tensor.shape) > 1
        for entry in inventory.entries
        if entry.place == "top"
        for name, module in entry.modules()
        for tensor in module.tensors.values()
    )


def _missing_from_layers(entries: Sequence[Entry], sizes: Mapping[str, Any]) -> Iterator[str]:
    layers: dict[int, set[str]] = defaultdict(set)
    stem = "layer "
    for name, module in (named for entry in entries for named in entry.modules()):
        if found := names.NUMBERED.match(name):
            stem = f"{found[1]}."
            path = name[found.end() :]
            layers[int(found[2])].update(f"{path}.{one}".lstrip(".") for one in _needed(module))
    stated = sizes.get("depth") or sizes.get("num_hidden_layers")
    count = stated if isinstance(stated, int) else max(layers, default=0) + 1
    every_path = set().union(*layers.values())
    for number in range(count):
        if number not in layers:
            yield f"{stem}{number}"
        yield from (f"{stem}{number}.{path}" for path in sorted(every_path - layers[number]))


def _needed(module: Module) -> list[str]:
    """Layers may differ in format, so quantized weights count as `weight`."""
    return ["weight"] if module.is_quantized else list(module.tensors)
