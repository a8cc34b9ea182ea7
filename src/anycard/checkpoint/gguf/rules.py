"""How to say what a GGUF tensor is: its name in transformers, its shape, and what to undo."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from anycard.checkpoint.gguf.configs import FULL, LINEAR

# How to get transformers' values from the file's.
Change = Literal["subtract_one", "log_of_negative"]


class Swap(NamedTuple):
    """Undoes a reordering. From `start` on, the file has tables of `outer` by `inner` runs, each of
    `run` rows. transformers has each table transposed."""

    outer: int
    inner: int
    run: int = 1
    start: int = 0

    def runs(self) -> tuple[int, ...]:
        """For each of transformers' runs in one table, its place in the file."""
        return tuple(i * self.inner + j for j in range(self.inner) for i in range(self.outer))


class Rule(NamedTuple):
    name: str  # In transformers, with {} for an expert's number.
    shape: str  # In the file, as names from `sizes`.
    needs: str = ""  # A name from `sizes`. Where that is 0, the model does not have the tensor.
    is_spare: bool = False  # The file may have it even then.
    rows: str = ""  # A name from `swaps`.
    columns: str = ""
    change: Change | None = None
    is_widened: bool = False  # vLLM takes it only unquantized, or it is too small to gain.
    new_axis: int | None = None  # transformers has another axis here, of length 1.
    if_absent: float | None = None  # The value of each element, if the file may leave it out.


Rules = Mapping[str, Rule]  # By the tensor's name in the file, without its "blk.N.".


def where(needs: str, rules: Rules) -> dict[str, Rule]:
    return {name: rule._replace(needs=needs) for name, rule in rules.items()}


def biases(rules: Rules) -> dict[str, Rule]:
    """A bias for each matrix. llama.cpp lets a file leave some out, and transformers does not."""
    return {
        name.replace(".weight", ".bias"): rule._replace(
            name=rule.name.replace(".weight", ".bias"),
            shape=rule.shape.rpartition(" ")[0],
            if_absent=0.0,
        )
        for name, rule in rules.items()
    }


def sizes(config: Mapping[str, Any], layer: int) -> dict[str, int]:
    """The sizes that rules name, in one layer. Some only say whether it has a part."""
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    kind = config["layer_types"][layer] if "layer_types" in config else FULL
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    head = config["head_dim"]
    if kind == FULL:
        head = config.get("global_head_dim", head)
        kv_heads = config.get("num_global_key_value_heads") or kv_heads
    shares_keys = layer >= layers - config.get("num_kv_shared_layers", 0)
    keys_are_values = kind == FULL and config.get("attention_k_eq_v", False)
    is_wide = shares_keys and config.get("use_double_wide_mlp", False)
    width = config.get("intermediate_size", 0)
    value_heads = config.get("linear_num_value_heads", 0)
    value_head = config.get("linear_value_head_dim", 0)
    per_layer = config.get("hidden_size_per_layer_input", 0)
    return {
        "one": 1,
        "hidden": hidden,
        "vocabulary": config["vocab_size"],
        "has_head": not config["tie_word_embeddings"],
        "has_attention": kind != LINEAR,
        "has_keys": not shares_keys,
        "has_values": not (shares_keys or keys_are_values),
        "has_attention_bias": config.get("attention_bias", False),
        "has_mlp_bias": config.get("mlp_bias", False),
        "heads": heads,
        "head": head,
        "queries": heads * head,
        "gated_queries": 2 * heads * head,
        "keys": kv_heads * head,
        "mlp": width * (2 if is_wide else 1),
        "experts": config.get("num_experts") or config.get("num_local_experts", 0),
        "expert": config.get("moe_intermediate_size", width),
        "shared_expert": config.get("shared_expert_intermediate_size", 0),
        "is_linear": kind == LINEAR,
        "value_heads": value_heads,
        "value_head": value_head,
        "linear_values": value_heads * value_head,
        "linear_qkv": 2 * _linear_keys(config) + value_heads * value_head,
        "convolution": config.get("linear_conv_kernel_dim", 0),
        "layer_input": per_layer,
        "layer_inputs": per_layer * layers,
    }


def swaps(config: Mapping[str, Any]) -> dict[str, Swap]:
    """The reorderings that rules name. One that changes nothing is left out."""
    # ggml rotates neighbouring values, and transformers one value from each half of a head.
    found = {"pairs": Swap(config["head_dim"] // 2, 2)}
    key_heads = config.get("linear_num_key_heads", 0)
    if key_heads and (each := config["linear_num_value_heads"] // key_heads) > 1:
        # ggml has every key head's first value head, then every second one, and so on.
        values = Swap(each, key_heads, config["linear_value_head_dim"])
        found["value_heads"] = Swap(each, key_heads)
        found["values"] = values
        found["values_after_keys"] = values._replace(start=2 * _linear_keys(config))
    return found


def _linear_keys(config: Mapping[str, Any]) -> int:
    return int(config.get("linear_num_key_heads", 0) * config.get("linear_key_head_dim", 0))
