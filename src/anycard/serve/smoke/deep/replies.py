"""A chat's reply, in one shape whether it came whole or as a stream."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from anycard.serve.smoke.client import CheckFailed

# Without a reasoning parser, the thoughts are in the text. A template may write the opening mark.
ENDED_THOUGHT = re.compile(r".*(?:</(?:\w+:)?think>|\[/THINK\])", re.DOTALL)
OPEN_THOUGHT = re.compile(r"\s*(?:<(?:\w+:)?think>|\[THINK\])")


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: Any = ""  # JSON text, unless the server is at fault.


@dataclass
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)

    @property
    def answer(self) -> str:
        """The text without any thoughts that the server left in it."""
        if ended := ENDED_THOUGHT.match(self.content):
            return self.content[ended.end() :].strip()
        return "" if OPEN_THOUGHT.match(self.content) else self.content.strip()

    @property
    def text(self) -> str:
        return self.reasoning + self.content

    @property
    def is_cut_off(self) -> bool:
        return self.finish_reason == "length"

    @property
    def is_still_thinking(self) -> bool:
        return self.is_cut_off and bool(self.text.strip()) and not self.answer and not self.calls

    @property
    def prompt_tokens(self) -> int | None:
        return self.usage.get("prompt_tokens") or None

    @property
    def cached_tokens(self) -> int | None:
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens")


def whole(body: str) -> Reply:
    answer = json.loads(body)
    choice = answer["choices"][0]
    reply = Reply(finish_reason=choice.get("finish_reason"), usage=answer.get("usage") or {})
    _add_text(reply, choice["message"])
    for call in choice["message"].get("tool_calls") or []:
        function = call.get("function") or {}
        name, arguments = function.get("name") or "", function.get("arguments")
        reply.calls.append(Call(call.get("id") or "", name, arguments))
    return reply


def streamed(body: str) -> Reply:
    """Join the deltas as clients do: a call's fragments are matched by index, and appended."""
    events = [line[5:].strip() for line in body.split("\n") if line.startswith("data:")]
    reply = Reply()
    calls: dict[int, Call] = {}
    for event in (json.loads(event) for event in events if event != "[DONE]"):
        if event.get("error"):
            raise CheckFailed(
                f"the stream ends in an error: {event['error']}. See the server's log."
            )
        reply.usage = event.get("usage") or reply.usage
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            reply.finish_reason = choice.get("finish_reason") or reply.finish_reason
            _add_text(reply, delta)
            for fragment in delta.get("tool_calls") or []:
                _add_fragment(calls, fragment)
    if events[-1:] != ["[DONE]"]:
        raise CheckFailed(
            "the stream does not end with [DONE]. See the log of the server, or of a proxy before it."
        )
    reply.calls = list(calls.values())
    return reply


def _add_text(reply: Reply, message: dict[str, Any]) -> None:
    reply.content += message.get("content") or ""
    reply.reasoning += message.get("reasoning") or message.get("reasoning_content") or ""


def _add_fragment(calls: dict[int, Call], fragment: dict[str, Any]) -> None:
    function = fragment.get("function") or {}
    arguments = function.get("arguments") or ""
    if not isinstance(fragment.get("index"), int) or not isinstance(arguments, str):
        raise CheckFailed(
            "a streamed tool call has no index, or arguments that are not text, so clients cannot "
            "join its fragments. Try another --tool-call-parser, or turn streaming off in the client."
        )
    call = calls.setdefault(fragment["index"], Call())
    call.id = call.id or fragment.get("id") or ""
    call.name += function.get("name") or ""
    call.arguments += arguments
