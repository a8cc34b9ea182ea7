"""Chooses, for each decoding step, between running the model's Python and replaying a recording."""

from collections.abc import Callable, Hashable
from typing import Any

from vllm.logger import init_logger

from anycard_engine.decoding.recording import Recording, Step

logger = init_logger("vllm.anycard")

MOST_SIZES = 64
MOST_ATTEMPTS = 3  # The first pass may fill a cache, and so differ from the second.


class Replayer:
    """Replays a size of step once two passes in a row have made the same recording.

    That catches a pass which depends on something that no recording watches, such as a counter.
    """

    def __init__(self, run: Callable[[Step], Any]) -> None:
        self._run = run
        self._attempts: dict[Hashable, list[Recording]] = {}
        self.settled: dict[Hashable, Recording | None] = {}  # None if it cannot be replayed.
        self.replays = 0

    def __call__(self, size: Hashable, step: Step) -> Any:
        if size not in self.settled and len(self.settled) < MOST_SIZES:
            return self._record(size, step)
        recording = self.settled.get(size)
        if recording is None or (output := recording.replay(step)) is None:
            return self._run(step)
        self.replays += 1
        return output

    def _record(self, size: Hashable, step: Step) -> Any:
        new = Recording()
        output = new.record(self._run, step)
        attempts = self._attempts.pop(size, [])
        if not new.refusal and attempts and new.is_like(attempts[-1]):
            logger.info_once("Decoding steps are replayed without Python.")
            self.settled[size] = new
        elif new.refusal or len(attempts) + 1 == MOST_ATTEMPTS:
            reason = new.refusal or "no two passes are alike"
            logger.info_once("Some decoding steps cannot be replayed, since %s.", reason)
            self.settled[size] = None
        else:
            self._attempts[size] = [*attempts, new]
        return output
