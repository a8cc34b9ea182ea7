"""`anycard down [NAME…] [--forget]`"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from anycard.process import say
from anycard.serve import signals
from anycard.serve.servers import records, remembered, running
from anycard.serve.up import recall


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a server's name, or its model's (default: all of your servers)",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help="also stop the containers that other users started with `up`",
    )
    parser.add_argument(
        "--forget",
        action="store_true",
        help="also forget the settings that `anycard up NAME` would recall; "
        "the server need not be up",
    )
    args = parser.parse_args(argv)
    found = running.look()
    stopped = set(remembered.names()) - {server.record.name for server in found}
    if args.names:
        only_to_forget = [n for n in args.names if args.forget and records.name_for(n) in stopped]
        chosen = [running.named(found, n) for n in args.names if n not in only_to_forget]
        stopped = set(map(records.name_for, only_to_forget))
    else:
        chosen = [
            s for s in found if args.all or Path(s.record.folder).is_relative_to(records.root())
        ]
        if others := [server.record.name for server in found if server not in chosen]:
            say(f"another user started {', '.join(others)}. Name it, or add --all.")
    by_name = {server.record.name: server for server in chosen}
    with signals.postponed(), ThreadPoolExecutor() as pool:
        list(pool.map(lambda server: server.stop(), by_name.values()))
    kept = [name for name in remembered.names() if name in by_name or name in stopped]
    if by_name or not (args.forget and kept):
        print(f"Stopped {', '.join(by_name)}." if by_name else "Nothing was stopped.")
    if args.forget and kept:
        for name in kept:
            remembered.forget(name)
        print(f"Forgot {', '.join(kept)}.")
    elif sys.stdout.isatty():
        for name in by_name.keys() & kept:
            print(f"`{recall.command_for(name)}` starts it again, with the same settings.")
    return 0
