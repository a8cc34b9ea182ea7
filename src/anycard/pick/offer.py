"""What `anycard up` does on a GPU when it is given no model."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anycard.check import card_selection
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect
from anycard.pick import ranking, summary
from anycard.pick.candidates import Choice
from anycard.process import say
from anycard.serve.up import sizing
from anycard.serve.up.request import Request


def request_for(request: Request, platform: str, root: Path) -> Request:
    """On a terminal, the model that the user picks. A script gets the list, and the default."""
    cards = _cards(request, platform, root)
    picks = ranking.pick(cards, None, request.host_bytes, bool(request.cards)) if cards else None
    if not (picks and picks.choices):
        return request
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        say(f"no model was named, so this starts {request.source}, a small one for testing")
        print(f"\n{summary.render(picks)}\n", file=sys.stderr, flush=True)
        return request
    print(f"No model was named. On {summary.cards_text(cards)}, we predict:\n", file=sys.stderr)
    for number, choice in enumerate(picks.choices, 1):
        print(f"{number}. {summary.title(choice)}\n   {summary.facts(choice)}", file=sys.stderr)
    print(f"0. {request.source}, a small model for testing\n", file=sys.stderr)
    chosen = _ask(picks.choices)
    if chosen is None:
        return request
    say(f"next time: {chosen.command}")
    return replace(request, source=chosen.model, flags={**chosen.vllm_args, **request.flags})


def _cards(request: Request, platform: str, root: Path) -> list[catalog.Gpu]:
    """The cards that the flags ask for, or all those of the largest kind."""
    here = detect.worth_serving(detect.adapters(root))
    found = [gpu for card in here if card.target == platform and (gpu := card.as_gpu())]
    wanted = sizing.ranks(request.flags)
    if request.cards:
        return list(request.cards) * (wanted if len(request.cards) == 1 else 1)
    is_given = wanted > 1 or sizing.TENSOR in request.flags
    return card_selection.largest(found, wanted if is_given else None)


def _ask(choices: Sequence[Choice]) -> Choice | None:
    """Enter alone picks nothing, since a choice starts a download of many gigabytes."""
    by_number = {"0": None} | {str(number): one for number, one in enumerate(choices, 1)}
    while True:
        print(f"Start which? [0-{len(choices)}, or q] ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline().decode(errors="replace")
        answer = line.strip().rstrip(".").lower()
        if answer in by_number:
            return by_number[answer]
        if not line or answer in ("q", "quit"):
            raise AnycardError("no model was chosen", "Name one, as in `anycard up org/name`.")
