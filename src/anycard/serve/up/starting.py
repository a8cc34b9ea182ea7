"""Carries out a decision. A server that fails to start, or fails its smoke test, is removed."""

import sys

from anycard import explain
from anycard.build import installed
from anycard.build.images import build
from anycard.checkpoint import download
from anycard.checkpoint.download import Download
from anycard.hardware.containers import ContainerRuntime
from anycard.process import say
from anycard.serve import signals
from anycard.serve.servers import container, records
from anycard.serve.servers.container import Container
from anycard.serve.servers.native import Native
from anycard.serve.servers.records import Record
from anycard.serve.servers.running import Server, url
from anycard.serve.supervisor import log_file
from anycard.serve.up import examples, invocation, smoke_test, sources, waiting
from anycard.serve.up.decision import Decision
from anycard.serve.up.image import Image


def to_download(decision: Decision) -> Download | None:
    return sources.to_download(decision.profile, decision.subject)


def start(
    decision: Decision, engine: ContainerRuntime | None, image: Image, wait_s: float, smoke: bool
) -> int:
    record = decision.record
    files = to_download(decision)
    if files:
        files.require_room()
    if engine is None:
        installed.current()
    elif image.to_build:
        say(f"building anycard:{image.name}, which is needed only once")
        build.build_recipe(image.to_build)
    if files:
        download.fetch(files)
    commit = files.commit if files else None

    server = Container(record, engine) if engine else Native(record)
    try:
        with signals.postponed():
            server.stop()  # What is left of one that was stopped by other means.
            records.failed_log(record.name).unlink(missing_ok=True)
            say(f"starting {record.name}")
            if isinstance(server, Native):
                how = invocation.native(decision, commit)
                how.write()
                server.start(how.command, how.environment())
            else:
                how = invocation.composed(decision, commit, image.name, engine)
                how.write()
                container.compose_up(how.command, how.environment())
        route = _wait_and_test(server, wait_s, smoke)
    except BaseException:
        _remove(server)
        raise
    if route is None:
        _remove(server)
        return 1
    announce(record, route)
    return 0


def _wait_and_test(server: Server, wait_s: float, smoke: bool) -> str | None:
    """The route to try, or None after saying why the server failed."""
    name = server.record.name
    if fault := waiting.until_ready(server, wait_s):
        print(explain.summary(_keep_log(server).splitlines()), file=sys.stderr)
        say(f"{name} did not start: {fault}. `anycard logs {name}` shows the whole log.")
        return None
    route = smoke_test.route(server.record)
    if smoke and (report := smoke_test.failures(server.record)):
        _keep_log(server)
        print(report, file=sys.stderr)
        say(
            f"{name} failed the smoke test, so it is stopped. `anycard verify` tests the kernels; "
            "for a model too small or too special for its questions, add --no-smoke."
        )
        return None
    return route


def _keep_log(server: Server) -> str:
    log, file = server.log(), records.failed_log(server.record.name)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with open(file, "w", encoding="utf-8", opener=log_file.private) as kept:
            kept.write(log)
    except OSError as error:  # The cause of the failed start matters more.
        say(f"warning: cannot keep the log in {file}: {error.strerror}")
    return log


def _remove(server: Server) -> None:
    with signals.postponed():
        try:
            say(f"stopping {server.record.name}")
        finally:  # The terminal may be gone.
            server.stop()


def announce(record: Record, kind: str) -> None:
    """Print the server's URL, and a request to try on the route `kind`."""
    print(f"\n{record.served_as} is up at {url(record)}/v1\n\n{examples.of(record, kind)}\n")
    if kind == "chat/completions":
        print(f"`anycard chat {record.name}` talks to it.")
    print(f"`anycard logs {record.name}` shows its log, and `anycard down {record.name}` stops it.")
