"""`anycard chat [MODEL|SERVER] [PROMPT…]`"""

import argparse
import io
import os
import sys
from functools import partial

from anycard.chat import finding, session
from anycard.chat.client import Client, Failed, Model
from anycard.chat.conversation import Conversation
from anycard.errors import AnycardError
from anycard.process import say

MOST_INPUT_BYTES = 16 << 20  # Several times what the longest contexts hold.
EPILOG = """With a PROMPT, or with text on standard input, it prints one answer and exits. If no
server has the model, it starts one in the background, and downloads the model if it must.
The key comes from VLLM_API_KEY, VLLM_API_KEY_FILE or OPENAI_API_KEY."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args = _parse(parser, argv)
    given = {"temperature": args.temperature, "max_tokens": args.max_tokens}
    options = {name: session.option_value(name, text) for name, text in given.items() if text}
    is_interactive = not args.prompt and os.isatty(0)
    question = "" if is_interactive else _question(args.prompt)
    find = partial(finding.at, args.url) if args.url else finding.here
    try:
        client, model = find(args.model)
        chat = session.Session(
            client,
            model,
            Conversation(system=_text(args.system)),
            options,
            thinks=args.think,
            shows_statistics=args.verbose,
        )
        if is_interactive:
            from anycard.chat.repl import Repl  # prompt_toolkit is slow to import.

            Repl(chat, partial(_another, args.url)).run()
        else:
            chat.ask(question)
    except finding.NotStarted as failure:
        return failure.status if failure.status > 0 else 1
    except Failed as error:
        say(str(error).rstrip())
        return 1
    return 0


def _another(url: str | None, name: str) -> tuple[Client, Model]:
    try:
        return finding.at(url, name) if url else finding.here(name)
    except finding.NotStarted:
        raise AnycardError(f"{name} was not started", "The chat goes on as it was.") from None


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.epilog = EPILOG
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL|SERVER",
        help="a model, a profile or a server's name; not needed if there is only one",
    )
    add("prompt", nargs="*", metavar="PROMPT", help="a question to answer, in place of a chat")
    add("--url", help="talk to the OpenAI-compatible server at this address")
    add("--system", default="", metavar="TEXT", help="the system message")
    add("--temperature", metavar="T", help="0 always takes the likeliest token")
    add("--max-tokens", metavar="N", help="the most tokens in an answer")
    add(
        "--think",
        action=argparse.BooleanOptionalAction,
        help="turn a reasoning model's thinking on or off, if its chat template allows",
    )
    add("-v", "--verbose", action="store_true", help="show tokens and speed after each answer")
    args = parser.parse_intermixed_args(argv)
    # No model's name has a space in it, unless it is a path.
    if args.model and len(args.model.split()) > 1 and not os.path.exists(args.model):  # noqa: PTH110 (Path raises on a long name)
        args.model, args.prompt = None, [args.model, *args.prompt]
    if args.model and args.model.lower().startswith("http://") and not args.url:
        args.model, args.url = None, args.model
    return args


def _question(words: list[str]) -> str:
    """Piped text comes first, since models follow an instruction best when it is at the end."""
    parts = [_piped().strip("\n").rstrip(), _text(" ".join(words))]
    if not (question := "\n\n".join(filter(str.strip, parts))):
        raise AnycardError("there is nothing to ask", "Give a prompt, or run this on a terminal.")
    return question


def _piped() -> str:
    if not sys.stdin or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read(MOST_INPUT_BYTES + 1)
    if len(data) > MOST_INPUT_BYTES:
        raise AnycardError(f"the input is over {MOST_INPUT_BYTES >> 20} MiB", "Send a part of it.")
    if b"\0" in data:
        raise AnycardError("the input is not UTF-8 text", "Convert it, as with `iconv`.")
    return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()


def _text(argument: str) -> str:
    """An argument's bytes need not be valid UTF-8, as a request's must."""
    return os.fsencode(argument).decode(errors="replace")
