"""Inside a GPU image: adds a split to a profile whose MoE model cannot fit the cards."""

import os
from dataclasses import replace
from pathlib import Path

from anycard.check import needs, verdict
from anycard.check.memory import GIB
from anycard.check.settings import whole
from anycard.checkpoint import documents, hub, reader
from anycard.checkpoint.config import Config
from anycard.checkpoint.gguf.places import Source
from anycard.checkpoint.reader import Checkpoint
from anycard.checkpoint.storage import Folder
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect
from anycard.plan.host_experts import OPTION
from anycard.process import say
from anycard.profile import flags
from anycard.profile.profiles import Profile
from anycard.serve import devices, visibility
from anycard.serve.up import sizing


def added(
    profile: Profile, platform: str, gguf: Source | None = None, root: Path = Path("/")
) -> Profile:
    """The profile as `check` judges it. If we cannot tell what it needs, it stays as it is."""
    if platform == "cpu" or OPTION in profile.args or (whole(profile.args, "nnodes") or 1) > 1:
        return profile
    try:
        cards = _cards(profile, platform, root)
        found = _with_experts(profile, gguf) if cards else None
        if found is None:
            return profile
        args = {flags.TENSOR_PARALLEL: "1", **profile.args}
        judged = verdict.judge(found, cards, args, as_written=True)
    except (AnycardError, OSError):  # The engine reports whatever is wrong with the model.
        return profile
    if judged.lacks_ram:
        say(f"warning: {judged.findings[0].message}")
    if not judged.is_split or judged.answer == "no":
        return profile
    say(
        f"the model does not fit {catalog.names_of(cards)}, so {judged.host_bytes / GIB:.1f} GiB "
        f"of it go to RAM: adding {needs.as_words(judged.needs)}. `{OPTION}: 0` forbids that."
    )
    return replace(profile, args=profile.args | needs.as_args(judged.needs))


def _cards(profile: Profile, platform: str, root: Path) -> list[catalog.Gpu]:
    """Those that the engine will take. Empty unless we know them and their memory."""
    if any(map(os.environ.get, visibility.OTHER_SELECTORS.get(platform, ()))):
        return []
    own = detect.worth_serving(visibility.numbered(platform, root))
    usable = sorted(
        devices.usable(own, platform, ()), key=lambda one: own.index(one.card or own[0])
    )
    ranks = sizing.ranks(profile.args)
    used = (devices.pinned(usable, profile, platform) or usable)[:ranks]
    if len(used) < ranks or any(one.card and one.card.memory_is_estimate for one in used):
        return []
    return [one.product for one in used]


def _with_experts(profile: Profile, gguf: Source | None) -> Checkpoint | None:
    """Of a dense model that is on disk, only the config is read, so that it starts as quickly."""
    if gguf:
        found = reader.of_quant(gguf, gguf.only())
        return found if Config(found.config).experts else None
    folder: Path | None = Path(profile.model)
    if not Path(profile.model).is_dir():
        folder = hub.cached_copy(profile.model, profile.revision, profile.text("download-dir"))
    if folder and not Config(documents.read_object(Folder(folder), "config.json")).experts:
        return None
    found = reader.load(str(folder)) if folder else reader.load(profile.model, profile.revision)
    return found if Config(found.config).experts else None
