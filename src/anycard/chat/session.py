"""Asks a model one question after another, and keeps the conversation."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from anycard.chat import thoughts
from anycard.chat.client import Client, Delta, Model, TooLong
from anycard.chat.conversation import Conversation, Turn
from anycard.chat.display import Display
from anycard.errors import AnycardError
from anycard.process import say

# The sampling options that can be set, with their type and their least and greatest values.
OPTIONS: dict[str, tuple[Callable[[str], float], float, float]] = {
    "temperature": (float, 0, 2),
    "top_p": (float, 0, 1),
    "top_k": (int, 0, 2**31),
    "min_p": (float, 0, 1),
    "repetition_penalty": (float, 0, 2),
    "seed": (int, 0, 2**53),
    "max_tokens": (int, 1, 2**31),
}


def option_value(name: str, text: str) -> float:
    convert, least, most = OPTIONS[name]
    with suppress(ValueError):
        if least <= (value := convert(text)) <= most:
            return value
    wanted = f"a whole number from {least}" if convert is int else f"{least} to {most}"
    raise AnycardError(f"{name} cannot be '{text}'", f"Use {wanted}.")


@dataclass
class Answer:
    asked_at: float = field(default_factory=time.monotonic)
    first_at: float | None = None
    last_at: float = 0
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None

    def add(self, delta: Delta) -> None:
        if delta.content or delta.reasoning:
            self.last_at = time.monotonic()
            self.first_at = self.first_at or self.last_at
        self.content += delta.content
        self.reasoning += delta.reasoning
        self.finish_reason = delta.finish_reason or self.finish_reason
        self.prompt_tokens = delta.prompt_tokens or self.prompt_tokens
        self.completion_tokens = delta.completion_tokens or self.completion_tokens

    @property
    def content_tokens(self) -> int | None:
        """The server counts reasoning too, which is not sent again."""
        if not (self.completion_tokens and self.content):
            return None
        share = len(self.content) / len(self.content + self.reasoning)
        return math.ceil(self.completion_tokens * share)

    def statistics(self) -> str:
        parts = (
            [f"first token after {self.first_at - self.asked_at:.2f} s"] if self.first_at else []
        )
        if self.prompt_tokens and self.completion_tokens:
            parts.append(f"{self.prompt_tokens:,} tokens in and {self.completion_tokens:,} out")
            if self.first_at and self.last_at > self.first_at:
                rate = (self.completion_tokens - 1) / (self.last_at - self.first_at)
                parts.append(f"{rate:.1f} a second")
        return ", ".join(parts) or "no tokens came"


@dataclass
class Session:
    client: Client
    model: Model
    conversation: Conversation
    options: dict[str, float] = field(default_factory=dict)
    thinks: bool | None = None  # None leaves it to the chat template.
    shows_statistics: bool = False

    def ask(self, question: str) -> None:
        """Print the answer. A question that gets none leaves the conversation as it was."""
        if self.conversation.turns and not self.model.context:
            self._learn_context()
        max_tokens = int(self.options.get("max_tokens", 0))
        kept = self.conversation.fitting(question, self.model.context, max_tokens)
        while True:
            answer = Answer()
            try:
                self._stream(kept, question, answer)
                break
            except TooLong:  # The context is unknown, or our estimate was too low.
                if not kept or answer.first_at:
                    raise
                kept = kept[math.ceil(len(kept) / 2) :]
            finally:  # The user has seen even an answer that was cut short, and may refer to it.
                self._keep(kept, question, answer)
        if answer.finish_reason == "length":
            is_ours = max_tokens and (answer.completion_tokens or max_tokens) >= max_tokens
            limit = "max_tokens" if is_ours else "the end of the context, or the server's limit"
            say(f"the answer was cut off at {limit}")
        if self.shows_statistics:
            say(answer.statistics())

    def _stream(self, kept: Sequence[Turn], question: str, answer: Answer) -> None:
        options: dict[str, object] = dict(self.options)
        if self.thinks is not None:  # Templates differ in what they call it.
            names = ("enable_thinking", "thinking")
            options["chat_template_kwargs"] = dict.fromkeys(names, self.thinks)
        messages = self.conversation.messages(kept, question)
        deltas, display = self.client.stream(self.model.name, messages, options), Display()
        try:
            display.wait()
            for delta in thoughts.separated(deltas):
                answer.add(delta)
                display.show(delta)
        finally:
            deltas.close()
            display.close()

    def _keep(self, kept: Sequence[Turn], question: str, answer: Answer) -> None:
        if not answer.content.strip():
            return
        if dropped := len(self.conversation.turns) - len(kept):
            turns = "turn was" if dropped == 1 else f"{dropped} turns were"
            say(f"the context is full, so the oldest {turns} dropped")
        self.conversation.add(
            kept,
            question,
            answer.content.strip(),
            prompt_tokens=answer.prompt_tokens,
            answer_tokens=answer.content_tokens,
        )

    def _learn_context(self) -> None:
        """A router may know a model's context only once it has loaded it."""
        with suppress(AnycardError):
            same = (model for model in self.client.models() if model.name == self.model.name)
            self.model = next(same, self.model)
