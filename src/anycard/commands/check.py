"""`anycard check MODEL|PROFILE [--card ID] [--gpus N] [--json] [vLLM's flags]`"""

import argparse
import json
from dataclasses import asdict

from anycard import api
from anycard.check import summary
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import unserved
from anycard.process import say
from anycard.profile import flags

USAGE = "%(prog)s MODEL|PROFILE [--card ID] [--gpus N] [--ram GIB] [--json] [vLLM's flags]"
EPILOG = """MODEL is a hub name, a hub URL, a folder, or a GGUF model: a file,
org/name-GGUF[:Q4_K_M] or a name in Ollama. vLLM's own flags may follow, such as
--max-model-len 32k, --kv-cache-dtype fp8 or --quantization sym_int4.
Exit status: 0 if it will run, 1 if it will not or cannot be checked, 2 for unreadable input."""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.usage, parser.epilog, parser.allow_abbrev = USAGE, EPILOG, False
    parser.add_argument(
        "--card",
        action="append",
        default=[],
        metavar="ID",
        help="a card from `anycard cards`, or an architecture and its GiB, as in sm_86:12; "
        "repeat it for a mixed set (default: this machine's)",
    )
    parser.add_argument(
        "--gpus",
        type=int,
        metavar="N",
        help="the tensor-parallel size (default: the profile's, else the number of cards)",
    )
    parser.add_argument(
        "--ram", type=float, metavar="GIB", help="the host's memory (default: this machine's)"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    own, rest = parser.parse_known_args(argv)
    try:
        found = _check(parser, own, rest)
    except unserved.UnservedCard as error:
        refusal = _refusal(error)
        print(json.dumps(refusal, indent=2) if own.json else f"No: {error}")
        return 1
    except AnycardError as error:
        if own.json:
            print(json.dumps(_refusal(error), indent=2))
        raise
    print(json.dumps(found.as_json(), indent=2) if own.json else summary.render(found))
    return 0 if found.ok else 1


def _refusal(error: AnycardError) -> dict[str, object]:
    """An error in the shape of a verdict's JSON, so that programs need to read only one shape."""
    finding = Finding(error.code or "bad-input", error.cause, error.fix)
    figures = ("weights_bytes_per_gpu", "kv_bytes_per_token_per_gpu", "max_context")
    return {"ok": False, **dict.fromkeys(figures, 0), "layers": [], "findings": [asdict(finding)]}


def _check(
    parser: argparse.ArgumentParser, own: argparse.Namespace, rest: list[str]
) -> api.Verdict:
    names, args = flags.parse(rest)
    if "model" in args:
        names.append(str(args.pop("model")))
    if len(names) != 1:
        parser.error(f"name one model or profile, not {len(names)}")
    return api.check(
        names[0],
        own.card,
        gpus=own.gpus,
        vllm_args=args,
        revision=own.revision,
        ram_gib=own.ram,
        on_note=say,
    )
