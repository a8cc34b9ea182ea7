"""`anycard check MODEL|PROFILE... [--card ID] [--gpus N] [--json] [vLLM's flags]`"""

import argparse
import json
import os
import re
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial

from anycard import api
from anycard.check import comparison, speed, summary
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import catalog, unserved
from anycard.process import say
from anycard.profile import flags, options

USAGE = "%(prog)s MODEL|PROFILE... [--card ID] [--gpus N] [--ram GIB] [--json] [vLLM's flags]"
EPILOG = """MODEL is a hub name, a hub URL, a folder, or a GGUF model: a file,
org/name-GGUF[:Q4_K_M] or a name in Ollama. vLLM's own flags may follow, such as
--max-model-len 32k, --kv-cache-dtype fp8 or --quantization sym_int4.
Several models are compared in one table, and the worst exit status counts.
Exit status: 0 if it will run, 1 if it will not or cannot be checked, 2 for unreadable input."""
MOST_MODELS = 32
NUMBER = re.compile(r"[\d.,_]+[kKmMgG]?")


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
    parser.add_argument(
        "--ram-bandwidth",
        type=float,
        metavar="GB/S",
        help="what the host's memory can read, for the speed limit of a model with experts there "
        f"(default: {speed.USUAL_RAM_GB_PER_S}, as two channels of DDR4)",
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    own, rest = parser.parse_known_args(argv)
    try:
        names, args = _models_and_flags(parser, rest)
        check = partial(
            api.check,
            cards=own.card,
            gpus=own.gpus,
            vllm_args=args,
            revision=own.revision,
            ram_gib=own.ram,
            ram_gb_per_s=own.ram_bandwidth,
            on_note=cache(say),  # Each model would repeat what is said of this machine.
        )
        if len(names) > 1:
            return _compare(names, check, own.json)
        found = check(names[0])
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


def _compare(names: list[str], check: Callable[[str], api.Verdict], as_json: bool) -> int:
    """One unreadable model does not hide the others. The exit status is the worst of theirs."""
    results: list[tuple[str, api.Verdict | AnycardError]] = []
    for name in names:
        try:
            results.append((name, check(name)))
        except AnycardError as error:
            results.append((name, error))
    errors = [result for _, result in results if isinstance(result, AnycardError)]
    if len(errors) == len(names) and len(set(map(str, errors))) == 1:
        raise errors[0]  # It is about the cards or the flags, and not about a model.
    if as_json:
        verdicts = [
            {"model": name, **_refusal(one)} if isinstance(one, AnycardError) else one.as_json()
            for name, one in results
        ]
        is_ok = all(verdict["ok"] for verdict in verdicts)
        print(json.dumps({"ok": is_ok, "verdicts": verdicts}, indent=2))
    else:
        print(comparison.render(results))
    if errors:
        return 2
    return 0 if all(isinstance(one, api.Verdict) and one.ok for _, one in results) else 1


def _refusal(error: AnycardError) -> dict[str, object]:
    """An error in the shape of a verdict's JSON, so that programs need to read only one shape."""
    finding = Finding(error.code or "bad-input", error.cause, error.fix)
    figures = ("weights_bytes_per_gpu", "host_bytes", "kv_bytes_per_token_per_gpu", "max_context")
    return {"ok": False, **dict.fromkeys(figures, 0), "layers": [], "findings": [asdict(finding)]}


def _models_and_flags(
    parser: argparse.ArgumentParser, rest: list[str]
) -> tuple[list[str], dict[str, options.Value]]:
    names, args = flags.parse(rest)
    if "model" in args:
        names.append(str(args.pop("model")))
    if not 1 <= len(names) <= MOST_MODELS:
        parser.error(
            f"name one model or profile, or up to {MOST_MODELS} to compare, not {len(names)}"
        )
    if len(names) == 1:
        return names, args
    for name in names:
        # A flag's second value, as in `--card a b`, would otherwise be looked for on the hub.
        is_value = NUMBER.fullmatch(name) or name in ("cpu", *catalog.gpus())
        if is_value and not os.path.lexists(name):
            parser.error(f"'{name}' looks like a flag's value, and no flag takes it")
    return names, args
