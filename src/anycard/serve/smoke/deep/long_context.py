"""Checks that a prompt which nearly fills the context is read whole, and read rightly."""

from unittest import SkipTest

from anycard.process import say
from anycard.serve.smoke.client import CheckFailed
from anycard.serve.smoke.deep import documents
from anycard.serve.smoke.deep.chat import (
    BRIEF_TOKENS,
    THINKING_TOKENS,
    Chat,
    Messages,
    Refused,
    recall_fault,
    user,
)
from anycard.serve.smoke.deep.documents import Fact
from anycard.serve.smoke.deep.replies import Reply

LATE, EARLY = Fact("secret code", "739"), Fact("name of the horse", "Juniper")
DEPTHS = {EARLY: 0.0, LATE: 0.97}
# How far the server's count may fall below ours before we call the prompt truncated.
LEAST_SHARE_READ = 0.97
DEPTH_FIX = (
    "The model answers rightly from a short prompt, so the long one is cut or garbled. Try without "
    "--kv-cache-dtype or RoPE scaling, or with another --attention-backend. --max-context finds "
    "the length that works, for --max-model-len."
)
TRUNCATION_FIX = (
    "The server or a proxy truncates prompts silently. Give it the context that it claims, or "
    "claim less with --max-model-len."
)


def test_fact_near_the_end_of_the_context(chat: Chat) -> str:
    if not chat.context:
        raise SkipTest("the server does not tell its context. Give it with --max-context.")
    short = _prompt(documents.SENTENCES_PER_PARAGRAPH)
    control = chat.ask(short, LATE.value)
    if fault := recall_fault(control, LATE.value):
        fix = "The model is too small for this check, or `anycard verify` finds a bad kernel."
        raise chat.failure(f"even for a fact in a short prompt, {fault}", control, fix)
    room = _room_to_answer(control, chat.context)
    # /tokenize may not render a chat exactly as the chat route does.
    uncounted = control.prompt_tokens - (chat.count(short) or 0) if control.prompt_tokens else 0
    sentences, tokens = documents.fit(chat, _prompt, chat.context - room - uncounted)
    tokens += uncounted
    say(f"sending {tokens:,} tokens, for a context of {chat.context:,}; --max-context sends fewer")
    reply = _ask(chat, _prompt(sentences), tokens, room)
    where = f"a prompt of {reply.prompt_tokens or tokens:,} tokens"
    if fault := recall_fault(reply, LATE.value):
        raise chat.failure(f"for a fact near the end of {where}, {fault}", reply, DEPTH_FIX)
    note = f"it found a fact near the end of {where}, {_share(chat)}"

    # A server that drops the start of a prompt keeps the late fact. Its count of tokens gives it
    # away, and where there is no count, only the early fact can.
    say("asking for a fact at the start of the same prompt")
    reply = _ask(chat, _prompt(sentences, EARLY), tokens, room)
    try:
        fault = recall_fault(reply, EARLY.value)
    except SkipTest:
        return f"{note}. It ran out of tokens while it thought about one at the start."
    if not fault:
        return f"{note}, and one at the start"
    if not reply.prompt_tokens:
        raise chat.failure(f"for a fact at the start of {where}, {fault}", reply, TRUNCATION_FIX)
    return f"{note}. It missed one at the start, as a small model or a truncating server would."


def _prompt(sentences: int, asked: Fact = LATE) -> Messages:
    return [user(f"{documents.text(sentences, DEPTHS)}\n\n{asked.question}")]


def _room_to_answer(reply: Reply, context: int) -> int:
    """The tokens to leave free, going by how long the model thought about a short prompt."""
    if reply.text.strip() == reply.answer:
        return BRIEF_TOKENS
    # A model thinks for longer about a longer text.
    thought = reply.usage.get("completion_tokens") or len(reply.text) // 3
    return min(max(1024, 4 * thought), THINKING_TOKENS, context // 4)


def _ask(chat: Chat, messages: Messages, tokens: int, room: int) -> Reply:
    try:
        reply = chat.send(messages, room)
    except Refused as refusal:
        raise CheckFailed(
            f"a prompt of about {tokens:,} tokens, {_share(chat)}, got {refusal.status}: "
            f"{refusal.said}. See the server's log and any proxy's limits, or lower --max-model-len."
        ) from None
    if reply.prompt_tokens and reply.prompt_tokens < LEAST_SHARE_READ * tokens:
        raise CheckFailed(
            f"the server read {reply.prompt_tokens:,} tokens of about {tokens:,}. {TRUNCATION_FIX}"
        )
    return reply


def _share(chat: Chat) -> str:
    if chat.context == chat.server_context:
        return f"in a context of {chat.context:,}"
    whole = f" of the server's {chat.server_context:,}" if chat.server_context else ""
    return f"capped at {chat.context:,}{whole}"
