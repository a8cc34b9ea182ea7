"""The RAM that a pod requests, so that it lands on a node with room for its experts."""

import math

from anycard.check import settings, verdict
from anycard.check.memory import GIB
from anycard.checkpoint import reader
from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.plan.host_experts import OPTION
from anycard.process import say
from anycard.profile import flags
from anycard.profile.profiles import Profile
from anycard.serve.up import sizing


def request(profile: Profile, platform: str) -> str | None:
    """None unless the profile sets a split. Only then is the model read."""
    if platform == "cpu" or not settings.count(profile.args, OPTION):
        return None
    # What the host holds is the same beside any card.
    card = next(card for card in catalog.gpus().values() if card.arch.target == platform)
    cards, args = [card] * sizing.ranks(profile.args), {flags.TENSOR_PARALLEL: "1", **profile.args}
    try:
        found = reader.load(profile.model, profile.revision)
        host = verdict.judge(found, cards, args, as_written=True, suggests=False).host_memory
    except AnycardError as error:
        say(f"warning: the pods request no RAM for their experts, as {error.cause}. Give --memory.")
        return None
    return f"{math.ceil(host.needed / GIB)}Gi" if host else None
