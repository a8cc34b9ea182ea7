"""`scripts/smoke.sh [URL]`: exit 0 if the server is sound, 1 if not, 2 for a bad call."""

import argparse
import os
import sys
from pathlib import Path

import pytest

from anycard.errors import AnycardError
from anycard.process import say
from anycard.sharing import credentials
from anycard.smoke.client import Client, base_url


class _Fixtures:
    def __init__(self, client: Client) -> None:
        self._client = client

    @pytest.fixture
    def client(self) -> Client:
        return self._client


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="smoke.sh", epilog="Other options go to pytest.")
    default_url = f"http://127.0.0.1:{os.environ.get('PORT') or 8000}"
    parser.add_argument("url", nargs="?", default=default_url, help="default: %(default)s")
    parser.add_argument("--wait", type=float, default=300, help="seconds to wait for start-up")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--junitxml", "--junit-xml", metavar="FILE", help="write a JUnit report")
    parser.add_argument("-k", default="", metavar="NAME", help="run the checks that match")
    args, pytest_options = parser.parse_known_args(argv)
    try:
        credentials.load()
        client = Client(base_url(args.url), os.environ.get("VLLM_API_KEY", "").strip(), args.model)
    except AnycardError as error:
        say(str(error))
        return 2
    client.wait(args.wait)
    here = Path(__file__).parent
    options = ["-v", "--tb=line", "-rN", "--no-header", "--assert=plain", "-pno:cacheprovider"]
    options += ["-c", os.devnull, f"--rootdir={here}", "--noconftest", "-k", args.k]
    if args.junitxml:
        options.append(f"--junitxml={args.junitxml}")
    if client.problem:
        say(client.problem)
        options.append("--exitfirst")
    status = pytest.main([str(here / "checks.py"), *options, *pytest_options], [_Fixtures(client)])
    return int(status) if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else 2


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))
