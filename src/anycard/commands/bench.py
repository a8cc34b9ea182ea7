"""`anycard bench [URL]`, and `anycard bench --kernels [MODEL|PROFILE]`"""

import argparse
import importlib.util
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from anycard.bench import acceptance, ceiling, kernels, load, placement, report, traffic
from anycard.bench.client import Client, Model
from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.process import say
from anycard.profile import profiles
from anycard.secrets import redaction

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_OUTPUT = Path("anycard-bench.json")
PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
WARM_UP_TOKENS = 4
MAX_STREAMS = 512  # Each takes a thread and a socket.
MAX_NUMBER = 1 << 24
KERNELS = "time this card's kernels on a model's layer shapes, so that later starts use the fastest"


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    if any(word.partition("=")[0] == "--kernels" for word in argv):
        return _time_kernels(parser, argv)
    args = _parse(parser, argv)
    output = args.output or (None if args.json else DEFAULT_OUTPUT)
    chart_file = args.chart or (output and output.parent / f"{output.stem}.svg")
    for path, flag in ((output, "--output"), (chart_file, "--chart")):
        if path:
            report.require_writable(path, flag)
    if chart_file and (chart_file.suffix.lower() != ".svg" or chart_file == output):
        raise AnycardError("the chart needs an .svg file of its own", "Name one with --chart.")
    found = redaction.data_without_secrets(_time_server(args))
    text = json.dumps(found, indent=2) + "\n"
    print(text if args.json else report.summary(found).rstrip() + "\n", end="")
    if output:
        report.save(output, text)
        say(f"the figures are in {output}")
    if chart_file:
        _draw(found, chart_file)
    return 0


def _time_kernels(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.prog, parser.description = f"{parser.prog} --kernels", KERNELS
    add = parser.add_argument
    add("--kernels", nargs="?", help=argparse.SUPPRESS)
    add(
        "name",
        nargs="?",
        metavar="MODEL|PROFILE",
        help=f"the model whose layer shapes are timed (default: $PROFILE, else {profiles.DEFAULT})",
    )
    add("--model", help=argparse.SUPPRESS)
    add("--gpus", type=_count, help="the tensor-parallel size (default: the profile's, else 1)")
    add("--target", help="the image to use (default: the one for these cards)")
    add("--output", type=Path, help="also save the times in this JSON file")
    add("--json", action="store_true", help="print the times as JSON")
    args = parser.parse_args(argv)
    names = [name for name in (args.kernels, args.name, args.model) if name]
    if len(names) > 1:
        parser.error("name one model or profile")
    if args.output:
        report.require_writable(args.output, "--output")
    name = names[0] if names else os.environ.get("PROFILE") or profiles.DEFAULT
    found = redaction.data_without_secrets(kernels.time(name, args.gpus, args.target))
    text = json.dumps(found, indent=2) + "\n"
    print(text if args.json else kernels.summary(found) + "\n", end="")
    if args.output:
        report.save(args.output, text)
    return 0


def _parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.epilog = f"With --kernels [MODEL|PROFILE]: {KERNELS}."
    add = parser.add_argument
    add(
        "url",
        nargs="?",
        default=DEFAULT_URL,
        help="the server's address (default: %(default)s); its key is read from VLLM_API_KEY",
    )
    add("--model", help="the served model to call (default: the first that the server lists)")
    add(
        "--concurrency",
        type=_counts,
        default="1,4,16",
        metavar="N,N",
        help="the numbers of simultaneous requests to measure (default: %(default)s)",
    )
    add(
        "--prompt-tokens",
        type=_count,
        metavar="N",
        help=f"the length of each prompt (default: {PROMPT_TOKENS})",
    )
    add(
        "--output-tokens",
        type=_count,
        metavar="N",
        help=f"the tokens to generate for each request (default: {OUTPUT_TOKENS})",
    )
    add(
        "--waves",
        type=_count,
        default=3,
        metavar="N",
        help="how many rounds of requests to send at each concurrency (default: %(default)s)",
    )
    add(
        "--timeout",
        type=_positive,
        default=600,
        metavar="S",
        help="give up after this many seconds with no data from the server (default: %(default)s)",
    )
    add("--output", type=Path, help=f"the JSON file for the report (default: {DEFAULT_OUTPUT})")
    add(
        "--chart",
        type=Path,
        help="the SVG file for the chart (default: the report's name, with .svg)",
    )
    add(
        "--json",
        action="store_true",
        help="print the report as JSON, and write only the files that --output and --chart name",
    )
    add = parser.add_argument_group(
        "memory bandwidth",
        "Decode speed is compared with the limit that memory bandwidth sets. "
        "These give what cannot be detected, as for a server on another machine.",
    ).add_argument
    add("--card", help="the server's card, or cpu; `anycard cards` lists them")
    add("--gpus", type=_count, help="the server's tensor-parallel size")
    add("--bandwidth", type=_positive, metavar="GB_PER_S", help="the memory bandwidth of one card")
    add("--checkpoint", help="the served model's folder or hub name")
    add(
        "--step-gb",
        type=_positive,
        metavar="GB",
        help="the gigabytes of weights that one decode step reads",
    )
    return parser.parse_args(argv)


def _time_server(args: argparse.Namespace) -> dict[str, Any]:
    client = Client(args.url.strip(), os.environ.get("VLLM_API_KEY", "").strip(), args.timeout)
    given = _given(args)
    model = client.model(args.model)
    prompt, output = _lengths(args.prompt_tokens, args.output_tokens, model)
    requests = load.Load(client, model.name)
    requests.warm_up(prompt, min(output, WARM_UP_TOKENS))
    limit = ceiling.find(given, placement.of(client.host, client.port), model.checkpoint)
    levels = []
    for streams in args.concurrency:
        say(f"timing {streams} at a time")
        # Engines compile or allocate for a batch size when they first meet it.
        requests.wave(streams, min(prompt, WARM_UP_TOKENS), min(output, WARM_UP_TOKENS))
        before = acceptance.counts(client)
        level = load.measure(requests, streams, prompt, output, args.waves)
        after = acceptance.counts(client) if before else None
        levels.append(replace(level, acceptance=acceptance.between(before, after)))
    asked = {"prompt_tokens": prompt, "output_tokens": output, "waves": args.waves}
    return report.build(client.url, model.name, asked, limit, levels)


def _given(args: argparse.Namespace) -> ceiling.Given:
    card = catalog.gpu_named(args.card) if args.card else None
    read = traffic.WeightTraffic(round(args.step_gb * 1e9)) if args.step_gb else None
    if args.checkpoint and not read:
        read = traffic.of(args.checkpoint)
    return ceiling.Given(card, args.gpus, args.bandwidth, read)


def _lengths(prompt: int | None, output: int | None, model: Model) -> tuple[int, int]:
    """The prompt and output lengths. Defaults shrink to fit a short context; given ones do not."""
    room = model.longest or 2 * MAX_NUMBER
    if not output:
        room_for_output = room - prompt if prompt else room // 2
        output = max(2, min(OUTPUT_TOKENS, room_for_output))
    if not prompt:
        prompt = max(1, min(PROMPT_TOKENS, room - output))
    if prompt + output > room:
        raise AnycardError(
            f"{prompt} tokens in and {output} out are more than the server's {room}",
            "Lower --prompt-tokens or --output-tokens, or raise its max-model-len.",
        )
    if output < 2:
        raise AnycardError("one token has no per-token time", "Raise --output-tokens.")
    return prompt, output


def _draw(found: dict[str, Any], path: Path) -> None:
    if not importlib.util.find_spec("leather"):
        say("there is no chart, as an image lacks its library. Run `anycard bench` on the host.")
        return
    from anycard.bench import chart

    report.save(path, chart.draw(found))
    say(f"the chart is {path}")


def _count(text: str, most: int = MAX_NUMBER) -> int:
    if not (text.strip().isdecimal() and len(text) < 20 and 0 < int(text) <= most):
        raise argparse.ArgumentTypeError(f"'{text}' is not a count from 1 to {most}")
    return int(text)


def _counts(text: str) -> list[int]:
    return sorted({_count(part, MAX_STREAMS) for part in text.split(",")})


def _positive(text: str) -> float:
    try:
        if 0 < float(text) <= MAX_NUMBER:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number above 0, up to {MAX_NUMBER}")
