"""The configs and tensor shapes of drafters, for a target's config. They need no torch."""

from support import hollow

PART_OF_A_TARGET = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")


def _layer(config, prefix, number=0):
    """The tensors of one decoder layer, under another name."""
    stem = f"model.layers.{number}."
    found = hollow.shapes(config | {"num_hidden_layers": number + 1})
    return {prefix + name.removeprefix(stem): one for name, one in found.items() if stem in name}


def qwen_mtp(config):
    """The tensors that Qwen3.5 stores beside the model."""
    hidden = config["hidden_size"]
    attention = config | {"layer_types": ["full_attention"], "attn_output_gate": True}
    attention["model_type"] = "qwen3_5_text"
    found = _layer(attention, "mtp.layers.0.") | {"mtp.fc.weight": (hidden, 2 * hidden)}
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    return found | {f"mtp.{norm}.weight": (hidden,) for norm in norms}


def deepseek_mtp(config, shapes):
    """One more layer like the last of `shapes`, with its own copy of the embedding and head."""
    hidden, count = config["hidden_size"], config["num_hidden_layers"]
    last, extra = f"model.layers.{count - 1}.", f"model.layers.{count}."
    found = {name.replace(last, extra): one for name, one in shapes.items() if last in name}
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    own |= dict.fromkeys(("embed_tokens", "shared_head.head"), (config["vocab_size"], hidden))
    own["eh_proj"] = (hidden, 2 * hidden)
    return found | {f"{extra}{name}.weight": shape for name, shape in own.items()}


def _head(target, model_type, architecture, layers, **more):
    sizes = {key: target[key] for key in PART_OF_A_TARGET}
    sizes |= {"num_hidden_layers": layers, "num_key_value_heads": 4, "head_dim": 128}
    sizes |= {"max_position_embeddings": 2048, "tie_word_embeddings": False}
    return {"model_type": model_type, "architectures": [architecture], **sizes, **more}


def eagle(target):
    config, hidden = _head(target, "llama", "LlamaForCausalLM", 1), target["hidden_size"]
    shapes = _layer(config, "layers.0.") | {"fc.weight": (hidden, 2 * hidden)}
    del shapes["layers.0.input_layernorm.weight"]
    return config, shapes


def eagle3(target):
    """It has a head of its own, over a part of the vocabulary."""
    hidden, words = target["hidden_size"], target["vocab_size"] // 4
    config = _head(target, "llama", "LlamaForCausalLMEagle3", 1, draft_vocab_size=words)
    shapes = _layer(config, "midlayer.") | {"midlayer.hidden_norm.weight": (hidden,)}
    for name in (f"midlayer.self_attn.{part}_proj.weight" for part in "qkv"):
        shapes[name] = (shapes[name][0], 2 * hidden)
    shapes |= {"fc.weight": (hidden, 3 * hidden), "norm.weight": (hidden,)}
    return config, shapes | {"lm_head.weight": (words, hidden), "d2t": (words,)}


def dflash(target, **more):
    own = {"target_layer_ids": [0, 1, 2], "mask_token_id": 1}
    config = _head(target, "qwen3", "DFlashDraftModel", 3, dflash_config=own, **more)
    hidden = target["hidden_size"]
    shapes = {"fc.weight": (hidden, 3 * hidden)}
    shapes |= dict.fromkeys(("norm.weight", "hidden_norm.weight"), (hidden,))
    for number in range(3):
        shapes |= _layer(config, f"layers.{number}.")
    return config, shapes


def small_model(target, **more):
    config = _head(target, "qwen3", "Qwen3ForCausalLM", 3, hidden_size=1024, **more)
    config |= {"num_key_value_heads": 2, "tie_word_embeddings": True}
    return config, hollow.shapes(config)


def gemma_assistant(target):
    """Only its config. transformers knows its shapes."""
    text = {key: value for key, value in target.items() if key != "architectures"}
    text |= {"hidden_size": 512, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
    text |= {
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": 0,
    }
    return {
        "model_type": "gemma4_assistant",
        "architectures": ["Gemma4AssistantForCausalLM"],
        "backbone_hidden_size": target["hidden_size"],
        "tie_word_embeddings": True,
        "text_config": text,
    }
