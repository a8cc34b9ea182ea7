"""The steps of `anycard pull`: judge the model as `up` would, and download what is missing."""

import os
import shlex
from dataclasses import replace
from pathlib import Path

from anycard.check import draft_options, summary, verdict
from anycard.checkpoint import download, hub_cache, library, reader
from anycard.checkpoint.download import Download
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import header, naming, ollama
from anycard.checkpoint.library import Entry
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import space
from anycard.hardware.machine import read
from anycard.process import say
from anycard.profile.profiles import Profile
from anycard.serve.up import decision, sources
from anycard.serve.up.request import Request

# These findings of `up` are about the download. Its others are about the server.
SHOWN_CODES = ("quant-chosen",)


def run(request: Request, profile: Profile, platform: str, *, force: bool, root: Path) -> int:
    profile = replace(profile, model=_without_default_tag(profile.model))
    if entry := _downloaded(profile.model):
        profile = replace(profile, model=entry.name)
    if not (entry and _is_current(entry, profile)):
        subject = _checked(request, profile, platform, force=force, root=root)
        if subject is None:
            say("nothing was downloaded. --force downloads it all the same.")
            return 1
        files = sources.to_download(profile, subject)
        if files is None:
            print(f"{subject.name} is on this machine already.")
        elif _is_linked(files):
            print(f"{subject.name} is up to date.")
        else:
            download.fetch(files)
            size = space.size(sum(file.size for file in files.files))
            start = shlex.quote(request.source if request.file else subject.name)
            print(f"Pulled {subject.name} ({size}). `anycard up {start}` starts it.")
    _pull_drafter(profile)
    return 0


def _without_default_tag(name: str) -> str:
    """Users of Ollama write :latest, which the hub does not have."""
    bare = name.strip().removesuffix(f":{ollama.TAG}")
    return bare if naming.HUB_ID.fullmatch(bare) and not os.path.lexists(name) else name


def _downloaded(name: str) -> Entry | None:
    """A name with an owner may differ only in letter case, or it could be another repository's."""
    if os.path.lexists(name):
        return None
    found = library.matching(name, library.entries())
    if "/" in name:
        found = [entry for entry in found if entry.name.lower() == name.strip().lower()]
    return found[0] if len(found) == 1 and found[0].origin == "hub" else None


def _is_current(entry: Entry, profile: Profile) -> bool:
    """With nothing to download there is nothing to check, so no header is read."""
    repository, _, tag = entry.name.partition(":")
    parts = []
    if tag:
        snapshot = next(path for path in entry.path.parents if path.name == entry.revision)
        parts = header.part_names(str(entry.path.relative_to(snapshot)))
    mistral = profile.text("load-format") == "mistral"
    try:
        files = download.plan(
            repository, profile.revision, hub_cache.root(), mistral=mistral, only=parts
        )
    except AnycardError:
        if profile.revision not in (None, "main", entry.revision):
            return False
        print(f"{entry.name} is here already. The hub did not say whether it has a newer version.")
        return True
    if not all(file.blob.exists() for file in files.files):
        return False
    if not _is_linked(files):
        download.fetch(files)
    print(f"{entry.name} is up to date.")
    return True


def _is_linked(files: Download) -> bool:
    """Whether the snapshot has every file, and the revision leads to it with no network."""
    revision = files.revision or "main"
    ref = files.snapshot.parents[1] / "refs" / revision
    is_named = files.commit in (revision, read(ref))
    return is_named and all((files.snapshot / file.name).exists() for file in files.files)


def _checked(
    request: Request, profile: Profile, platform: str, *, force: bool, root: Path
) -> Checkpoint | None:
    """The checkpoint to download, or None after saying why it would not run."""
    # A port or a card that is taken now may be free by the time that the model is started.
    args = {name: value for name, value in profile.args.items() if name not in ("host", "port")}
    try:
        decided = decision.decide(request, replace(profile, args=args), platform, None, [], root)
    except decision.Refused as refusal:
        _show(*refusal.findings)
        return reader.load(profile.model, profile.revision) if force else None
    except Unreadable as error:
        if error.code not in verdict.REFUSAL_CODES:
            raise
        if force:
            return _unread(profile)
        print(summary.render(verdict.refusal(profile.model, error)))
        return None
    except AnycardError:  # The profile may be for more cards than this machine has.
        if not force:
            raise
        return reader.load(profile.model, profile.revision)
    if decided.verdict.answer == "no" and not force:
        print(summary.render(decided.verdict))
        return None
    say(summary.render(decided.verdict).partition("\n")[0])
    _show(*(finding for finding in decided.findings if finding.code in SHOWN_CODES))
    return decided.subject


def _unread(profile: Profile) -> Checkpoint:
    """No more than the names of the files, for a GGUF model whose header we refuse."""
    found = reader.find(profile.model, profile.revision)
    if isinstance(found, Checkpoint):
        return found
    quant = found.only()
    return Checkpoint(
        name=found.name_of(quant),
        config={},
        headers={},
        shards=quant.files,
        revision=found.revision,
        folder=found.folder,
        is_gguf=True,
        repository=found.repository,
    )


def _pull_drafter(profile: Profile) -> None:
    drafting = draft_options.read(profile.args)
    if not (drafting and drafting.model and "/" in drafting.model):
        return
    if not os.path.lexists(drafting.model):
        download.fetch(download.plan(drafting.model, drafting.revision, hub_cache.root()))
        print(f"Its drafter {drafting.model} is here too.")


def _show(*findings: Finding) -> None:
    for finding in findings:
        say(f"{finding.severity}: {finding.message}. {finding.fix}")
