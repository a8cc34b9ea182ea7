"""Makes the files of a transformers tokenizer from a GGUF header. They give llama.cpp's tokens."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import chat_templates, special_tokens, tokenizer_json, vocabulary
from anycard.checkpoint.gguf.special_tokens import SpecialTokens
from anycard.checkpoint.gguf.vocabulary import Vocabulary
from anycard.findings import Finding

CLASS = "TokenizersBackend"
# For some model types, Qwen2's among them, AutoTokenizer overrules `tokenizer_class` with a class
# that has its own splits and normalizer, unless there is an `auto_map`. It imports the module that
# this names only under --trust-remote-code.
MODULE = "tokenization_gguf"
ROLE_NAMES = {"bos": "bos_token", "unknown": "unk_token", "padding": "pad_token"}
SAMPLING_PREFIX = "general.sampling."
# By llama.cpp's name: transformers' name, and the values that vLLM accepts.
SAMPLING: Mapping[str, tuple[str, Callable[[float], bool]]] = {
    "temp": ("temperature", lambda value: 0 <= value <= 2),
    "top_k": ("top_k", lambda value: isinstance(value, int) and -1 <= value < 1 << 31),
    "top_p": ("top_p", lambda value: 0 < value <= 1),
    "min_p": ("min_p", lambda value: 0 <= value <= 1),
    "penalty_repeat": ("repetition_penalty", lambda value: 0 < value < 100),
}


def files(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Each file's text, by its name. Raises `Unreadable` where `findings` has an error."""
    found = vocabulary.read(metadata)
    special = special_tokens.of(found)
    config = _tokenizer_config(found, special)
    templates = chat_templates.read(metadata)
    if found.add_bos and (bos := config.get("bos_token")):
        templates = {
            name: chat_templates.starting_with_bos(text, bos) for name, text in templates.items()
        }
    texts = {f"{MODULE}.py": f"from transformers import {CLASS}\n"}
    if len(templates) == 1:
        texts["chat_template.jinja"] = templates[chat_templates.DEFAULT]
    elif templates:
        config["chat_template"] = [{"name": n, "template": text} for n, text in templates.items()]
    return texts | {
        "tokenizer.json": json.dumps(tokenizer_json.build(found, special)),
        "tokenizer_config.json": json.dumps(config, indent=2),
        "generation_config.json": json.dumps(
            _generation_config(metadata, found, special), indent=2
        ),
    }


def chat_template(metadata: Mapping[str, Any]) -> str | None:
    """Several are joined, as for any other checkpoint: the text is for choosing parsers."""
    return "\n".join(chat_templates.read(metadata).values()) or None


def findings(metadata: Mapping[str, Any]) -> list[Finding]:
    try:
        found = vocabulary.read(metadata)
    except Unreadable as error:
        return [Finding(error.code, error.cause, error.fix)]
    doubts = []
    if found.has_generic_pre:
        doubts.append(
            "does not say how its model splits text, so we use llama.cpp's generic rules, and "
            "answers may be worse"
        )
    if found.scores and len(set(found.scores)) == 1:
        doubts.append(
            "gives all its tokens the same score, so we rank them by id, and may not split text "
            "as llama.cpp does"
        )
    if not special_tokens.of(found).stops:
        doubts.append("has no token that ends an answer, so answers will run on to max_tokens")
    warnings = [
        Finding(vocabulary.CODE, f"the GGUF file {doubt}", vocabulary.NAME_ANOTHER, "warning")
        for doubt in doubts
    ]
    for key in SAMPLING:
        value = metadata.get(SAMPLING_PREFIX + key)
        if value is not None and _sampling_value(metadata, key) is None:
            message = f"the GGUF file's {SAMPLING_PREFIX}{key} is {value!r:.40}, so it is ignored"
            fix = "Set a default of your own with --override-generation-config."
            warnings.append(Finding("bad-config", message, fix, "warning"))
    return warnings


def _tokenizer_config(found: Vocabulary, special: SpecialTokens) -> dict[str, Any]:
    # transformers would make an added token of any other that is named here.
    def text(number: int | None) -> str | None:
        return found.tokens[number] if number is not None and number in special.whole else None

    named = {name: text(found.roles.get(role)) for role, name in ROLE_NAMES.items()}
    named["eos_token"] = text(special.stops[0]) if special.stops else None
    return {
        "tokenizer_class": CLASS,
        "auto_map": {"AutoTokenizer": [None, f"{MODULE}.{CLASS}"]},
        "clean_up_tokenization_spaces": False,
        # With this key, transformers does not parse tokenizer.json a second time to look for them.
        "added_tokens_decoder": {},
        # Without this one, it warns of a pattern that is only in Mistral's own tokenizer.json.
        "fix_mistral_regex": False,
        **{name: token for name, token in named.items() if token},
        "extra_special_tokens": [
            found.tokens[number] for number in special.stops[1:] if number in special.hidden
        ],
    }


def _generation_config(
    metadata: Mapping[str, Any], found: Vocabulary, special: SpecialTokens
) -> dict[str, Any]:
    config: dict[str, Any] = {
        name: value
        for key, (name, _) in SAMPLING.items()
        if (value := _sampling_value(metadata, key)) is not None
    }
    if config:
        config["do_sample"] = True  # Or transformers warns that the settings have no effect.
    if "bos" in found.roles:
        config["bos_token_id"] = found.roles["bos"]
    if special.stops:
        config["eos_token_id"] = list(special.stops)
    return config


def _sampling_value(metadata: Mapping[str, Any], key: str) -> float | None:
    """None for a value that would make vLLM refuse every request."""
    value: Any = metadata.get(SAMPLING_PREFIX + key)
    if type(value) is float:
        value = round(value, 6)  # It was stored as a float32.
    return value if type(value) in (int, float) and SAMPLING[key][1](value) else None
