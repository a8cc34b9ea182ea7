"""Chooses the checks that suit a server, and runs them."""

import ast
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from unittest import SkipTest

from anycard.errors import AnycardError
from anycard.serve.smoke import discovery
from anycard.serve.smoke.checks import CHECKS, Check
from anycard.serve.smoke.client import CheckFailed, Client

Outcome = Literal["failed", "passed", "skipped"]


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Outcome
    reason: str
    seconds: float


def choose_checks(client: Client, expected: Sequence[str], wait_s: float) -> list[Check]:
    """Wait for the server, and list the checks of the tasks that it does or is expected to do."""
    client.keeps_thoughts_apart = "reasoning" in expected
    client.wait(wait_s)
    client.tasks = discovery.tasks_to_check(client, expected)
    return [check for check, task in CHECKS.items() if task is None or task in client.tasks]


def run(client: Client, checks: Iterable[Check]) -> Iterator[Result]:
    for check in checks:
        started = time.monotonic()
        outcome, reason = _outcome(check, client)
        seconds = time.monotonic() - started
        yield Result(check.__name__, outcome, client.without_key(reason), seconds)
        if client.problem:  # Every other check would fail in the same way.
            return


def _outcome(check: Check, client: Client) -> tuple[Outcome, str]:
    try:
        note = check(client)
    except SkipTest as skip:
        return "skipped", str(skip)
    except CheckFailed as failure:
        return "failed", str(failure)
    except Exception as error:  # The server dropped the request, or answered in another shape.
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", note or ""


def matches(expression: str, name: str) -> bool:
    """pytest's `-k`: parts of names, in any letter case, joined by `and`, `or` and `not`."""

    def answer(word: re.Match[str]) -> str:
        if word[0] in ("and", "or", "not"):
            return word[0]
        return str(word[0].lower() in name)

    def value(node: ast.expr) -> bool:
        match node:
            case ast.Constant(value=bool(found)):
                return found
            case ast.UnaryOp(operand=operand):
                return not value(operand)
            case ast.BoolOp(op=ast.And(), values=parts):
                return all(map(value, parts))
            case ast.BoolOp(values=parts):
                return any(map(value, parts))
        raise SyntaxError

    answers = re.sub(r"[^\s()]+", answer, expression).strip() or "True"
    try:
        return value(ast.parse(answers, mode="eval").body)
    except SyntaxError:
        fix = "Join parts of the checks' names with and, or and not: -k 'chat or stream'."
        raise AnycardError(f"cannot read -k {expression!r}", fix) from None
