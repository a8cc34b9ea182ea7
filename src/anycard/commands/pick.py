"""`anycard pick [--card ID] [--gpus N] [--for USE] [--ram GIB] [--json]`"""

import argparse
import json

from anycard import api
from anycard.errors import AnycardError
from anycard.hardware import unserved
from anycard.pick import catalogue, summary
from anycard.process import say

EPILOG = """The choices come from a catalogue that ships with anycard, so this needs no network.
Exit status: 0 if there are choices, 1 if there are none, 2 for unusable input."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog, parser.allow_abbrev = EPILOG, False
    add = parser.add_argument
    add(
        "--card",
        action="append",
        default=[],
        metavar="ID",
        help="a card from `anycard cards`, cpu, or an architecture and its GiB, as in sm_86:12; "
        "repeat it for a mixed set (default: this machine's)",
    )
    add("--gpus", type=int, metavar="N", help="how many cards to split a model over")
    add("--for", dest="use", type=str.lower, choices=catalogue.USES, help="list more, for one use")
    add("--ram", type=float, metavar="GIB", help="the host's memory (default: this machine's)")
    add("--json", action="store_true", help="print the choices as JSON")
    own = parser.parse_args(argv)
    try:
        picks = api.pick(own.card, gpus=own.gpus, use=own.use, ram_gib=own.ram, on_note=say)
    except AnycardError as error:
        if own.json:
            print(json.dumps({"cards": [], "choices": [], "error": str(error)}, indent=2))
        if not isinstance(error, unserved.UnservedCard):
            raise
        if not own.json:
            print(f"Nothing runs there: {error}")
        return 1
    print(json.dumps(picks.as_json(), indent=2) if own.json else summary.render(picks, own.use))
    return 0 if picks.choices else 1
