"""`anycard list [NAME] [--all] [--json]`"""

import argparse
import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from anycard.disk import stored, usage
from anycard.disk.stored import StoredModel
from anycard.hardware import space
from anycard.process import say
from anycard.tables import columns

HEADINGS = ("NAME", "FORMAT", "SIZE", "MODIFIED", "STATE")
DAY_S = 86_400
UNITS_S = {
    "year": 365 * DAY_S,
    "month": 30 * DAY_S,
    "week": 7 * DAY_S,
    "day": DAY_S,
    "hour": 3600,
    "minute": 60,
}


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    add = parser.add_argument
    add("name", nargs="?", default="", help="list only the models whose names hold this text")
    add(
        "-a",
        "--all",
        action="store_true",
        help="also list adapters, tokenizers and whatever else is in the Hugging Face cache",
    )
    add("--json", action="store_true", help="print the models as JSON")
    args = parser.parse_args(argv)

    models = [
        model
        for model in stored.everything()
        if (args.all or model.state != "other") and _plain(args.name) in _plain(model.name)
    ]
    users = usage.users() if models else []
    for user in users:
        if user.is_unknown:
            say(f"the router {user.name} does not say which models it has loaded. {user.fix}")
    rows = [(model, _users_of(model, users)) for model in models]
    if args.json:
        print(json.dumps({"models": [_as_json(*row) for row in rows]}, indent=2))
    elif rows:
        print(columns(HEADINGS, [_cells(*row) for row in rows]))
    elif args.name:
        print(f"No model's name holds '{args.name}'.")
    else:
        print("No models are here. `anycard pick` suggests some, and `anycard pull` gets one.")
    return 0


def _plain(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _users_of(model: StoredModel, users: Sequence[usage.User]) -> list[str]:
    return list(dict.fromkeys(user.name for user in users if user.uses(model)))


def _as_json(model: StoredModel, users: Sequence[str]) -> dict[str, object]:
    return {
        "name": model.name,
        "state": model.state,
        "format": model.format,
        "size_bytes": model.size_bytes,
        "partial_bytes": stored.size_of(model.unfinished),
        "modified": datetime.fromtimestamp(model.modified, UTC).isoformat(timespec="seconds"),
        "origin": "hub" if model.repository else "ollama",
        "revision": model.entry.revision if model.entry else None,
        "path": str(model.entry.path) if model.entry else None,
        "in_use": bool(users),
        "used_by": users,
    }


def _cells(model: StoredModel, users: Sequence[str]) -> tuple[str | None, ...]:
    states: list[str] = [] if model.state == "complete" else [model.state]
    if model.state == "complete" and (extra := stored.size_of(model.unfinished)):
        states.append(f"with {space.size(extra)} of a partial download")
    if users:
        states.append(f"in use by {users[0]}")
    age = _age(time.time() - model.modified) if model.modified else None
    return model.name, model.format, space.size(model.size_bytes), age, ", ".join(states) or None


def _age(seconds: float) -> str:
    for unit, length in UNITS_S.items():
        if (count := int(seconds // length)) > 0:
            return f"{count} {unit}{'s' if count > 1 else ''} ago"
    return "just now"
