"""`anycard top [--url URL] [--once] [--json]`"""

import argparse
import json
import os
import time
from dataclasses import asdict

from anycard.serve.servers import endpoints
from anycard.top import screen, view
from anycard.top.watch import Snapshot, Watch

SHORTEST_S, LONGEST_S = 0.1, 3600
EPILOG = """q quits. When the output is not a terminal, it prints one snapshot, and exits with 1 if a
server could not be read. The key comes from VLLM_API_KEY, VLLM_API_KEY_FILE or OPENAI_API_KEY."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog = EPILOG
    add = parser.add_argument
    add(
        "--url",
        action="append",
        default=[],
        help="watch the router or vLLM at this address, not this machine's; repeat it for more",
    )
    add(
        "--interval",
        type=float,
        default=1,
        metavar="S",
        help="the seconds between readings, over which rates are taken (default: %(default)s)",
    )
    add("--once", action="store_true", help="print one snapshot, even on a terminal")
    add("--json", action="store_true", help="print one snapshot as JSON")
    args = parser.parse_args(argv)
    if not SHORTEST_S <= args.interval <= LONGEST_S:
        parser.error(f"--interval takes {SHORTEST_S} to {LONGEST_S} seconds")
    watch = Watch([endpoints.at(url) for url in args.url])
    has_screen = os.isatty(0) and os.isatty(1) and os.environ.get("TERM") != "dumb"
    if has_screen and not (args.once or args.json):
        screen.run(watch, args.interval)
        return 0
    snapshot = watch.look()
    if any(m.generated_tokens is not None for server in snapshot.servers for m in server.models):
        time.sleep(args.interval)  # A rate takes two readings.
        snapshot = watch.look()
    print(_as_json(snapshot) if args.json else view.as_text(snapshot))
    return 1 if any(server.problem for server in snapshot.servers) else 0


def _as_json(snapshot: Snapshot) -> str:
    data = asdict(snapshot)
    for server in data["servers"]:
        del server["taken_at"]
    return json.dumps(data, indent=2)
