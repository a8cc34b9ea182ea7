"""Checks tool calls as an agent uses them: whole, streamed, and with a result sent back."""

import json
import re
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import SkipTest

from anycard.serve.smoke import judge
from anycard.serve.smoke.deep.chat import (
    Chat,
    Messages,
    Refused,
    is_stuck,
    recall_fault,
    skip_if_still_thinking,
    user,
)
from anycard.serve.smoke.deep.replies import Call, Reply

NAME = "book_hotel"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": NAME,
            "description": "Book a hotel room in a city.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "The city's name"},
                    "nights": {"type": "integer", "description": "The number of nights"},
                },
                "required": ["city", "nights"],
            },
        },
    }
]
# Each value spans several tokens, so a lost fragment shows even if the rest is still JSON.
CITY, NIGHTS = "Rio de Janeiro", 12
ROOM = "582"
# A call as bare JSON or as Python, which is how Llama writes one.
BARE_CALL = re.compile(rf"""["']{NAME}["']\s*,|:\s*["']{NAME}["']|{NAME}\s*[({{]""")
CLOSING_MARK = re.compile(r"</(?:\w+:)?(?:tool_call|function|parameter)")
NO_CALL = "the model made no tool call"
PARSER_FIX = "Start the server with the --tool-call-parser of this model's family."
IGNORED_FIX = "The server or a proxy drops `tools`, or the calls. " + PARSER_FIX
STREAM_FIX = (
    "If whole calls pass, the parser fails only on streams, often when a step brings several "
    "tokens. Try without --speculative-config or --stream-interval, or another --tool-call-parser."
)


def test_whole_tool_call(chat: Chat) -> None:
    _require_call(chat, PARSER_FIX)


def test_streamed_tool_call(chat: Chat) -> None:
    _require_call(chat, STREAM_FIX, stream=True)


def test_tool_result_is_used(chat: Chat) -> None:
    asked = user(f"{request(CITY, NIGHTS)} Then tell me the room number.")
    reply = chat.ask([asked, *call_and_result(CITY, NIGHTS)], ROOM, tools=TOOLS)
    if fault := recall_fault(reply, ROOM):
        fix = "The chat template may drop messages of the role `tool`. Give another with --chat-template."
        raise chat.failure(f"after a tool's result, {fault}", reply, fix)


def request(city: str, nights: int) -> str:
    return f"Book a hotel in {city} for {nights} nights."


def call_and_result(city: str, nights: int) -> Messages:
    """A sound call of our own making, so that a parser's fault does not fail later turns too."""
    call_id = f"call{nights:05}"  # Mistral's templates demand nine letters or digits.
    function = {"name": NAME, "arguments": json.dumps({"city": city, "nights": nights})}
    call = {"id": call_id, "type": "function", "function": function}
    result = json.dumps({"status": "booked", "room_number": int(ROOM)})
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": result},
    ]


def _require_call(chat: Chat, fix: str, **fields: Any) -> None:
    ask = partial(chat.ask, [user(request(CITY, NIGHTS))], tools=TOOLS, **fields)
    reply = ask()
    fault = call_fault(reply, CITY, NIGHTS)
    if fault == NO_CALL:
        # A sound model may decline in words, but a sound server can make it call the tool.
        with suppress(Refused):  # Not every server takes "required".
            forced = ask(tool_choice="required")
            if not (forced.calls or forced.is_cut_off):
                raise chat.failure(f"{NO_CALL}, even where one is required", forced, IGNORED_FIX)
        raise SkipTest(
            f"{NO_CALL}, so the parser is not proved. If the model knows tools, "
            "its template may not show them: give another with --chat-template."
        )
    if fault:
        raise chat.failure(fault, reply, fix)


def call_fault(reply: Reply, city: str, nights: int) -> str | None:
    """Why `reply` is not the call that `request(city, nights)` asks for, or None if it is."""
    skip_if_still_thinking(reply)
    if judge.CALL_MARK.search(reply.answer) or CLOSING_MARK.search(reply.answer):
        return "a tool call's markup is left in the text"
    if not reply.calls:
        return _missing_call_fault(reply)
    for call in reply.calls:
        if fault := _function_fault(call, city, nights):
            return fault
    ids = [call.id for call in reply.calls]
    if not all(ids) or len(set(ids)) < len(ids):
        return "a call has no id of its own, so a client cannot send its result back"
    if reply.finish_reason != "tool_calls":
        return f"finish_reason is {reply.finish_reason!r}, and agents wait for 'tool_calls'"
    return None


def _missing_call_fault(reply: Reply) -> str:
    if BARE_CALL.search(reply.answer):
        return "a tool call is left in the text"
    if not reply.answer or reply.finish_reason == "tool_calls":
        return "the tool call is lost, or is filed under reasoning"
    return "the answer is garbled" if is_stuck(reply) else NO_CALL


def _function_fault(call: Call, city: str, nights: int) -> str | None:
    if call.name != NAME:
        return f"the call is not to the only tool, {NAME}"
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, TypeError):
        arguments = None
    if not isinstance(arguments, dict):
        return "the call's arguments are not the text of a JSON object"
    # A sound model may add the country, or put the number in quotes.
    named = str(arguments.get("city")).partition(",")[0].strip()
    if named.lower() != city.lower() or arguments.get("nights") not in (nights, str(nights)):
        return f"the call's arguments are not {city!r} and {nights}"
    return None
