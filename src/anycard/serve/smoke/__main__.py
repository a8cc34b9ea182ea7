"""`scripts/smoke.sh [URL]`: exit 0 if the server is sound, 1 if not, 2 for a bad call."""

import argparse
import os
import sys
from pathlib import Path

from anycard.errors import AnycardError
from anycard.process import say
from anycard.secrets import credentials
from anycard.serve.smoke import discovery, report, runner
from anycard.serve.smoke.checks import CHECKS, Check
from anycard.serve.smoke.client import Client, base_url
from anycard.serve.smoke.deep import suite


def main(argv: list[str]) -> int:
    try:
        return _run(_parser().parse_args(argv))
    except AnycardError as error:
        say(str(error))
    except KeyboardInterrupt:
        say("interrupted")
    return 2


def _run(args: argparse.Namespace) -> int:
    deep = _deep_checks(args)
    wanted = [
        check
        for check in (*CHECKS, *deep)
        if runner.matches(args.k, f"checks.py::{check.__name__}")
    ]
    credentials.load()
    client = Client(base_url(args.url), os.environ.get("VLLM_API_KEY", "").strip(), args.model)
    suitable = runner.choose_checks(client, args.expect, args.wait)
    checks = [check for check in (*suitable, *deep) if check in wanted]
    if args.collect_only and checks:
        print("\n".join(f"checks.py::{check.__name__}" for check in checks))
        return 0
    results, failed = [], 0
    for result in runner.run(client, checks):
        results.append(result)
        if not args.quiet:
            print(report.line(result), flush=True)
        if result.outcome == "failed":
            failed += 1
            if failed == args.maxfail:
                break
    print(report.summary(results))
    if args.junitxml:
        report.write_junit(results, Path(args.junitxml).expanduser())
    if not checks:
        raise AnycardError(
            "no check of this server's tasks matches -k", "Leave -k out to see them."
        )
    return 1 if failed else 0


def _deep_checks(args: argparse.Namespace) -> list[Check]:
    if args.max_context is not None:
        if not args.deep:
            raise AnycardError("--max-context limits only the checks of --deep", "Add --deep.")
        if not suite.SHORTEST_CONTEXT <= args.max_context <= suite.LONGEST_CONTEXT:
            fix = f"Give from {suite.SHORTEST_CONTEXT} to {suite.LONGEST_CONTEXT} tokens."
            raise AnycardError(f"--max-context {args.max_context} is out of range", fix)
    return suite.checks(args.max_context) if args.deep else []


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="smoke.sh")
    add = parser.add_argument
    default_url = f"http://127.0.0.1:{os.environ.get('PORT') or 8000}"
    add("url", nargs="?", default=default_url, help="default: %(default)s")
    add("--wait", type=float, default=300, help="seconds to wait for start-up")
    add("--model", help="default: the first that the server lists")
    add(
        "--expect",
        action="append",
        default=[],
        choices=discovery.TASKS,
        metavar="TASK",
        help="fail unless the server does this task: %(choices)s",
    )
    add(
        "--deep",
        action="store_true",
        help="also test tool calls, JSON schemas, turns over a cached prefix and a full context",
    )
    add(
        "--max-context",
        type=int,
        metavar="TOKENS",
        help="with --deep, fill no more than this many tokens (default: the server's whole context)",
    )
    add("--junitxml", "--junit-xml", metavar="FILE", help="write a JUnit report")
    add("-k", default="", metavar="NAME", help="run the checks that match, as in 'not stream'")
    add("--maxfail", type=int, metavar="N", help="stop after N failed checks")
    add("-x", "--exitfirst", dest="maxfail", action="store_const", const=1, help="--maxfail=1")
    add("-q", "--quiet", action="store_true", help="print only the summary")
    add("--collect-only", "--co", action="store_true", help="list the checks, and run none")
    # Scripts pass these options of pytest's, which changed only how the output looked.
    add("-v", "--verbose", "-s", "--no-header", action="store_true", help=argparse.SUPPRESS)
    add("-r", "--tb", "--color", "--durations", help=argparse.SUPPRESS)
    return parser


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
