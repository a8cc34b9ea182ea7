"""`anycard pull MODEL|PROFILE [--force] [vLLM's flags]`"""

import argparse
import os
from pathlib import Path

from anycard.errors import AnycardError
from anycard.hardware import catalog, containers
from anycard.profile import flags
from anycard.secrets import credentials
from anycard.serve import signals
from anycard.serve.up import platforms
from anycard.serve.up.request import Request

USAGE = "%(prog)s MODEL|PROFILE [options] [vLLM's flags]"
EPILOG = """MODEL is a hub name, a hub URL or org/name-GGUF[:Q4_K_M]. Without a tag, it takes the
quant that `up` would. vLLM's own flags may follow, such as --max-model-len 32k, and count in the
check. A download that broke off goes on from where it stopped.
Exit status: 0 if the model is here, 1 if it would not run, 2 if it cannot be downloaded."""


def main(parser: argparse.ArgumentParser, argv: list[str], root: Path = Path("/")) -> int:
    own, request = _parse(parser, argv)
    try:
        platform, _ = platforms.choose(request, root, to_start=False)
    except containers.NoContainerRuntime as absent:
        cause = f"{request.source} needs a container, and {absent.cause}"
        raise AnycardError(cause, f"{absent.fix} --force downloads it all the same.") from None
    profile = request.profile(platform)
    # huggingface_hub reads its variables when it is imported, so set them before importing it.
    os.environ.update(profile.model_variables)
    credentials.load()
    if folder := profile.text("download-dir"):
        os.environ["HF_HUB_CACHE"] = str(Path(folder).expanduser().absolute())
    from anycard.disk import pulling

    with signals.as_interrupt():
        return pulling.run(request, profile, platform, force=own.force, root=root)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, Request]:
    parser.usage, parser.epilog, parser.allow_abbrev = USAGE, EPILOG, False
    add = parser.add_argument
    add("--force", action="store_true", help="download it even if it would not run here")
    add(
        "--card",
        action="append",
        default=[],
        metavar="ID",
        help="check it for this card from `anycard cards`, which need not be in this machine",
    )
    add("--gpus", type=int, metavar="N", help="check it for this tensor-parallel size")
    add("--native", action="store_true", help="check it for the CPU")
    own, rest = parser.parse_known_args([word for word in argv if word != "--"])
    names, args = flags.parse(rest)
    if "model" in args:
        names.append(str(args.pop("model")))
    if len(names) != 1:
        parser.error(f"name one model or profile, not {len(names)}")
    flags.set_tensor_parallel_size(args, own.gpus)
    cards = tuple(catalog.gpus_named(own.card))
    # As in a dry run of `up`, the cards and the container engine need not be here.
    return own, Request(
        names[0], args, cards=cards, native=own.native, dry_run=bool(cards) or own.force
    )
