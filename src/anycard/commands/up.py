"""`anycard up [MODEL|PROFILE] [vLLM's flags]`"""

import argparse
import os
from pathlib import Path

from anycard.build.images.recipe import PLATFORMS
from anycard.check import draft_options
from anycard.hardware import catalog
from anycard.pick import offer
from anycard.profile import exposure, flags, profiles
from anycard.secrets import credentials
from anycard.serve import signals
from anycard.serve.up import platforms
from anycard.serve.up.request import Request

SPECULATION = "speculative-config"
USAGE = "%(prog)s [MODEL|PROFILE] [options] [vLLM's flags]"
EPILOG = """MODEL is a hub name, a hub URL, a folder, or a GGUF model: a file,
org/name-GGUF[:Q4_K_M] or a name in Ollama. Any of vLLM's own flags may follow, such as
--max-model-len 32k or --port 8001; `up` chooses a value only for flags that are not given."""


def main(parser: argparse.ArgumentParser, argv: list[str], root: Path = Path("/")) -> int:
    own, request = _parse(parser, argv)
    platform, runtime = platforms.choose(request, root)
    if own.is_bare and platform != "cpu":
        request = offer.request_for(request, platform, root)
    profile = request.profile(platform)
    # huggingface_hub reads its variables when it is imported, so set them before importing `steps`.
    host_variables = (*profiles.MODEL_VARIABLES, credentials.KEY, exposure.CONSENT)
    os.environ.update({n: v for n, v in profile.env.items() if n.startswith(host_variables)})
    credentials.load()
    if folder := profile.text("download-dir"):
        os.environ["HF_HUB_CACHE"] = str(Path(folder).expanduser().absolute())
    from anycard.serve.up import steps

    choices = steps.Choices(own.save, own.force, not own.no_smoke, own.wait)
    with signals.as_interrupt():
        return steps.run(request, profile, platform, runtime, choices, root)


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, Request]:
    parser.usage, parser.epilog, parser.allow_abbrev = USAGE, EPILOG, False
    add = parser.add_argument
    add("--dry-run", action="store_true", help="print what would run, and start nothing")
    add(
        "--save",
        nargs="?",
        const="",
        metavar="FILE",
        help="save the chosen settings as a profile (default: NAME.yaml)",
    )
    add("--name", help="the server's name (default: the model's)")
    add(
        "--target",
        type=str.lower,
        choices=PLATFORMS,
        help="the image to run (default: the one for this machine's cards)",
    )
    add(
        "--gpus",
        type=int,
        metavar="N",
        help="the tensor-parallel size (default: the fewest that fit)",
    )
    add(
        "--card",
        action="append",
        default=[],
        metavar="ID",
        help="use only cards of this kind: an id from `anycard cards`, or an architecture and its "
        "GiB, as in sm_86:12; with --dry-run it need not be in this machine",
    )
    add("--native", action="store_true", help="serve on the CPU, without a container")
    add(
        "--force",
        action="store_true",
        help="start even if `anycard check` says that it will not run",
    )
    add("--no-speculation", action="store_true", help="leave the checkpoint's MTP layer off")
    add("--no-smoke", action="store_true", help="do not test the server's answers once it is ready")
    add(
        "--wait",
        type=float,
        default=1200,
        metavar="S",
        help="give up after this many seconds with no new log line (default: 1200)",
    )
    own, rest = parser.parse_known_args([word for word in argv if word != "--"])
    names, args = flags.parse(rest)
    if "model" in args:
        names.append(str(args.pop("model")))
    if len(names) > 1:
        parser.error(f"name one model or profile, not {len(names)}")
    if not names and own.save:
        parser.error("name the model before --save")
    if not own.wait > 0:
        parser.error("--wait takes a number of seconds")
    if own.no_speculation:
        if draft_options.read(args):
            parser.error("--no-speculation contradicts the flags that ask for speculation")
        args[SPECULATION] = "None"  # As vLLM spells it. Being an option, it is kept by --save.
    flags.set_tensor_parallel_size(args, own.gpus)
    cards = tuple(catalog.gpus_named(own.card))
    own.is_bare = not names
    source = names[0] if names else profiles.DEFAULT
    return own, Request(source, args, own.target, cards, own.name, own.native, own.dry_run)
