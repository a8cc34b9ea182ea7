"""The profile that `serve` and `render` are given, which may be no more than a model's name."""

from pathlib import Path

from anycard.checkpoint.gguf import naming
from anycard.profile import profiles
from anycard.profile.profiles import Profile


def load(name: str, target: str) -> Profile:
    if _is_a_model(name):
        return Profile(name.strip(), None, {}, {})
    return profiles.load(profiles.find(name), target)


def short_name(name: str) -> str:
    return naming.short(name) if _is_a_model(name) else profiles.find(name).stem


def _is_a_model(name: str) -> bool:
    is_shipped = (
        name.lower().replace("_", "-").removeprefix("./").rstrip("/") in profiles.available()
    )
    if (is_shipped and not Path(name).is_file()) or name.lower().endswith(profiles.SUFFIXES):
        return False
    if naming.is_evident(name):
        return True
    path = Path(name)
    if path.is_file():
        return path.name == "config.json" or path.suffix == ".safetensors"
    if name.startswith("configs/models/") or not name:
        return False
    return path.is_dir() or "/" in name or bool(naming.OWNERLESS_ON_HUB.fullmatch(name))
