"""This card's winners, for the planner to follow."""

import hashlib
from functools import cache
from pathlib import Path

from vllm import envs
from vllm.logger import init_logger

from anycard.errors import AnycardError
from anycard.plan import winners
from anycard_engine.proof import identity

logger = init_logger("vllm.anycard")
timed_experts: set[str] = set()  # The kernels that won this model's experts.


def file() -> Path:
    """Another card, driver or library has its own."""
    facts = repr(identity.describe(identity.device()))
    card_id = hashlib.sha256(facts.encode()).hexdigest()[:16]
    return winners.file_of(Path(envs.VLLM_CACHE_ROOT), card_id)


def winner(shape: winners.Shape | None, dtype: object) -> str | None:
    if not (shape and (kernel := _winners().get(shape.key(dtype)))):
        return None
    if shape.experts:
        timed_experts.add(kernel)
    logger.info_once("Timed on this card: %s is fastest for %s.", kernel, str(shape))
    return kernel


@cache
def _winners() -> dict[str, str]:
    if not Path(envs.VLLM_CACHE_ROOT, winners.FOLDER).is_dir():
        return {}
    try:
        return winners.load(file())
    except AnycardError as error:  # It costs speed at most, so the server still starts.
        logger.warning("%s", error)
        return {}
