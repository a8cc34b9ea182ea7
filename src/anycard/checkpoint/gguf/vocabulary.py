"""The tokenizer's keys in a GGUF header, checked, and with llama.cpp's defaults filled in."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import pre_tokenizers
from anycard.checkpoint.gguf.pre_tokenizers import PreTokenizer

PREFIX = "tokenizer.ggml."
CODE = "tokenizer-missing"
NAME_ANOTHER = "Name the original model, or a folder with its tokenizer, with --tokenizer."
BYTE_LEVEL, SENTENCEPIECE, GEMMA4 = MODELS = ("gpt2", "llama", "gemma4")
GEMMA4_SPLITS = PreTokenizer(splits=(r"\n+",))
# Finding the merges of a SentencePiece token takes the square of its length. Gemma's longest is 93.
MAX_PIECE_LENGTH = 512
MAX_DUPLICATES = 1024  # Each adds a step to the decoder.
ROLES = ("bos", "eos", "eot", "eom", "unknown", "padding")
INFILL_ROLES = ("fim_pre", "fim_suf", "fim_mid", "fim_pad", "fim_rep", "fim_sep")
OLD_INFILL_ROLES = ("prefix", "suffix", "middle")
USUAL_IDS = {SENTENCEPIECE: {"unknown": 0, "bos": 1, "eos": 2}, BYTE_LEVEL: {"bos": 11, "eos": 11}}
TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Vocabulary:
    model: str
    pre: PreTokenizer
    has_generic_pre: bool  # The file does not say how the model splits text into words.
    tokens: list[str]
    types: list[int]
    ids: Mapping[str, int]  # Of tokens with the same text, the last that is in use.
    scores: list[float]  # Only SentencePiece has these,
    merges: list[str]  # and only the other models have these.
    roles: Mapping[str, int]  # The id for "bos", "eos" and the like.
    listed_ends: list[int]  # Ollama's converter lists every token that ends a generation.
    add_bos: bool
    add_eos: bool
    add_space_prefix: bool
    is_phi3: bool


def read(metadata: Mapping[str, Any]) -> Vocabulary:
    keys = _Keys(metadata)
    model = keys.one("model", str, "none")
    if model in ("none", "no_vocab"):
        raise refusal("has no tokenizer")
    if model not in MODELS:
        raise refusal(f"has a tokenizer of the kind {model!r:.40}, which we cannot build")
    pre = keys.one("pre", str, "") or "default"
    tokens = keys.many("tokens", (str,), "text")
    if not tokens:
        raise refusal(f"has no {PREFIX}tokens")
    if "" in tokens:
        tokens = [token or f"[EMPTY_{number}]" for number, token in enumerate(tokens)]
    types = keys.for_each_token("token_type", (int,), len(tokens), TokenType.NORMAL)
    splitting = _pre_tokenizer(model, pre, keys)
    roles = _roles(keys, model, types)
    # Ollama's Gemma files leave this key out, and no Gemma puts a space before a text.
    is_gemma = str(metadata.get("general.architecture")).startswith("gemma")
    name = str(metadata.get("general.name")).lower()
    usual_bos = model == SENTENCEPIECE or splitting.add_bos
    # Early conversions of Gemma 4 say false, and the model is lost without its BOS.
    add_bos = _adds(keys, "bos", roles, usual_bos) or (model == GEMMA4 and "bos" in roles)
    return Vocabulary(
        model=model,
        pre=splitting,
        has_generic_pre=model == BYTE_LEVEL and pre == "default",
        tokens=tokens,
        types=types,
        ids=_ids(tokens, types),
        scores=_scores(keys, tokens) if model == SENTENCEPIECE else [],
        merges=[] if model == SENTENCEPIECE else _merges(keys),
        roles=roles,
        listed_ends=[
            number
            for number in keys.many("eos_token_ids", (int,), "whole numbers") or ()
            if 0 <= number < len(tokens)
        ],
        add_bos=add_bos,
        add_eos=_adds(keys, "eos", roles, usual=False),
        add_space_prefix=model == SENTENCEPIECE
        and keys.one("add_space_prefix", bool, not is_gemma),
        is_phi3="phi-3" in name or "phi3" in name,
    )


def refusal(fault: str) -> Unreadable:
    return Unreadable(CODE, f"the GGUF file {fault}", NAME_ANOTHER)


class _Keys:
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata

    def one(self, key: str, kind: type, default: Any) -> Any:
        value = self._metadata.get(PREFIX + key)
        if value is not None and type(value) is not kind:
            raise refusal(f"has a {PREFIX}{key} that is not {TYPE_NAMES[kind]}")
        return default if value is None else value

    def many(self, key: str, kinds: tuple[type, ...], called: str) -> list[Any] | None:
        values = self._metadata.get(PREFIX + key)
        if values is None or (isinstance(values, list) and set(map(type, values)) <= set(kinds)):
            return values
        raise refusal(f"has a {PREFIX}{key} that is not a list of {called}")

    def for_each_token(
        self, key: str, kinds: tuple[type, ...], count: int, default: Any
    ) -> list[Any]:
        values = self.many(key, kinds, "numbers" if float in kinds else "whole numbers")
        if values is None:
            return [default] * count
        if len(values) < count:
            raise refusal(f"has {count:,} tokens, and a {PREFIX}{key} of only {len(values):,}")
        return values[:count]


def _pre_tokenizer(model: str, name: str, keys: _Keys) -> PreTokenizer:
    if model == SENTENCEPIECE:
        return PreTokenizer()
    if (scheme := keys.one("metaspace.prepend_scheme", str, "never")) != "never":
        raise refusal(f"has a BPE with the prepend scheme {scheme!r:.40}, which we cannot build")
    if model == GEMMA4:
        return GEMMA4_SPLITS
    if name not in pre_tokenizers.by_name():
        raise refusal(f"splits text with the pre-tokenizer {name!r:.40}, which we do not know")
    return pre_tokenizers.by_name()[name]


def _ids(tokens: list[str], types: list[int]) -> dict[str, int]:
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) == len(tokens):
        return ids
    used = [number for number, kind in enumerate(types) if kind != TokenType.UNUSED]
    ids.update((tokens[number], number) for number in used)
    if (count := sum(ids[tokens[number]] != number for number in used)) > MAX_DUPLICATES:
        raise refusal(f"repeats {count:,} tokens, where the limit is {MAX_DUPLICATES:,}")
    return ids


def _scores(keys: _Keys, tokens: list[str]) -> list[float]:
    if (longest := max(map(len, tokens))) > MAX_PIECE_LENGTH:
        raise refusal(
            f"has a token of {longest:,} characters, where the limit is {MAX_PIECE_LENGTH}"
        )
    scores = keys.for_each_token("scores", (int, float), len(tokens), 0.0)
    if any(map(math.isnan, scores)):
        raise refusal(f"has {PREFIX}scores that are not numbers")
    return scores


def _merges(keys: _Keys) -> list[str]:
    if (merges := keys.many("merges", (str,), "text")) is None:
        raise refusal(f"has a BPE with no {PREFIX}merges")
    return merges


def _roles(keys: _Keys, model: str, types: list[int]) -> dict[str, int]:
    """An id out of range counts as absent: converters have written -1 for none."""
    # llama.cpp's default for a BPE is Falcon's, and in most other vocabularies it is a comma.
    usual = USUAL_IDS.get(model, {})
    roles = {
        role: number
        for role, number in usual.items()
        if number < len(types) and (model == SENTENCEPIECE or types[number] == TokenType.CONTROL)
    }
    for role in (*ROLES, *INFILL_ROLES, *OLD_INFILL_ROLES):
        if 0 <= (number := keys.one(f"{role}_token_id", int, -1)) < len(types):
            roles[role] = number
    return roles


def _adds(keys: _Keys, role: str, roles: Mapping[str, int], usual: bool) -> bool:
    adds: bool = keys.one(f"add_{role}_token", bool, usual and role in roles)
    if adds and role not in roles:
        raise refusal(f"sets {PREFIX}add_{role}_token, and has no {role.upper()} token")
    return adds
