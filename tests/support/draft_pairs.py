"""Generates a target and its drafter, as a checkpoint's own MTP layer or as a second checkpoint."""

import re
from dataclasses import dataclass, replace

import torch

from support import checkpoints, stacks
from support.checkpoints import Case
from support.models import CONFIGS, TINY

_DELTA_NET = TINY | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 128}
_TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
_TOWER |= {"out_hidden_size": TINY["hidden_size"], "deepstack_visual_indexes": []}
_NEXT_N = {"num_nextn_predict_layers": 1}


def _named(model_type, architecture):
    return {"model_type": model_type, "architectures": [architecture]}


WITH_MTP = {
    "qwen3_5": _DELTA_NET | _named("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen3_5 tied": _DELTA_NET
    | _named("qwen3_5_text", "Qwen3_5ForCausalLM")
    | {"tie_word_embeddings": True},
    "qwen3_5 with a tower": _named("qwen3_5", "Qwen3_5ForConditionalGeneration")
    | {"text_config": _DELTA_NET, "vision_config": _TOWER, "tie_word_embeddings": False},
    "qwen3_5_moe": _DELTA_NET | _named("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM") | _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _named("qwen3_next", "Qwen3NextForCausalLM") | _QWEN_EXPERTS,
    "deepseek": CONFIGS["mla"] | _NEXT_N,
    "glm": TINY
    | _named("glm4_moe", "Glm4MoeForCausalLM")
    | _ROUTED
    | _NEXT_N
    | {"n_routed_experts": 4, "head_dim": 64},
}
WIDTH, VOCABULARY, LAYERS = TINY["hidden_size"], TINY["vocab_size"], TINY["num_hidden_layers"]
SHORT_VOCABULARY = 256  # EAGLE3's head scores only the commonest tokens.
# `checkpoints` quantizes by name, so the drafter's `fc` has this one until it is packed.
FC = "layers.0.fc_proj"


@dataclass(frozen=True)
class Pair:
    method: str
    target: Case
    # A separate drafter's own quantization. An MTP layer is quantized as its target is, or else it
    # is "plain" or "stacked" (plain too, experts in stacks), while the config says nothing of that.
    drafter: Case | str = "quantized"


def _layer(config, number, name):
    """The shapes of one of `config`'s layers, under another name."""
    root = "model.language_model" if "text_config" in config else "model"
    own = f"{root}.layers.{number}."
    shapes = checkpoints.tensor_shapes(config).items()
    return {key.replace(own, f"{name}."): shape for key, shape in shapes if key.startswith(own)}


def _vectors(parent, *leaves):
    return {f"{parent}.{leaf}.weight": (WIDTH,) for leaf in leaves}


def _renamed(tensors, pattern, new):
    return {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}


def _with_mtp(pair):
    config = WITH_MTP[pair.target.model]
    if "num_nextn_predict_layers" not in config:
        root = "mtp"
        shapes = _layer(config, LAYERS - 1, "mtp.layers.0")
        shapes |= _vectors(root, "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes[f"mtp.{FC}.weight"] = WIDTH, 2 * WIDTH
    else:
        root = f"model.layers.{LAYERS}"
        shapes = _layer(config, LAYERS - 1, root)
        shapes |= _vectors(root, "enorm", "hnorm", "shared_head.norm")
        shapes[f"{root}.eh_proj.weight"] = WIDTH, 2 * WIDTH
        for copy in ("embed_tokens", "shared_head.head"):
            shapes[f"{root}.{copy}.weight"] = VOCABULARY, WIDTH
    case = replace(pair.target, overrides=(("eh_proj|in_proj_(a|b|ba)$", None),))
    shapes |= checkpoints.tensor_shapes(config)
    config, stored, dense = checkpoints.generate(case, config, shapes)
    stored, dense = (_renamed(tensors, FC, "fc") for tensors in (stored, dense))
    if pair.drafter != "quantized":
        plain = {name: one.bfloat16() for name, one in dense.items() if name.startswith(root)}
        dense |= {name: one.float() for name, one in plain.items()}
        stored = {name: one for name, one in stored.items() if not name.startswith(root)}
        stored |= stacks.stacked(plain, "packed") if pair.drafter == "stacked" else plain
    return config, stored, dense


def _eagle_like(pair):
    """Its plain weights are named as vLLM names its layers, and its stored ones as releases do."""
    config = CONFIGS["llama"] | {"num_hidden_layers": 1}
    if pair.method == "dflash":
        config |= _named("qwen3", "DFlashDraftModel") | {"head_dim": 64}
        config |= {"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 1]}}
        shapes = _layer(config | _named("qwen3", "Qwen3ForCausalLM"), 0, "model.layers.0")
        shapes |= _vectors("model", "norm", "hidden_norm")
    else:
        shapes = _layer(config, 0, "model.layers.0")
    shapes[f"model.{FC}.weight"] = WIDTH, 2 * WIDTH
    if pair.method == "eagle":
        del shapes["model.layers.0.input_layernorm.weight"]
    elif pair.method == "eagle3":
        config |= {"draft_vocab_size": SHORT_VOCABULARY}
        config |= {"eagle_aux_hidden_state_layer_ids": [0, 1], "num_aux_hidden_states": 2}
        shapes |= _vectors("model", "norm", "layers.0.hidden_norm")
        shapes["lm_head.weight"] = SHORT_VOCABULARY, WIDTH
        for name in (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            shapes[name] = shapes[name][0], 2 * WIDTH
    config, stored, dense = checkpoints.generate(pair.drafter, config, shapes, seed=1)
    stored, dense = (_renamed(tensors, FC, "fc") for tensors in (stored, dense))
    stored = _renamed(stored, r"^model\.", "")
    if pair.method == "eagle3":
        stored = _renamed(stored, r"^layers\.0", "midlayer")
        stored["d2t"] = torch.arange(SHORT_VOCABULARY) // 2
    return config, stored, _renamed(dense, r"layers\.0", f"layers.{LAYERS}")


def generate(pair):
    """The target and the drafter, each as (config, stored, dense). With MTP they are the same."""
    if pair.method == "mtp":
        return (_with_mtp(pair),) * 2
    if pair.method == "draft_model":
        return checkpoints.generate(pair.target), checkpoints.generate(pair.drafter)
    return checkpoints.generate(pair.target), _eagle_like(pair)


def save(folder, pair, target, drafter):
    """Returns the target's folder, and the engine's `speculative_config`."""
    drafting = {"method": pair.method, "num_speculative_tokens": 2}
    if pair.method != "mtp":
        drafting["model"] = str(checkpoints.save(folder / "drafter", *drafter[:2]))
    return checkpoints.save(folder / "target", *target[:2]), drafting
