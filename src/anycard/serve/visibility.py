"""Inside an image: hides the cards that the engine should not use, such as an integrated GPU."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from anycard.build.images.manifest import Manifest
from anycard.hardware import access, detect
from anycard.process import say
from anycard.serve import devices

# These variables choose cards too. If one is set, the indices that we would set mean other cards.
OTHER_SELECTORS = {"rocm": ("GPU_DEVICE_ORDINAL",), "xpu": ("ONEAPI_DEVICE_SELECTOR",)}


def mask(image: Manifest, env: Mapping[str, str], root: Path = Path("/")) -> Mapping[str, str]:
    """The variables that `up` would have set. Empty if `env` already chooses the cards."""
    selectors = (*devices.MASKS.get(image.platform, ()), *OTHER_SELECTORS.get(image.platform, ()))
    if any(map(env.get, selectors)):
        return {}
    own = given(detect.adapters(root), image.platform, root)
    wanted = detect.worth_serving([card for card in own if card.chip in image.archs])
    if len(wanted) in (0, len(own)):
        return {}
    hidden = ", ".join(card.name for card in own if card not in wanted)
    say(f"not using the {hidden}; {selectors[0]} chooses the cards")
    return devices.showing(image.platform, [own.index(card) for card in wanted])


def numbered(platform: str, root: Path) -> list[detect.Detected]:
    """A container numbers the cards that it was given from 0. WSL2 does not tell their numbers."""
    own = given(detect.adapters(root), platform, root)
    cards = [replace(card, index=number) for number, card in enumerate(own)]
    return cards or [card for card in detect.cards(root) if card.target == platform]


def given(adapters: Sequence[detect.Detected], platform: str, root: Path) -> list[detect.Detected]:
    """The cards passed to the container, in the runtime's order. /sys lists all of the host's."""
    own = [card for card in adapters if card.target == platform and card.index is not None]
    return sorted((card for card in own if access.opens(card, root)), key=lambda c: c.index or 0)
