"""Which tokens are matched whole in a text, which are left out of an answer, and which end it."""

from collections.abc import Iterator
from dataclasses import dataclass

from anycard.checkpoint.gguf import token_names
from anycard.checkpoint.gguf.vocabulary import TokenType, Vocabulary

CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)


@dataclass(frozen=True)
class SpecialTokens:
    whole: frozenset[int]  # transformers calls these "added",
    hidden: frozenset[int]  # and these of them "special".
    stops: tuple[int, ...]  # The one that stands for the end of a text comes first.


def of(vocabulary: Vocabulary) -> SpecialTokens:
    ids, types = vocabulary.ids, vocabulary.types
    hidden = {number for number, kind in enumerate(types) if kind in CONTROL_TYPES}
    whole = {number for number, kind in enumerate(types) if kind == TokenType.USER_DEFINED}
    stated = [vocabulary.roles[role] for role in ("eos", "eot", "eom") if role in vocabulary.roles]
    stated += vocabulary.listed_ends
    named = [ids[name] for name in token_names.END_OF_GENERATION if name in ids]

    tag = ids.get(token_names.HTML_END)
    has_role = tag in stated or not hidden.isdisjoint({tag, ids.get(token_names.HTML_START)})
    if tag is not None and not has_role:
        named.remove(tag)
        if token_names.GEMMA4_MARK in ids:
            whole.discard(tag)
        else:
            whole.add(tag)  # llama.cpp also stops at it, which would cut a web page short.
    infill_ends = dict(_infill(vocabulary, token_names.INFILL_ENDS))
    infill = infill_ends | dict(_infill(vocabulary, token_names.INFILL))
    hidden.update(named, (number for number, is_by_name in infill.items() if is_by_name))
    whole.update(hidden, (ids[name] for name in token_names.HARMONY if name in ids))

    stops = dict.fromkeys([*stated, *named, *infill_ends])
    if any(ends <= ids.keys() for ends in token_names.HARMONY_ENDS):
        stops.pop(ids.get(token_names.END_OF_MESSAGE, -1), None)
    parsed = {
        number for number in hidden if token_names.PARSED.fullmatch(vocabulary.tokens[number])
    }
    return SpecialTokens(frozenset(whole), frozenset(hidden - parsed), tuple(stops))


def _infill(vocabulary: Vocabulary, markers: token_names.Markers) -> Iterator[tuple[int, bool]]:
    """Each marker's id, and whether it was found by its name."""
    for roles, names in markers.items():
        stated = [(vocabulary.roles[role], False) for role in roles if role in vocabulary.roles]
        named = [(vocabulary.ids[name], True) for name in names if name in vocabulary.ids]
        yield from (stated or named)[:1]
