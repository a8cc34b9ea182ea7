"""`anycard status [--all] [--json]`"""

import argparse
import json
import sys
from contextlib import suppress

from anycard.errors import AnycardError
from anycard.serve.servers import container, records, remembered, running
from anycard.serve.servers.records import Record
from anycard.tables import columns

ROUTERS_MODEL = "(any)"  # `anycard top` lists those that it has loaded.


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="print the servers as JSON")
    parser.add_argument(
        "-a",
        "--all",
        action="store_true",
        help="also list the servers that are down, which `anycard up NAME` starts again",
    )
    args = parser.parse_args(argv)
    rows = {record.name: _row(record, "preparing", None) for record in records.claims()}
    for server in running.look():
        state = server.status()
        if state == "running":
            state = "ready" if running.answers(server.record) else "loading"
        kind = "container" if isinstance(server, container.Container) else "process"
        rows[server.record.name] = _row(server.record, state, kind)
    down = [name for name in remembered.names() if name not in rows]
    if args.all:
        rows |= {name: _row_when_down(name) for name in down}
    if args.json:
        print(json.dumps({"servers": list(rows.values())}, indent=2))
    elif rows:
        headings = [key.upper() for key in next(iter(rows.values()))]
        print(columns(headings, [list(row.values()) for row in rows.values()]))
    else:
        print("Nothing is up. `anycard up MODEL` starts one.")
    if down and sys.stdout.isatty() and not (args.all or args.json):
        print(f"Down: {', '.join(down)}. `anycard up NAME` starts one with the settings it had.")
    return 0


def _row(record: Record, state: str, kind: str | None) -> dict[str, str | None]:
    return {
        "name": record.name,
        "state": state,
        "url": f"{running.url(record)}/v1",
        "target": record.target,
        "cards": ",".join(map(str, record.cards)) or None,
        "kind": kind,
        "model": ROUTERS_MODEL if record.is_router else record.served_as,
    }


def _row_when_down(name: str) -> dict[str, str | None]:
    source = None
    with suppress(AnycardError):  # `up NAME` says what is wrong with the file.
        if settings := remembered.find(name):
            source = settings.source
    unknown = dict.fromkeys(("url", "target", "cards", "kind"))
    return {"name": name, "state": "down", **unknown, "model": source}
