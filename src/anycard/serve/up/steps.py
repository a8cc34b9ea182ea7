"""The steps of `anycard up`: decide, show the decision, save the profile, start the server."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from anycard.build.images import forecast
from anycard.check import summary, verdict
from anycard.checkpoint.faults import Unreadable
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import space
from anycard.hardware.containers import ContainerRuntime
from anycard.importing import secrets
from anycard.process import say
from anycard.profile import exposure
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve.servers import records, running
from anycard.serve.up import decision, image, invocation, smoke_test, starting, waiting
from anycard.serve.up.decision import Decision, Refused
from anycard.serve.up.request import Request


@dataclass(frozen=True)
class Choices:
    save: str | None  # Empty for a file named after the server.
    force: bool
    smoke: bool
    wait_s: float


def run(
    request: Request,
    profile: Profile,
    platform: str,
    engine: ContainerRuntime | None,
    choices: Choices,
    root: Path,
) -> int:
    name = decision.name_of(request, profile)
    existing = running.existing(engine)
    starting_now = records.claims()
    if not request.dry_run:
        if name in [record.name for record in starting_now]:
            raise records.being_started(name)
        for server in existing:
            if server.record.name == name and server.status() == "running":
                return _already_up(server, request.digest(profile, platform), choices)
    live = [server.record for server in existing if server.status() != "stopped"]
    others = {r.name: r for r in (*starting_now, *live) if r.name != name}
    try:
        decided = decision.decide(request, profile, platform, engine, list(others.values()), root)
    except Refused as refusal:
        _show(refusal.findings)
        return 1
    except Unreadable as error:
        if error.code not in verdict.REFUSAL_CODES:
            raise
        print(summary.render(verdict.refusal(profile.model, error)))
        return 1

    print(summary.render(decided.verdict), end="\n\n", flush=True)
    _show([*decided.findings, *_exposure(decided)])
    if not choices.force and (_has_error(decided.findings) or decided.verdict.answer == "no"):
        return _stop()
    chosen = image.choose(request.target or platform, decided.seats, engine)
    about_image = image.findings(chosen, decided.seats, root)
    _show(about_image)
    if not choices.force and _has_error(about_image):
        return _stop()
    if choices.save is not None:
        _save(decided, Path(choices.save or f"{name}.yaml"))
    if request.dry_run:
        print(_dry_run(decided, engine, chosen))
        return 0
    say(shlex.join(["vllm", *decided.profile.serve_arguments()]))
    with records.claim(decided.record):
        for server in existing:
            if server.record.name == name:
                server.stop()
        return starting.start(decided, engine, chosen, choices.wait_s, choices.smoke)


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _stop() -> int:
    say("nothing was downloaded or started. --force tries it all the same.")
    return 1


def _already_up(server: running.Server, asked: str, choices: Choices) -> int:
    record = server.record
    if record.asked != asked or choices.save is not None:
        _require_same_key(record)
        if os.environ.get(credentials.KEY) and running.is_open(record):
            raise _key_unchanged(record, "with no key")
        difference = ", with other settings" if record.asked != asked else ""
        raise AnycardError(
            f"{record.name} is up already{difference}",
            f"Run `anycard down {record.name}` first, or give this one a --name.",
        )
    say(f"{record.name} is up already")
    if not running.answers(record) and (fault := waiting.until_ready(server, choices.wait_s)):
        say(f"it does not answer: {fault}. See `anycard logs {record.name} | anycard explain -`.")
        return 1
    _require_same_key(record)
    starting.announce(record, smoke_test.route(record))
    return 0


def _require_same_key(record: records.Record) -> None:
    key = os.environ.get(credentials.KEY)
    if running.refuses(record, key):
        raise _key_unchanged(record, "with another key" if key else "with a key")


def _key_unchanged(record: records.Record, how: str) -> AnycardError:
    return AnycardError(
        f"{record.name} is up already, {how}, and its key was not changed",
        f"To change it, run `anycard down {record.name}` and then this command again.",
    )


def _exposure(decided: Decision) -> list[Finding]:
    host = decided.record.host
    if not exposure.is_open(host):
        return []
    message = f"on {host}, anyone who can reach this machine can use the model"
    return [Finding("exposed", message, "Set VLLM_API_KEY, or drop --host.", "warning")]


def _show(findings: Sequence[Finding]) -> None:
    for finding in findings:
        say(f"{finding.severity}: {finding.message}. {finding.fix}")


def _save(decided: Decision, file: Path) -> None:
    public, hidden = secrets.left_out_of(decided.profile)
    for name in hidden:
        say(f"{name} is not saved: it holds a secret")
    args = {name: value for name, value in public.args.items() if name != "host"}
    text = invocation.profile_text(replace(public, args=args), decided.record.target)
    try:
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)
    except FileExistsError:
        if not file.is_file() or file.read_bytes() != text.encode():
            raise AnycardError(
                f"{file} exists", "Remove it, or name another: --save FILE."
            ) from None
    except OSError as error:
        raise AnycardError(f"cannot write {file}: {error.strerror}", "Name another file.") from None
    say(f"saved the profile as {file}")


def _dry_run(decided: Decision, engine: ContainerRuntime | None, chosen: image.Image) -> str:
    files = starting.to_download(decided)
    commit = files.commit if files else None
    steps = [f"# The engine runs: {shlex.join(['vllm', *decided.profile.serve_arguments()])}"]
    if files and files.missing_bytes:
        steps.append(f"# Download {space.size(files.missing_bytes)} into {files.cache}")
    if engine is None and decided.record.target == "cpu":
        return "\n".join([*steps, "", str(invocation.native(decided, commit))])
    if chosen.to_build:
        steps.append(f"# Build the image: {forecast.summary(chosen.to_build, forecast.builder())}")
        steps.append(chosen.build_command)
    return "\n".join([*steps, "", str(invocation.composed(decided, commit, chosen.name, engine))])
