"""Which vendor's cards to serve on, and whether in a container."""

from pathlib import Path

from anycard.build.images.recipe import PLATFORMS
from anycard.errors import AnycardError
from anycard.hardware import containers, detect, drivers
from anycard.process import say
from anycard.serve import devices
from anycard.serve.up.request import Request


def choose(
    request: Request, root: Path, *, to_start: bool = True
) -> tuple[str, containers.ContainerRuntime | None]:
    """The platform to serve on, and the container runtime, or None to serve without one."""
    asked = {card.arch.target for card in request.cards}
    if request.target:
        asked.add(PLATFORMS[request.target])
    if request.native:
        asked.add("cpu")
    if len(asked) > 1:
        cause = f"the options ask for both {' and '.join(sorted(asked))}"
        raise AnycardError(cause, "A model runs on one vendor's cards: drop one.")
    wanted = next(iter(asked), None) or request.profile("cpu").target
    adapters = [] if wanted else detect.adapters(root)
    cards = detect.worth_serving(adapters)
    platform = wanted or devices.best_platform(cards)
    if platform == "cpu":
        for finding in drivers.findings(cards, root) or detect.unserved_cards(adapters):
            say(f"warning: this runs on the CPU, since {finding.message}. {finding.fix}")
    if request.native:
        return platform, None
    try:
        return platform, containers.connect()
    except containers.NoContainerRuntime as absent:
        if wanted in (None, "cpu"):
            unused = f" To use the cards: {absent.fix}" if platform != "cpu" else ""
            if to_start or unused:
                say(f"{absent.cause}, so this runs on the CPU, without a container.{unused}")
            return "cpu", None
        if request.dry_run:
            return platform, None
        raise
