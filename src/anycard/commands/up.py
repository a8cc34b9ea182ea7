"""`anycard up [MODEL|PROFILE|NAME] [vLLM's flags]`"""

import argparse
import os
from dataclasses import replace
from pathlib import Path

from anycard.build.images.recipe import PLATFORMS
from anycard.check import draft_options
from anycard.check.settings import ram_bytes
from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.pick import offer
from anycard.profile import exposure, flags, profiles
from anycard.secrets import credentials
from anycard.serve import signals
from anycard.serve.servers import remembered
from anycard.serve.servers.remembered import Settings
from anycard.serve.up import platforms, recall
from anycard.serve.up.request import Request

SPECULATION = "speculative-config"
WAIT_S = 1200
USAGE = "%(prog)s [MODEL|PROFILE|NAME] [options] [vLLM's flags]"
EPILOG = """MODEL is a hub name, a hub URL, a folder, or a GGUF model: a file,
org/name-GGUF[:Q4_K_M] or a name in Ollama. Any of vLLM's own flags may follow, such as
--max-model-len 32k or --port 8001; `up` chooses a value only for flags that are not given.
NAME is a server that was up before. It starts with the settings that it had, under any new ones."""


def main(parser: argparse.ArgumentParser, argv: list[str], root: Path = Path("/")) -> int:
    _add_options(parser)
    own, request = _parse(parser, argv)
    settings = None if own.is_bare else recall.settings_for(request.source, is_demanded=own.recall)
    if settings:
        request = _recalled(parser, settings, own, request)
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
    from anycard.serve.up import decision, steps

    name = decision.name_of(request, profile)
    if settings:
        recall.announce(settings, request)
    else:
        recall.mention_unused(name, request)
    choices = steps.Choices(own.save, own.force, not own.no_smoke, own.wait or WAIT_S)
    with signals.as_interrupt():
        status = steps.run(request, profile, platform, runtime, choices, root)
    if status == 0 and not request.dry_run:
        recall.remember(name, request, profile, _as_words(own))
    return status


def _recalled(
    parser: argparse.ArgumentParser, settings: Settings, own: argparse.Namespace, new: Request
) -> Request:
    """The remembered request under the new one. `own` gains the options that it leaves open."""
    try:
        before, old = _parse(parser, [settings.source, *settings.arguments])
    except AnycardError as error:  # An upgrade may have removed one of vLLM's flags.
        raise remembered.unusable(settings.name, error.cause) from None
    own.force, own.no_smoke = own.force or before.force, own.no_smoke or before.no_smoke
    own.wait, own.ram = own.wait or before.wait, own.ram or before.ram
    if not (own.target or own.card or own.native):
        own.target, own.card, own.native = before.target, before.card, before.native
    return recall.laid_over(old, new, settings)


def _as_words(own: argparse.Namespace) -> list[str]:
    """Those of our options that a later start needs. --gpus and --no-speculation are flags by now."""
    switches = {"--native": own.native, "--force": own.force, "--no-smoke": own.no_smoke}
    words = [switch for switch, is_on in switches.items() if is_on]
    words += [f"--card={card}" for card in own.card]
    if own.target:
        words.append(f"--target={own.target}")
    if own.ram:
        words.append(f"--ram={own.ram:g}")
    if own.wait:
        words.append(f"--wait={own.wait:g}")
    return words


def _add_options(parser: argparse.ArgumentParser) -> None:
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
        "--recall",
        action="store_true",
        help="take NAME for a server that was up before, even if a profile or a model has that name",
    )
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
    add(
        "--ram",
        type=float,
        metavar="GIB",
        help="the host's memory to plan with (default: what the container engine has)",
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
        metavar="S",
        help=f"give up after this many seconds with no new log line (default: {WAIT_S})",
    )


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, Request]:
    own, rest = parser.parse_known_args([word for word in argv if word != "--"])
    names, args = flags.parse(rest)
    if "model" in args:
        names.append(str(args.pop("model")))
    if len(names) > 1:
        parser.error(f"name one model or profile, not {len(names)}")
    if not names and own.save:
        parser.error("name the model before --save")
    if not names and own.recall:
        parser.error("name the server to --recall")
    if own.wait is not None and not own.wait > 0:
        parser.error("--wait takes a number of seconds")
    if own.no_speculation:
        if draft_options.read(args):
            parser.error("--no-speculation contradicts the flags that ask for speculation")
        args[SPECULATION] = "None"  # As vLLM spells it. Being an option, it is kept by --save.
    flags.set_tensor_parallel_size(args, own.gpus)
    cards = tuple(catalog.gpus_named(own.card))
    own.is_bare = not names
    source = names[0] if names else profiles.DEFAULT
    request = Request(source, args, own.target, cards, own.name, own.native, own.dry_run)
    return own, replace(request, host_bytes=ram_bytes(own.ram))
