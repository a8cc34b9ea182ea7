"""Sparse checkpoints of a chosen size, which chat, reason and call tools."""

import json
import math

TEMPLATE = '{{ tools }}<tool_call>"arguments"{% if add_generation_prompt %}<think>{% endif %}'


def checkpoint(folder, gib, longest=40960):
    """A Qwen3 of about that size in 16 bits, with one GiB in each layer."""
    hidden, inner, layers = (4096, 40960, gib) if gib else (4096, 128, 1)
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "vocab_size": 1024}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    config |= {"max_position_embeddings": longest, "tie_word_embeddings": True}
    layer = {f"self_attn.{name}_proj": [hidden, hidden] for name in "qo"}
    layer |= {f"self_attn.{name}_proj": [1024, hidden] for name in "kv"}
    layer |= {f"self_attn.{name}_norm": [128] for name in "qk"}
    layer |= {f"mlp.{name}_proj": [inner, hidden] for name in ("gate", "up")}
    layer |= {"mlp.down_proj": [hidden, inner]}
    layer |= {f"{name}_layernorm": [hidden] for name in ("input", "post_attention")}
    shapes = {"embed_tokens": [1024, hidden], "norm": [hidden]}
    shapes |= {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"model.{name}.weight"] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [start, end],
        }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return str(folder)
