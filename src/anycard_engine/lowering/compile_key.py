"""Keys vLLM's compile cache by our plans, through `additional_config`, which vLLM hashes."""

import hashlib
from typing import Any

from torch import nn

# The target's, which loads before its drafter.
_targets_configs: list[dict[str, Any]] = []


def add(vllm_config: Any, model: nn.Module, plan: str | None, is_draft: bool) -> None:
    """`plan` is None for a model with no lowered layer.

    An inner model, such as Mistral3's language model, compiles under its own copy of the config.
    A drafter's graphs are stored in a folder that its target's config names, so that needs the
    drafter's plan too.
    """
    configs = (vllm_config, *(vars(inner).get("vllm_config") for inner in model.modules()))
    found = (getattr(config, "additional_config", None) for config in configs)
    own = [additional for additional in found if isinstance(additional, dict)]
    if not is_draft:
        _targets_configs[:] = own
    if plan is None:
        return
    key = "anycard_draft_plan" if is_draft else "anycard_plan"
    for additional in (*own, *_targets_configs):
        additional[key] = hashlib.sha256(plan.encode()).hexdigest()
