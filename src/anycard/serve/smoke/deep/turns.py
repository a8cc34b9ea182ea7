"""Checks that a conversation stays right while its turns reuse a cached prefix."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any
from unittest import SkipTest

from anycard.process import say
from anycard.serve.smoke.client import CheckFailed
from anycard.serve.smoke.deep import cache_metrics, documents, tools
from anycard.serve.smoke.deep.chat import (
    BRIEF_TOKENS,
    Chat,
    Messages,
    assistant,
    recall_fault,
    user,
)
from anycard.serve.smoke.deep.documents import Fact
from anycard.serve.smoke.deep.replies import Reply

PREFIX_TOKENS = 640
# Only whole blocks are cached, a hybrid's are hundreds or thousands of tokens long, and with
# speculation the last one is computed again.
PREFIX_BLOCKS = 3
LATER_TURNS_TOKENS = 256
FACTS = {
    Fact("locker number", "417"): 0.1,
    Fact("name of the ship", "Marigold"): 0.5,
    Fact("password", "walnut"): 0.9,
}
TOLD_LATER = Fact("flight number", "863")
TRIPS = (("Buenos Aires", 14), ("Cape Town", 21), ("Kuala Lumpur", 10))
CACHE_FIX = (
    "The same turn is right without the cache, so the cached prefix is corrupt. Try without "
    "--speculative-config, which has done this to hybrid models, or with --no-enable-prefix-caching."
)
TURNS_FIX = (
    "It is wrong without the cache too. The chat template may drop earlier turns: give another "
    "with --chat-template. Otherwise the model is too small, or `anycard verify` finds a bad kernel."
)


def test_turns_over_a_cached_prefix(chat: Chat) -> str:
    talk = _Conversation(chat, FACTS)
    for fact in (*FACTS, TOLD_LATER):
        if talk.turns == 1:
            talk.messages += [user(TOLD_LATER.statement), assistant("I will remember it.")]
        judge = partial(recall_fault, expected=fact.value)
        reply, fault = talk.ask(fact.question, judge, fact.value)
        if fault:
            raise chat.failure(f"in turn {talk.turns}, {fault}", reply, TURNS_FIX)
        talk.messages.append(assistant(reply.answer or fact.value))
    return talk.confirm_cached()


def test_tool_calls_over_a_cached_prefix(chat: Chat) -> str:
    talk = _Conversation(chat, {}, tools=tools.TOOLS)
    for city, nights in TRIPS:
        judge = partial(tools.call_fault, city=city, nights=nights)
        _, fault = talk.ask(tools.request(city, nights), judge)
        if fault:
            raise SkipTest(
                f"in turn {talk.turns}, {fault}, and the cache is not the cause. "
                "See test_whole_tool_call."
            )
        talk.messages += tools.call_and_result(city, nights)
        talk.messages.append(assistant("It is booked."))
    return talk.confirm_cached()


class _Conversation:
    """A chat that opens with a document, and notes how much of each later turn was cached."""

    def __init__(self, chat: Chat, facts: Mapping[Fact, float], **fields: Any) -> None:
        self.turns = 0
        self._chat = chat
        self._fields = fields
        self._cached: list[int | None] = []
        self._metrics = cache_metrics.read(chat.client)
        self._cacheable = PREFIX_BLOCKS * (self._metrics.block_size or 0)
        wanted = max(PREFIX_TOKENS, self._cacheable + BRIEF_TOKENS)
        if chat.context:
            wanted = min(wanted, chat.context - LATER_TURNS_TOKENS - BRIEF_TOKENS)

        def opening(sentences: int) -> Messages:
            # Some templates refuse a system message, so the document is the user's.
            return [user(f"Here are my notes.\n\n{documents.text(sentences, facts)}")]

        sentences, self._prefix = documents.fit(chat, opening, wanted, **fields)
        self.messages = [*opening(sentences), assistant("I have read them.")]
        say(f"taking turns over a prefix of {self._prefix:,} tokens")

    def ask(
        self, question: str, judge: Callable[[Reply], str | None], expected: str | None = None
    ) -> tuple[Reply, str | None]:
        """The reply, and any fault that it has without the cache too. The cache's own is raised."""
        self.turns += 1
        self.messages.append(user(question))
        before = cache_metrics.read(self._chat.client)
        reply = self._chat.send(self.messages, BRIEF_TOKENS, **self._fields)
        cached = reply.cached_tokens
        if cached is None:
            cached = cache_metrics.read(self._chat.client).hits_since(before, reply.prompt_tokens)
        if self.turns > 1:
            self._cached.append(cached)
        reply = self._chat.finish(reply, self.messages, expected, **self._fields)
        fault = judge(reply)
        if (
            fault
            and self._metrics.is_enabled is not False
            and self._is_right_uncached(judge, reply)
        ):
            raise self._chat.failure(f"in turn {self.turns}, {fault}", reply, CACHE_FIX)
        return reply, fault

    def _is_right_uncached(self, judge: Callable[[Reply], str | None], cached: Reply) -> bool:
        # Asking again for a longer reply would use the cache, so the first request gets the room.
        room = self._chat.room(cached, self.messages, **self._fields) - documents.UNCACHED_TOKENS
        reply = self._chat.send(documents.uncached(self.messages), room, **self._fields)
        try:
            return judge(reply) is None
        except SkipTest:
            return False

    def confirm_cached(self) -> str:
        """A note on how much was cached. Right answers prove nothing of a cache that was idle."""
        right = f"{self.turns} turns over a prefix of {self._prefix:,} tokens were right"
        told = [tokens for tokens in self._cached if tokens is not None]
        # The template's first lines are in every prompt, so a few cached tokens show nothing.
        if told and max(told) >= self._prefix / 4:
            return f"{right}, with up to {max(told):,} tokens from the cache"
        if self._metrics.is_enabled is False:
            raise SkipTest(f"{right}, but the cache is off. Add --enable-prefix-caching.")
        if not told:
            return (
                f"{right}, but whether it was cached cannot be told. "
                "vLLM tells with --enable-prompt-tokens-details."
            )
        if self._prefix < self._cacheable:
            needed = self._cacheable + LATER_TURNS_TOKENS + 2 * BRIEF_TOKENS
            raise SkipTest(
                f"{right}, but it is too short for this model's cache blocks. "
                f"Raise --max-model-len, or --max-context, to {needed}."
            )
        if self._metrics.is_enabled:
            raise CheckFailed(
                f"{right}, but the prefix cache is on and was not used. Other requests may evict "
                "it, or the chat template may change earlier turns: try an idle server, a larger "
                "KV cache or another --chat-template."
            )
        raise SkipTest(f"{right}, but it was not cached. In vLLM, add --enable-prefix-caching.")
