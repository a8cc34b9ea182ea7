"""The devices that a router has, and their memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anycard.check import memory
from anycard.check.settings import this_host_bytes
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect, machine
from anycard.profile.profiles import Profile
from anycard.serve import devices, visibility
from anycard.serve.devices import Device
from anycard.serve.router.settings import Settings

MEMORY_LIMITS = machine.MEMORY_LIMITS
# What models that share a card leave free on it. Their sizes are estimates, and a desktop may use it.
HEADROOM = memory.GIB


@dataclass(frozen=True)
class Machine:
    platform: str
    devices: Sequence[Device]  # The CPU counts as one.
    capacities: Sequence[int]  # The memory of each device that is there for models.
    host_bytes: int  # What one model may take of the host's RAM.
    context: int | None = None
    may_sleep: bool = False
    has_other_cards: bool = False  # Whether an engine could see more than one card.
    env: dict[str, str] = field(default_factory=dict)

    @property
    def shared_capacities(self) -> list[int]:
        """What several models may take of each device. One that is larger runs alone."""
        headroom = 0 if self.platform == "cpu" else HEADROOM
        return [capacity - headroom for capacity in self.capacities]

    def mask(self, places: Sequence[int]) -> dict[str, str]:
        """The variables that show an engine only those devices."""
        numbers = [number for number in map(self.number, places) if number is not None]
        return dict(devices.showing(self.platform, numbers)) if self.has_other_cards else {}

    def number(self, place: int) -> int | None:
        card = self.devices[place].card
        return card.index if card else None


def find(
    platform: str, settings: Settings, env: Mapping[str, str], root: Path = Path("/")
) -> Machine:
    host_bytes = machine.within_memory_limit(root, machine.memory_bytes(root) or this_host_bytes())
    if platform == "cpu":
        # Other programs keep what they have now. One model may still take more than that, alone.
        available = min(machine.memory_bytes(root, "MemAvailable") or host_bytes, host_bytes)
        return Machine(
            platform=platform,
            devices=[Device(catalog.gpu_named("cpu"))],
            capacities=[settings.memory_bytes or available],
            host_bytes=settings.memory_bytes or host_bytes,
            context=settings.context,
        )
    cards = visibility.numbered(platform, root)
    if name := next(filter(env.get, visibility.OTHER_SELECTORS.get(platform, ())), None):
        cause = f"the router gives each model its own cards, which {name} would confuse"
        raise AnycardError(cause, f"Choose its cards with {devices.MASKS[platform][0]} instead.")
    usable = devices.usable(
        detect.worth_serving(cards), platform, catalog.gpus_named(list(settings.cards))
    )
    usable = devices.pinned(usable, Profile("", None, {}, dict(env)), platform) or usable
    # Sleep needs pinned RAM, which WSL2 limits, and frees nothing on a GPU that shares the RAM.
    is_discrete = not any(device.card and device.card.integrated for device in usable)
    return Machine(
        platform=platform,
        devices=usable,
        capacities=[memory.capacity(device.product, 1) for device in usable],
        host_bytes=host_bytes,
        context=settings.context,
        may_sleep=settings.may_sleep and is_discrete and not machine.is_wsl(root),
        has_other_cards=len(cards) > 1,
        env=dict(env),
    )
