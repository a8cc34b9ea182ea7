"""`anycard rm MODEL… [--all] [--force]`"""

import argparse
from collections.abc import Collection

from anycard.disk import removal, stored, usage
from anycard.disk.stored import StoredModel
from anycard.hardware import space
from anycard.process import say
from anycard.serve import signals

EPILOG = """It removes from the Hugging Face cache, and never from Ollama's store or a folder of
yours. If any of the models is in use or unknown, none is removed.
Exit status: 0 if they were removed, 1 if one is in use, 2 for an unknown or ambiguous name."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog, parser.allow_abbrev = EPILOG, False
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a name from `anycard list`")
    add("--all", action="store_true", help="remove every quant of the named models")
    add("--force", action="store_true", help="remove it even if something seems to use it")
    args = parser.parse_args(argv)

    found = stored.everything()
    chosen = {
        model.name: model
        for name in args.models
        for model in removal.named(name, found, all_quants=args.all)
    }
    if not args.force and (refusal := _in_use(chosen.values())):
        say(refusal)
        return 1
    for model in chosen.values():
        with signals.postponed():
            freed = removal.remove(model)
        print(f"Removed {model.name}, which freed {space.size(freed)}.")
    return 0


def _in_use(models: Collection[StoredModel]) -> str | None:
    users = usage.users()
    for model in models:
        for user in users:
            if user.uses(model):
                return f"{model.name} is in use by {user.name}, so nothing was removed. {user.fix}"
    for user in users:
        if user.is_unknown:
            cause = f"the router {user.name} does not say which models it has loaded"
            return f"{cause}, so nothing was removed. {user.fix}"
    return None
