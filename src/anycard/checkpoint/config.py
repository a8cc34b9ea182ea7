"""A model's config.json as vLLM sees it: aliases resolved and defaults filled in."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from anycard.checkpoint import pinned
from anycard.checkpoint.encoder import Encoder
from anycard.checkpoint.faults import Unreadable

TEXT_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
LENGTH_KEYS = (
    "max_position_embeddings n_positions max_seq_len seq_length max_target_positions "
    "max_sequence_length max_seq_length seq_len"
)
DEFAULT_LENGTH = 2048
MAX_LAYERS = 4096
MAX_NUMBER = 1 << 31
YARN = ("yarn", "deepseek_yarn")
# With these RoPE types, the length in the config already includes the scaling factor.
PRESCALED_ROPE = ("su", "longrope", "llama3", "deepseek_llama_scaling", *YARN)
# Every Nth layer has full attention, and the rest a sliding window. With 0, none has full attention.
FULL_EVERY = {"gemma2": 2, "gemma3_text": 6, "gemma4_text": 6, "gemma3n_text": 5, "cohere2": 4}
FULL_EVERY |= {"gpt_oss": 2, "mistral": 0, "mixtral": 0, "phi3": 0, "starcoder2": 0}
# vLLM runs the first of each pair with the second's decoder.
SAME_DECODER = {"gemma4_unified_text": "gemma4_text"}
READS_WINDOW_PATTERN = ("gemma3_text", "cohere2")  # The others ignore `sliding_window_pattern`.


def malformed(key: str, value: object, wanted: str) -> Unreadable:
    cause = f"config.json gives '{key}' as {repr(value)[:60]}, not {wanted}"
    return Unreadable("bad-config", cause, "Mend config.json, or download it again.")


def section(config: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    found = config.get(key) or {}
    if not isinstance(found, dict):
        raise malformed(key, found, "an object")
    return found


class Config:
    """`whole` is all of config.json, and `text` is its section for the language model."""

    def __init__(self, whole: Mapping[str, Any], encoder: Encoder | None = None) -> None:
        self.whole = text = whole
        self.encoder = encoder or Encoder()
        self.is_encoder_decoder = bool(whole.get("is_encoder_decoder"))
        self.model_type = self.text_type = str(whole.get("model_type") or "")
        types = pinned.table("model_types")
        for key in TEXT_KEYS:
            if inner := section(text, key):
                usual = types.get(self.text_type, {}).get("text_model_type", self.text_type)
                text, self.text_type = inner, str(inner.get("model_type") or usual)
        self.text = text
        self._defaults = types.get(self.text_type, {})
        self.text_type = SAME_DECODER.get(self.text_type, self.text_type)
        self.layers = self.number("num_hidden_layers", "n_layer", "n_layers", "num_layers")
        self.hidden = self.number("hidden_size", "n_embd", "d_model")
        self.heads = self.number(
            "num_attention_heads", "n_head", "n_heads", "decoder_attention_heads"
        )
        self.vocabulary = self.number("padded_vocab_size", "vocab_size")
        self.experts = self.number(
            "num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"
        )
        aliases = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num")
        is_multi_query = text.get("multi_query") and not text.get("new_decoder_architecture")
        self.kv_heads = 1 if is_multi_query else self.number(*aliases) or self.heads
        self.head_size = self.number("head_dim") or self.hidden // max(self.heads, 1)
        self.latent = self.number("kv_lora_rank")
        if self.layers > MAX_LAYERS:
            raise malformed("num_hidden_layers", self.layers, f"at most {MAX_LAYERS}")

    def number(self, *keys: str) -> int:
        """The first of `keys` that is given, else its default, else 0."""
        for key in keys:
            value: Any = self.text.get(key)
            if type(value) is list and {type(item) for item in value} == {int}:
                value = max(value)  # It has one for each layer.
            if value is None:
                continue
            if not isinstance(value, int | float) or not 0 <= value < MAX_NUMBER or value % 1:
                raise malformed(key, value, "a size")
            return int(value)
        absent = (key for key in keys if key not in self.text)
        return next((self._defaults[key] for key in absent if key in self._defaults), 0)

    @property
    def architectures(self) -> list[str]:
        names = self.whole.get("architectures") or []
        if not isinstance(names, list):
            raise malformed("architectures", names, "a list")
        return [str(name) for name in names]

    def dtype(self, option: str) -> str:
        """As vLLM settles --dtype: `auto` runs a float32 checkpoint in the card's first choice."""
        if option != "auto":
            return {"half": "float16", "float": "float32"}.get(option, option)
        places = (self.whole, self.text)
        stated = [place.get(key) for place in places for key in ("dtype", "torch_dtype")]
        return "float16" if next(filter(None, stated), None) == "float16" else "bfloat16"

    def ties_head(self, has_head: bool) -> bool:
        """Whether lm_head is the embedding. `has_head` says that the checkpoint stores one."""
        given = [c[key] for c in (self.whole, self.text) if (key := "tie_word_embeddings") in c]
        if given:
            return all(given) if has_head else any(given)
        outer = pinned.table("model_types").get(self.model_type, {})
        usual = [c.get("tie_word_embeddings") for c in (self._defaults, outer)]
        return bool(usual[0]) if has_head else any(usual) or usual == [None, None]

    @cached_property
    def ropes(self) -> list[Mapping[str, Any]]:
        found = section(self.text, "rope_scaling") or section(self.text, "rope_parameters")
        return [rope for rope in found.values() if isinstance(rope, dict)] or [found]

    @cached_property
    def longest(self) -> int:
        """The most tokens that vLLM lets a request have."""
        if self.encoder.sentence_length:
            return self.encoder.sentence_length
        lengths = [length for key in LENGTH_KEYS.split() if (length := self.number(key))]
        length = self.number("model_max_length") or min(lengths, default=DEFAULT_LENGTH)
        length = min(length, self.encoder.tokenizer_length or length)
        factor = 1.0
        for rope in self.ropes:
            if rope.get("rope_type", rope.get("type")) not in PRESCALED_ROPE:
                factor = rope.get("factor") or factor
        if type(factor) not in (int, float) or not 0 < factor < MAX_NUMBER:
            raise malformed("factor", factor, "a scale")
        return length if "gemma3" in self.model_type else int(length * factor)

    @property
    def yarn_length(self) -> int:
        """The context that YaRN's settings are meant for, or 0 without them."""
        for rope in self.ropes:
            if rope.get("rope_type", rope.get("type")) in YARN:
                trained = rope.get("original_max_position_embeddings") or self.longest
                sizes = (trained, rope.get("factor"))
                if all(isinstance(size, int | float) and 0 < size < MAX_NUMBER for size in sizes):
                    return int(trained * rope["factor"])
        return 0

    def layer_type(self, layer: int) -> str:
        if self.text_type == "gemma4_text" and layer == self.layers - 1:
            return "full_attention"  # transformers overrules the config for the last layer.
        types = self.text.get("layer_types")
        if isinstance(types, list) and layer < len(types):
            return str(types[layer])
        if self.text_type not in FULL_EVERY:
            return "full_attention"
        every = FULL_EVERY[self.text_type]
        if self.text_type in READS_WINDOW_PATTERN:
            every = self.number("sliding_window_pattern") or every
        return "full_attention" if every and (layer + 1) % every == 0 else "sliding_attention"

    def window(self, layer: int) -> int:
        """The size of a layer's sliding window, or 0 if it has full attention."""
        is_on = self.text.get("use_sliding_window") is not False
        is_sliding = is_on and self.layer_type(layer) == "sliding_attention"
        return self.number("sliding_window") if is_sliding else 0

    def attention(self, layer: int) -> tuple[int, int]:
        """A layer's KV heads and their size. Gemma 4's global layers have their own."""
        if self.text_type != "gemma4_text" or self.layer_type(layer) != "full_attention":
            return self.kv_heads, self.head_size
        own = self.number("num_global_key_value_heads") if self.text.get("attention_k_eq_v") else 0
        return own or self.kv_heads, self.number("global_head_dim") or self.head_size
