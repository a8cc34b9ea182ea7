"""The smoke test's results as text and as JUnit XML, both laid out as pytest lays them out."""

import socket
from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from anycard.errors import AnycardError
from anycard.serve.smoke.runner import Result


def line(result: Result) -> str:
    return f"checks.py::{result.name} {result.outcome.upper()}"


def totals(results: Sequence[Result]) -> str:
    counts = sorted(Counter(result.outcome for result in results).items())
    counted = ", ".join(f"{count} {outcome}" for outcome, count in counts)
    return f"{counted or 'no checks ran'} in {sum(result.seconds for result in results):.2f}s"


def summary(results: Sequence[Result]) -> str:
    """Why each check failed or was skipped, any notes of those that passed, and the totals."""
    reasons = [
        f"{result.outcome.upper()} {result.name}: {_escaped(result.reason)}"
        for result in results
        if result.outcome != "passed" or result.reason
    ]
    return "\n".join([*reasons, totals(results)])


def write_junit(results: Sequence[Result], file: Path) -> None:
    counts = Counter(result.outcome for result in results)
    seconds = sum(result.seconds for result in results)
    root = Element("testsuites", name="pytest tests")
    suite = SubElement(
        root,
        "testsuite",
        name="pytest",  # CI systems file a suite's history under this name.
        errors="0",
        failures=str(counts["failed"]),
        skipped=str(counts["skipped"]),
        tests=str(len(results)),
        time=f"{seconds:.3f}",
        timestamp=(datetime.now().astimezone() - timedelta(seconds=seconds)).isoformat(),
        hostname=socket.gethostname(),
    )
    for result in results:
        time, reason = f"{result.seconds:.3f}", _escaped(result.reason)
        case = SubElement(suite, "testcase", classname="checks", name=result.name, time=time)
        if result.outcome == "failed":
            SubElement(case, "failure", message=reason).text = reason
        elif result.outcome == "skipped":
            SubElement(case, "skipped", type="pytest.skip", message=reason).text = reason
        elif reason:
            SubElement(case, "system-out").text = reason
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(file, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        cause = f"cannot write {file}: {error.strerror}"
        raise AnycardError(cause, "Give --junitxml another file.") from None


def _escaped(text: str) -> str:
    """A reason may quote the server, and neither XML nor a terminal takes control codes as text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
