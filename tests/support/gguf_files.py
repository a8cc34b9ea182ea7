"""Writes GGUF files without numpy. A tensor with no data is a hole, so any size takes no disk."""

import math
import struct
from typing import NamedTuple

from anycard.checkpoint.gguf.types import TYPES

ALIGNMENT = 32
STRING, ARRAY = 8, 9
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"


class Stored(NamedTuple):
    kind: str | int  # The name of a type, or a number that may be no type's.
    shape: tuple[int, ...]  # In torch's order.
    data: bytes | None = None

    @property
    def bytes(self):
        return TYPES.get(self.kind, TYPES["F32"]).row_bytes(math.prod(self.shape))


def floats(values):
    return Stored("F32", (len(values),), struct.pack(f"<{len(values)}f", *values))


def write(path, metadata, tensors):
    """`tensors` maps names to `Stored`. A key whose value is None is left out."""
    metadata = {key: value for key, value in metadata.items() if value is not None}
    head = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        head += [_string(key), struct.pack("<I", _type_of(value)), _value(value)]
    offsets, end = [], 0
    for name, tensor in tensors.items():
        number = TYPES[tensor.kind].number if tensor.kind in TYPES else tensor.kind
        layout = f"<I{len(tensor.shape)}QIQ"
        head += [
            _string(name),
            struct.pack(layout, len(tensor.shape), *tensor.shape[::-1], number, end),
        ]
        offsets.append(end)
        end += tensor.bytes + -tensor.bytes % ALIGNMENT
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        start = file.write(b"".join(head))
        start += -start % ALIGNMENT
        for tensor, offset in zip(tensors.values(), offsets, strict=True):
            if tensor.data:
                file.seek(start + offset)
                file.write(tensor.data)
        file.truncate(start + end)
    return path


def write_split(path, metadata, tensors, parts):
    """The paths of the parts, which are named after `path` as llama-gguf-split names them."""
    paths = []
    for number in range(parts):
        own = {"split.no": number, "split.count": parts, "split.tensors.count": len(tensors)}
        part = path.with_name(f"{path.stem}-{number + 1:05}-of-{parts:05}.gguf")
        held = dict(list(tensors.items())[number::parts])
        paths.append(write(part, own if number else metadata | own, held))
    return paths


def hollow(path, architecture="llama", kind="Q4_K", *, parts=1, metadata=None, **sizes):
    """A whole model, or the first of its parts. `sizes` are those of `contents`."""
    values, tensors = contents(architecture, kind, **sizes)
    values |= metadata or {}
    return (
        write_split(path, values, tensors, parts)[0] if parts > 1 else write(path, values, tensors)
    )


def contents(
    architecture="llama",
    kind="Q4_K",
    *,
    types=None,
    layers=2,
    hidden=256,
    inner=512,
    heads=4,
    kv_heads=2,
    head_size=64,
    vocabulary=320,
    context=4096,
    experts=None,
    tied=False,
):
    """The metadata and the tensors of a model, as llama.cpp's converter names them.

    `types` gives other types than `kind` to some matrices, as in {"ffn_down": "Q6_K"}. With
    experts, `inner` is each one's width. An architecture that we do not serve gets the tensors
    of a Llama.
    """
    if experts is None:
        experts = 4 if architecture.endswith(("moe", "gpt-oss")) else 0
    keys = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
    }
    if experts:
        keys |= {
            "expert_count": experts,
            "expert_used_count": 2,
            "expert_feed_forward_length": inner,
        }
    keys |= _own_keys(architecture, layers, inner, head_size)
    shapes = {"token_embd.weight": (vocabulary, hidden), "output_norm.weight": (hidden,)}
    if not tied:
        shapes["output.weight"] = (vocabulary, hidden)
    for layer in range(layers):
        is_linear = architecture.startswith("qwen35") and layer % 2 == 0
        mixer = (
            _delta_net(hidden)
            if is_linear
            else _attention(architecture, hidden, heads, kv_heads, head_size)
        )
        own = _norms(architecture, hidden) | mixer | _mlp(architecture, hidden, inner, experts)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}

    def stored(name, shape):
        stem = name.removesuffix(".weight").rpartition(".")[2]
        is_matrix = name.endswith(".weight") and len(shape) > 1
        usual = kind if is_matrix and stem not in ("ffn_gate_inp", "ssm_conv1d") else "F32"
        return Stored((types or {}).get(stem, usual), shape)

    values = {"general.architecture": architecture, "general.type": "model"}
    values |= {f"{architecture}.{key}": value for key, value in keys.items()}
    tensors = {name: stored(name, shape) for name, shape in shapes.items()}
    if architecture == "gemma4":
        tensors["rope_freqs.weight"] = floats(
            [1] * (head_size // 8) + [1e30] * (3 * head_size // 8)
        )
    return values | vocabulary_keys(vocabulary), tensors


def vocabulary_keys(size):
    """A byte-level BPE with one merge and a chat template, padded to `size` tokens."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [chr(code) for code in (*shown, *range(256, 512 - len(shown)))]
    tokens, kinds = ["<s>", "</s>", *letters, "th"], [3, 3] + [1] * 257
    padding = range(len(tokens), size)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{number}]" for number in padding],
        "tokenizer.ggml.token_type": kinds + [5] * len(padding),
        "tokenizer.ggml.merges": ["t h"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 1,
        "tokenizer.chat_template": TEMPLATE,
    }


def _own_keys(architecture, layers, inner, head_size):
    if architecture.startswith("qwen35"):
        return {
            "full_attention_interval": 2,
            "rope.dimension_count": head_size // 4,
            "rope.dimension_sections": [11, 11, 10, 0],
            "ssm.conv_kernel": 4,
            "ssm.state_size": 128,
            "ssm.group_count": 2,
            "ssm.time_step_rank": 4,
            "ssm.inner_size": 512,
            "expert_shared_feed_forward_length": inner if architecture == "qwen35moe" else None,
        }
    if architecture == "gemma4":
        return {
            "attention.sliding_window": 128,
            "attention.sliding_window_pattern": [layer < layers // 2 for layer in range(layers)],
            "attention.key_length_swa": head_size,
        }
    if architecture in ("gemma3", "gpt-oss"):
        return {"attention.sliding_window": 128}
    return {"logit_scale": 8.0} if architecture == "granite" else {}


def _norms(architecture, hidden):
    names = ["attn_norm", "ffn_norm"]
    if architecture.startswith(("qwen35", "gpt-oss")):
        names = ["attn_norm", "post_attention_norm"]
    elif architecture in ("gemma3", "gemma4"):
        names += ["post_attention_norm", "post_ffw_norm"]
    return {f"{name}.weight": (hidden,) for name in names}


def _attention(architecture, hidden, heads, kv_heads, head_size):
    queries, keys = heads * head_size, kv_heads * head_size
    gated = 2 * queries if architecture.startswith("qwen35") else queries
    rows = {"attn_q": gated, "attn_k": keys, "attn_v": keys}
    shapes = {f"{name}.weight": (count, hidden) for name, count in rows.items()}
    shapes["attn_output.weight"] = (hidden, queries)
    if architecture.startswith(("qwen3", "gemma3", "gemma4")):
        shapes |= {"attn_q_norm.weight": (head_size,), "attn_k_norm.weight": (head_size,)}
    if architecture in ("qwen2", "gpt-oss"):
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if architecture == "gpt-oss":
        shapes |= {"attn_output.bias": (hidden,), "attn_sinks.weight": (heads,)}
    return shapes


def _delta_net(hidden):
    return {
        "attn_qkv.weight": (1024, hidden),
        "attn_gate.weight": (512, hidden),
        "ssm_alpha.weight": (4, hidden),
        "ssm_beta.weight": (4, hidden),
        "ssm_conv1d.weight": (1024, 4),
        "ssm_a": (4,),
        "ssm_dt.bias": (4,),
        "ssm_norm.weight": (128,),
        "ssm_out.weight": (hidden, 512),
    }


def _mlp(architecture, hidden, inner, experts):
    plain = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if not experts:
        return {f"{name}.weight": shape for name, shape in plain.items()}
    shapes = {f"{name}_exps.weight": (experts, *shape) for name, shape in plain.items()}
    shapes["ffn_gate_inp.weight"] = (experts, hidden)
    if architecture == "gpt-oss":
        shapes |= {name.replace(".weight", ".bias"): shape[:-1] for name, shape in shapes.items()}
    if architecture == "qwen35moe":
        shapes |= {f"{name}_shexp.weight": shape for name, shape in plain.items()}
        shapes["ffn_gate_inp_shexp.weight"] = (hidden,)
    return shapes


def _type_of(value):
    if isinstance(value, int) and not isinstance(value, bool):
        return 4 if 0 <= value < 1 << 32 else 11
    return {bool: 7, float: 6, str: STRING, list: ARRAY}[type(value)]


def _value(value):
    if isinstance(value, str):
        return _string(value)
    if not isinstance(value, list):
        return struct.pack({4: "<I", 6: "<f", 7: "<?", 11: "<q"}[_type_of(value)], value)
    kind = _type_of(value[0]) if value else STRING
    if kind in (4, 11):  # llama.cpp wants a list of integers to be signed.
        return struct.pack(f"<IQ{len(value)}i", 5, len(value), *value)
    return struct.pack("<IQ", kind, len(value)) + b"".join(map(_value, value))


def _string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
