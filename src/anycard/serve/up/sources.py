"""Which checkpoint a profile means, and which of its files are still on the hub."""

from collections.abc import Sequence
from functools import partial

from anycard.check import quant_split, verdict
from anycard.check.verdict import QuantFit
from anycard.checkpoint import download, hub_cache, reader
from anycard.checkpoint.download import Download
from anycard.checkpoint.gguf.places import Source
from anycard.checkpoint.reader import Checkpoint
from anycard.hardware import catalog
from anycard.profile.profiles import Profile
from anycard.serve.up import sizing


def checkpoint(
    profile: Profile, gpus: Sequence[catalog.Gpu], use_all: bool, host_bytes: int | None = None
) -> tuple[Checkpoint, Sequence[QuantFit]]:
    """Of a GGUF model with no tag, the best quant that fits `gpus`, and the list of them all."""
    found = reader.find(profile.model, profile.revision)
    if not isinstance(found, Source):
        return found, ()
    if not found.is_choice:
        return reader.of_quant(found, found.only()), ()

    def on_all_cards(checkpoint: Checkpoint, args: sizing.Args) -> verdict.Verdict:
        judge = partial(verdict.judge, checkpoint, host_bytes=host_bytes)
        return sizing.at_most(judge, gpus, args, use_all)

    best = quant_split.best(found, on_all_cards, profile.args)
    return best.checkpoint, best.verdict.quants


def to_download(profile: Profile, subject: Checkpoint) -> Download | None:
    """None for a folder, and for a cached copy that stands in for a hub out of reach."""
    if subject.folder:
        return None
    if subject.repository:
        return download.plan(
            subject.repository, subject.revision, hub_cache.root(), only=subject.shards
        )
    mistral = profile.text("load-format") == "mistral"
    return download.plan(subject.name, subject.revision, hub_cache.root(), mistral=mistral)
