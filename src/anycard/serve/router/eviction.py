"""Chooses where a model goes, and which others leave to make room for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anycard.check.offload import SYSTEM_RESERVE
from anycard.serve.router.layouts import ASLEEP_BYTES, Layout


@dataclass(frozen=True)
class Resident:
    """A model that holds memory now."""

    name: str
    layout: Layout
    last_used: float
    is_busy: bool = False
    is_asleep: bool = False
    is_leaving: bool = False

    @property
    def bytes(self) -> int:
        """On each of its devices."""
        return ASLEEP_BYTES if self.is_asleep else self.layout.bytes

    @property
    def host_bytes(self) -> int:
        return self.layout.host_bytes + (self.layout.weights_bytes if self.is_asleep else 0)


@dataclass(frozen=True)
class Room:
    layout: Layout
    stopped: Sequence[Resident]
    put_to_sleep: Sequence[Resident]


def make_room(
    layouts: Sequence[Layout],
    residents: Sequence[Resident],
    capacities: Sequence[int],
    most_models: int | None = None,
    host_bytes: int | None = None,
) -> Room:
    """The layout that disturbs the least. A model that is larger than its budget runs alone.

    `host_bytes` is the RAM, in which split models keep experts and sleeping ones their weights.
    """
    rooms = [_room_for(one, residents, capacities, most_models, host_bytes) for one in layouts]
    return min(rooms, key=lambda room: _disturbance(room, residents))


def _room_for(
    layout: Layout,
    residents: Sequence[Resident],
    capacities: Sequence[int],
    most_models: int | None,
    host_bytes: int | None,
) -> Room:
    def may_join(one: Resident, staying: Sequence[Resident]) -> bool:
        together = [*staying, one]
        awake = sum(not other.is_asleep for other in together)
        if most_models and awake >= most_models:
            return False
        in_ram = layout.host_bytes + sum(other.host_bytes for other in together)
        has_experts = any(each.host_bytes for each in (layout, *(o.layout for o in together)))
        if host_bytes and has_experts and one.host_bytes and in_ram + SYSTEM_RESERVE > host_bytes:
            return False
        return all(
            layout.bytes + sum(other.bytes for other in together if device in other.layout.devices)
            <= capacities[device]
            for device in set(layout.devices) & set(one.layout.devices)
        )

    # The most wanted stay first, so the least recently used leave, and none leaves needlessly.
    staying: list[Resident] = []
    leaving: list[Resident] = []
    for one in sorted(residents, key=_claim, reverse=True):
        if not one.is_asleep and may_join(one, staying):
            staying.append(one)
        else:
            leaving.append(one)
    stopped, put_to_sleep = [], []
    for one in leaving:
        asleep = replace(one, is_asleep=True)
        if one.layout.can_sleep and not one.is_leaving and may_join(asleep, staying):
            staying.append(asleep)
            if not one.is_asleep:
                put_to_sleep.append(one)
        else:
            stopped.append(one)
    return Room(layout, stopped, put_to_sleep)


def _claim(one: Resident) -> tuple[bool, bool, float]:
    return not one.is_leaving, one.is_busy, one.last_used


def _disturbance(room: Room, residents: Sequence[Resident]) -> tuple[bool, float, int, int]:
    """A sort key. With nothing to evict, a model prefers cards of its own, which are faster."""
    evicted = [one for one in (*room.stopped, *room.put_to_sleep) if not one.is_leaving]
    devices = set(room.layout.devices)
    return (
        any(one.is_busy for one in evicted),
        max((one.last_used for one in evicted), default=float("-inf")),
        len(evicted),
        sum(bool(devices & set(one.layout.devices)) for one in residents),
    )
