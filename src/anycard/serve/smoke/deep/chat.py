"""Asks a chat model questions, with room to think and time to read a long prompt."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from unittest import SkipTest

import httpx2

from anycard.process import say
from anycard.serve.smoke import judge
from anycard.serve.smoke.client import CheckFailed, Client
from anycard.serve.smoke.deep import replies
from anycard.serve.smoke.deep.replies import Reply

Messages = list[dict[str, Any]]

BRIEF_TOKENS = 96  # Enough for every answer here, unless the model thinks first.
THINKING_TOKENS = 4096
# Few enough characters that a guess at a prompt's tokens errs on the long side.
CHARACTERS_PER_TOKEN = 3
PROMPT_TOKEN_S = 0.1  # A CPU may read only ten tokens a second.
PROGRESS_S = 30


class Refused(CheckFailed):
    """The server answered with an error's status."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"the server gave {status}: {said}. See its log.")
        self.status = status
        self.said = said


class Chat:
    def __init__(self, client: Client, max_context: int | None) -> None:
        self.client = client
        self.max_context = max_context

    @cached_property
    def server_context(self) -> int | None:
        return self.client.context()

    @property
    def context(self) -> int | None:
        """The tokens that a check may fill: the server's context, or the user's cap."""
        return min(filter(None, (self.server_context, self.max_context)), default=None)

    def ask(self, messages: Messages, expected: str | None = None, **fields: Any) -> Reply:
        """Ask for a brief reply first, so that a broken model does not loop for minutes."""
        return self.finish(
            self.send(messages, BRIEF_TOKENS, **fields), messages, expected, **fields
        )

    def finish(
        self, reply: Reply, messages: Messages, expected: str | None, **fields: Any
    ) -> Reply:
        """Ask again with room to think, if a brief `reply` was cut off before `expected`."""
        if (
            not reply.is_cut_off
            or is_stuck(reply)
            or (expected and _mentions(reply.answer, expected))
        ):
            return reply
        room = self.room(reply, messages, **fields)
        return self.send(messages, room, **fields) if room > BRIEF_TOKENS else reply

    def room(self, reply: Reply, messages: Messages, **fields: Any) -> int:
        """The most tokens to ask for, after the prompt that got `reply`."""
        context = self.server_context or self.max_context
        if not context:
            return THINKING_TOKENS
        prompt_tokens = reply.prompt_tokens or self.count(messages, **fields)
        return min(THINKING_TOKENS, context - (prompt_tokens or _most_tokens([messages, fields])))

    def send(self, messages: Messages, max_tokens: int, **fields: Any) -> Reply:
        body = self.client.request(messages=messages, max_tokens=max_tokens, **fields)
        try:
            with _progress():
                reading_s = PROMPT_TOKEN_S * _most_tokens(body)
                response = self.client.send("chat/completions", body, extra_s=reading_s)
        except httpx2.TransportError as error:
            raise CheckFailed(
                f"the server did not answer ({type(error).__name__}). It may have hung or run out "
                "of memory: see its log, and lower --max-model-len or --max-num-batched-tokens."
            ) from None
        if response.status_code != 200:
            raise Refused(response.status_code, self.client.shown(response))
        read = replies.streamed if fields.get("stream") else replies.whole
        return read(self.client.accepted(response))

    def count(self, messages: Messages, **fields: Any) -> int | None:
        """The prompt's tokens, with the chat template's, if the server tells them."""
        fields.pop("stream", None)
        response = self.client.send("/tokenize", self.client.body(messages=messages, **fields))
        if response.status_code == 200 and (
            counted := re.search(r'"count": ?(\d+)', response.text)
        ):
            return int(counted[1])
        return self.send(messages, 1, **fields).prompt_tokens

    def failure(self, fault: str, reply: Reply, fix: str) -> CheckFailed:
        calls = " ".join(f"{call.name}({call.arguments})" for call in reply.calls)
        said = f"{reply.answer or reply.text} {calls}".strip()
        # The key goes before the text is shortened, or its first half could stay.
        return CheckFailed(f"{fault}: {self.client.without_key(said)[:160]!r}. {fix}")


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def assistant(text: str) -> dict[str, Any]:
    return {"role": "assistant", "content": text}


def is_stuck(reply: Reply) -> bool:
    """Whether the model writes noise or only spaces, so that more tokens would not help."""
    text = reply.text + "".join(str(call.arguments) for call in reply.calls)
    return bool(judge.text_fault(text, "")) or len(text) - len(text.rstrip()) > 40


def skip_if_still_thinking(reply: Reply) -> None:
    if reply.is_still_thinking and not is_stuck(reply):
        raise SkipTest(
            "the model was still thinking when its tokens ran out. Raise --max-model-len, or "
            """turn thinking off: --default-chat-template-kwargs '{"enable_thinking": false}'."""
        )


def recall_fault(reply: Reply, expected: str) -> str | None:
    """Why `reply` does not give the fact. Its wording is free, since rounding can change that."""
    if reply.is_still_thinking and _mentions(reply.text, expected) and not is_stuck(reply):
        return None
    skip_if_still_thinking(reply)
    if not reply.answer and not reply.is_still_thinking:
        return "the answer is empty"
    if judge.text_fault(reply.answer or reply.text, ""):
        return "the answer is garbled"
    return None if _mentions(reply.answer, expected) else f"the answer lacks {expected!r}"


def _mentions(text: str, word: str) -> bool:
    """A doubled or an extra token, as in 7399 for 739, is a wrong answer."""
    return word.lower() in re.findall(r"[a-z0-9]+", text.lower())


def _most_tokens(request: object) -> int:
    return len(json.dumps(request)) // CHARACTERS_PER_TOKEN


@contextmanager
def _progress() -> Iterator[None]:
    started, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(PROGRESS_S):
            say(f"still waiting for the answer, after {time.monotonic() - started:.0f} s")

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
