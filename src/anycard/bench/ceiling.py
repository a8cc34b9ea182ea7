"""The top speed that memory allows a server: its bandwidth over the bytes that a step reads."""

from dataclasses import dataclass, field

from anycard.bench import bandwidth, traffic
from anycard.bench.load import Level
from anycard.bench.placement import Placement
from anycard.bench.traffic import WeightTraffic
from anycard.errors import AnycardError
from anycard.hardware import catalog

NO_SHARE = "The share of bandwidth is left out"
NAME_IT = "Name its folder or hub name with --checkpoint, or give --step-gb."


@dataclass(frozen=True)
class Given:
    """The user's options, which override what we detect."""

    card: catalog.Gpu | None = None
    gpus: int | None = None
    gb_per_s: float | None = None
    traffic: WeightTraffic | None = None


@dataclass
class Ceiling:
    card: str | None
    gpus: int
    gb_per_s: float | None = None  # Of each card.
    source: str | None = None
    traffic: WeightTraffic | None = None
    notes: list[str] = field(default_factory=list)

    def share(self, level: Level) -> float | None:
        if not (self.gb_per_s and self.traffic and level.decode_tokens_per_s):
            return None
        if self.traffic.has_experts and level.concurrency > 1:
            return None
        steps_per_s = level.decode_tokens_per_s / level.concurrency
        return self.traffic.step_bytes * steps_per_s / (self.gb_per_s * 1e9 * self.gpus)


def find(given: Given, place: Placement, checkpoint: str | None) -> Ceiling:
    """`checkpoint` is the folder or hub name that the server says it loaded."""
    card = given.card or place.card
    gpus = given.gpus or (place.gpus if card == place.card else 1)
    found = Ceiling(card.id if card else None, gpus)
    try:
        found.gb_per_s, found.source = _bandwidth(given, card, place)
    except AnycardError as error:
        found.notes.append(f"{NO_SHARE}: {error}")
    try:
        found.traffic = given.traffic or _traffic(place, place.checkpoint or checkpoint)
    except AnycardError as error:
        found.notes.append(f"{NO_SHARE}: {error}")
    if found.gb_per_s and found.traffic:
        if found.traffic.has_experts:
            found.notes.append(f"{NO_SHARE} above one stream, where routing decides what is read.")
        if not found.traffic.is_quantized:
            found.notes.append(
                "The share counts the weights as they are stored. "
                "If the server quantizes or casts them at load, give --step-gb."
            )
    return found


def _bandwidth(given: Given, card: catalog.Gpu | None, place: Placement) -> tuple[float, str]:
    if given.gb_per_s:
        return given.gb_per_s, "given"
    if place.is_split:
        cause = "the server reads experts from the host's RAM, so no one bandwidth limits it"
        raise AnycardError(cause, "`anycard check` gives the limit that both memories set.")
    if card is None:
        raise AnycardError(place.doubt, "Name its card with --card, or give --bandwidth.")
    if card.bandwidth:
        return card.bandwidth, "maker"
    if not place.is_local:
        raise AnycardError("only this machine's CPU can be measured", "Give --bandwidth.")
    return bandwidth.read_gb_per_s(), "measured"


def _traffic(place: Placement, checkpoint: str | None) -> WeightTraffic:
    if not checkpoint:
        raise AnycardError("the server does not say which checkpoint it loaded", NAME_IT)
    if not place.is_local:
        # A folder of the same name here may hold other weights.
        raise AnycardError("the server's checkpoint may be on another machine", NAME_IT)
    try:
        return traffic.of(checkpoint, place.quantization)
    except (AnycardError, OSError) as error:
        if isinstance(error, AnycardError) and error.fix == traffic.GIVE_BYTES:
            raise
        raise AnycardError(getattr(error, "cause", str(error)), NAME_IT) from None
