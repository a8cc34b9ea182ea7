"""Takes reasoning out of an answer's text, for a server that has no reasoning parser."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from anycard.chat.client import Delta

OPENING, CLOSING = "<think>", "</think>"


def separated(deltas: Iterable[Delta]) -> Iterator[Delta]:
    """Only a tag at the very start opens reasoning, since an answer may also talk about one."""
    held, is_thinking = "", False  # `held` may yet turn out to be a tag.
    deltas = iter(deltas)
    for delta in deltas:
        held += delta.content
        if not is_thinking and held.lstrip().startswith(OPENING):
            held, is_thinking = held.lstrip().removeprefix(OPENING), True
        if not is_thinking and not OPENING.startswith(held.lstrip()):
            yield replace(delta, content=held)
            break
        thought = ""
        if is_thinking:
            thought, closed, answer = held.partition(CLOSING)
            if closed:
                yield replace(delta, reasoning=delta.reasoning + thought, content=answer)
                break
            held = _start_of_tag(thought)
            thought = thought.removesuffix(held)
        yield replace(delta, reasoning=delta.reasoning + thought, content="")
    else:
        yield Delta(reasoning=held) if is_thinking else Delta(content=held)
    yield from deltas


def _start_of_tag(text: str) -> str:
    """The end of `text`, if the closing tag begins with it."""
    _, bracket, rest = text.rpartition("<")
    return bracket + rest if bracket and CLOSING.startswith(bracket + rest) else ""
