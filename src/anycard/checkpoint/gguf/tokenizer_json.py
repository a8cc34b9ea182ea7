"""Describes llama.cpp's tokenizer for a vocabulary as a tokenizer.json.

transformers' own GGUF converters give the tokenizer of the model's class. That has its own splits
and normalizer, whatever the file says, so it would not give llama.cpp's tokens.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from anycard.checkpoint.gguf import token_names
from anycard.checkpoint.gguf.special_tokens import SpecialTokens
from anycard.checkpoint.gguf.vocabulary import BYTE_LEVEL, SENTENCEPIECE, TokenType, Vocabulary

Json = dict[str, Any]

SPACE = "\u2581"  # How SentencePiece writes a space.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_OTHERS = [byte for byte in range(0x100) if byte not in _PRINTABLE]
# A byte-level BPE writes each byte as one printable character.
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE}
BYTE_LETTERS |= {byte: chr(0x100 + place) for place, byte in enumerate(_OTHERS)}
BYTE_ALPHABET = frozenset(BYTE_LETTERS.values())
BYTE_LEVEL_STEP = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def build(vocabulary: Vocabulary, special: SpecialTokens) -> Json:
    spellings = _spellings(vocabulary, special)
    ids = {spelling: number for number, spelling in enumerate(spellings)}
    is_byte_level = vocabulary.model == BYTE_LEVEL
    unknown = vocabulary.roles.get("unknown")
    has_unknown = vocabulary.model == SENTENCEPIECE and unknown is not None
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": number,
                "content": spellings[number],
                "single_word": False,
                "lstrip": False,
                "rstrip": vocabulary.is_phi3
                and spellings[number] not in token_names.PHI3_KEEP_SPACE,
                "normalized": False,
                "special": number in special.hidden,
            }
            for number in sorted(special.whole)
        ],
        "normalizer": None if is_byte_level else _space_normalizer(vocabulary),
        "pre_tokenizer": _pre_tokenizer(vocabulary, ids),
        "post_processor": _post_processor(vocabulary, spellings),
        "decoder": _decoder(vocabulary, special, spellings),
        "model": {
            "type": "BPE",
            "unk_token": spellings[vocabulary.roles["unknown"]] if has_unknown else None,
            "byte_fallback": not is_byte_level,
            "ignore_merges": vocabulary.pre.ignore_merges,
            "vocab": ids,
            "merges": (
                _merges_by_score(vocabulary, ids)
                if vocabulary.model == SENTENCEPIECE
                else _listed_merges(vocabulary.merges, ids)
            ),
        },
    }


def _spellings(vocabulary: Vocabulary, special: SpecialTokens) -> list[str]:
    """Each token's key in the model's vocabulary, where no two may be the same.

    The tokens that only pad the embedding are left out, so that they decode to nothing.
    """
    needed = {*special.whole, *vocabulary.roles.values()}
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == TokenType.UNUSED and count - 1 not in needed:
        count -= 1
    spellings = vocabulary.tokens[:count]
    for number, token in enumerate(spellings):
        if vocabulary.ids[token] != number:
            alias = f"[DUPLICATE_{number}]"
            while alias in vocabulary.ids:
                alias += "_"
            spellings[number] = alias
    return spellings


def _listed_merges(merges: list[str], ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """llama.cpp takes the first of repeated merges, and lets a merge name tokens that it lacks."""
    pairs = []
    for merge in dict.fromkeys(merges):
        cut = merge.find(" ", 1)  # The left token may itself be a space.
        left, right = merge[:cut], merge[cut + 1 :]
        if cut > 0 and left in ids and right in ids and left + right in ids:
            pairs.append((left, right))
    return pairs


def _merges_by_score(vocabulary: Vocabulary, ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours that make the best token, and the leftmost on a tie.

    Ranks cannot tie. Trained scores tie only between runs of whitespace, which then grow from the
    left, as they do if the merges with the longest left part come first.
    """
    ranked = []
    for token, number in ids.items():
        score = vocabulary.scores[number]
        group = number if token.strip(f"{SPACE}\t\n") else len(ids)
        for cut in range(1, len(token)):
            if token[:cut] in ids and token[cut:] in ids:
                ranked.append((-score, group, -cut, token))
    ranked.sort()
    return [(token[:-cut], token[-cut:]) for _, _, cut, token in ranked]


def _space_normalizer(vocabulary: Vocabulary) -> Json:
    """It runs on each stretch between added tokens, so each gets the prefix, as in llama.cpp."""
    steps = [{"type": "Prepend", "prepend": SPACE}] if vocabulary.add_space_prefix else []
    return {"type": "Sequence", "normalizers": [*steps, _replace({"String": " "}, SPACE)]}


def _pre_tokenizer(vocabulary: Vocabulary, ids: Mapping[str, int]) -> Json | None:
    steps = [_split(pattern, "Isolated") for pattern in vocabulary.pre.splits]
    if vocabulary.model == BYTE_LEVEL:
        steps.append(BYTE_LEVEL_STEP)
        # A byte with no token is dropped. Its neighbours must not be merged across the gap.
        if missing := sorted(letter for letter in BYTE_ALPHABET if letter not in ids):
            steps.append(_split(f"[{_escaped(''.join(missing))}]", "Removed"))
    elif vocabulary.add_space_prefix:
        # This changes no text. It tells vLLM to put back the space that the decoder strips from a
        # single token, as in logprobs.
        never = {"prepend_scheme": "never", "split": False}
        steps.append({"type": "Metaspace", "replacement": SPACE, **never})
    return {"type": "Sequence", "pretokenizers": steps} if steps else None


def _post_processor(vocabulary: Vocabulary, spellings: list[str]) -> Json:
    before = [vocabulary.roles["bos"]] if vocabulary.add_bos else []
    after = [vocabulary.roles["eos"]] if vocabulary.add_eos else []

    def around(text: str, type_id: int) -> list[Json]:
        first, last = (
            [{"SpecialToken": {"id": spellings[number], "type_id": type_id}} for number in side]
            for side in (before, after)
        )
        return [*first, {"Sequence": {"id": text, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": around("A", 0),
        "pair": around("A", 0) + around("B", 1),
        "special_tokens": {
            spellings[number]: {
                "id": spellings[number],
                "ids": [number],
                "tokens": [spellings[number]],
            }
            for number in before + after
        },
    }


def _decoder(vocabulary: Vocabulary, special: SpecialTokens, spellings: list[str]) -> Json:
    steps = [
        _replace({"Regex": rf"\A{_escaped(spelling)}\z"}, meant)
        for spelling, meant in _respellings(vocabulary, special, spellings)
    ]
    if vocabulary.model == BYTE_LEVEL:
        if not steps:
            return BYTE_LEVEL_STEP
        steps.append(BYTE_LEVEL_STEP)
    else:
        steps += [_replace({"String": SPACE}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if vocabulary.add_space_prefix:
        steps.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": steps}


def _respellings(
    vocabulary: Vocabulary, special: SpecialTokens, spellings: list[str]
) -> Iterator[tuple[str, str]]:
    """The tokens that the decoder would misread, each with what it should read."""
    for number, spelling in enumerate(spellings):
        meant = vocabulary.tokens[number]
        # An added token is plain text, but the decoder takes a letter with an accent for one byte.
        is_text = vocabulary.model == BYTE_LEVEL and number in special.whole
        if is_text and BYTE_ALPHABET.issuperset(meant):
            meant = "".join(BYTE_LETTERS[byte] for byte in meant.encode())
        if meant != spelling and vocabulary.types[number] != TokenType.UNUSED:
            yield spelling, meant


def _split(pattern: str, behavior: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def _replace(pattern: Json, content: str) -> Json:
    return {"type": "Replace", "pattern": pattern, "content": content}


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(letter):X}}}" for letter in text)
