"""Writes filler text of a given number of the server's tokens, and the facts to bury in it."""

import random
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any
from unittest import SkipTest

from anycard.serve.smoke.deep.chat import Chat, Messages

# Every paragraph uses each of these phrases once. So all have the same number of tokens, in any
# tokenizer, and yet the text does not repeat, which would lead a small model to loop.
PHRASES = (
    "The baker, A sailor, The teacher, A farmer, The doctor, A painter, The mayor, A tailor",
    "carried, found, cleaned, sold, repaired, borrowed, admired, dropped",
    "a basket, an old chair, a lantern, some rope, a wooden bowl, a blanket, a ladder, a kettle",
    "at dawn, after lunch, in the rain, by the river, on the hill, last spring, at dusk, in town",
)
SENTENCES_PER_PARAGRAPH = 8
UNCACHED_TOKENS = 16  # The most that `uncached` adds to a prompt.


@dataclass(frozen=True)
class Fact:
    """Something that no model can guess, and that the smallest can copy."""

    subject: str
    value: str

    @property
    def statement(self) -> str:
        return f"Remember this: the {self.subject} is {self.value}."

    @property
    def question(self) -> str:
        return f"What is the {self.subject}? Answer briefly."


def text(sentences: int, facts: Mapping[Fact, float]) -> str:
    """Filler with each fact at its depth, from 0 at the start to 1 at the end."""
    parts = list(islice(_filler(), sentences))
    for fact, depth in sorted(facts.items(), key=lambda item: -item[1]):
        parts.insert(int(depth * sentences), f" {fact.statement}")
    return "".join(parts).strip()


def _filler() -> Iterator[str]:
    shuffler = random.Random(0)  # Every run asks the same, so that its result can be repeated.
    columns = [phrases.split(", ") for phrases in PHRASES]
    while True:
        for column in columns:
            shuffler.shuffle(column)
        for words in zip(*columns, strict=True):
            yield f" {' '.join(words)}."


def fit(
    chat: Chat, prompt: Callable[[int], Messages], tokens: int, **fields: Any
) -> tuple[int, int]:
    """How many sentences bring `prompt(sentences)` to just under `tokens`, and its tokens then.

    The server counts two short prompts. A long one's count could be that of a truncated prompt.
    """
    few, more = SENTENCES_PER_PARAGRAPH, 3 * SENTENCES_PER_PARAGRAPH
    short, longer = chat.count(prompt(few), **fields), chat.count(prompt(more), **fields)
    if not short or not longer or (longer - short) / (more - few) < len(PHRASES):
        raise SkipTest("the server counts a prompt's tokens neither in `usage` nor at /tokenize")
    per_sentence = (longer - short) / (more - few)
    # A last paragraph that is not whole may have longer sentences than the average.
    sentences = max(0, few + int((0.995 * tokens - short) / per_sentence) - 1)
    return sentences, round(short + (sentences - few) * per_sentence)


def uncached(messages: Messages) -> Messages:
    """The same chat with a new first line, so that no prefix cache holds its text."""
    first, *rest = messages
    return [{**first, "content": f"Copy {secrets.token_hex(4)}\n{first['content']}"}, *rest]
