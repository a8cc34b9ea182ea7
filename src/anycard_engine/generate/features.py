"""What the pinned vLLM offers of speculative decoding and LoRA, for the table of architectures."""

import dataclasses
import typing
from typing import Any

from vllm.config import speculative
from vllm.model_executor.models import interfaces, registry


def of_class(name: str) -> dict[str, bool]:
    """Empty if the model needs a package or a GPU that this engine lacks."""
    try:
        model = registry.ModelRegistry.models[name].load_model_cls()
    except (ImportError, NotImplementedError, AttributeError):
        return {}
    found = {
        "lora": bool(interfaces.supports_lora(model)),
        "eagle3": bool(interfaces.supports_eagle3(model)),
    }
    # An adapter has one input matrix for both the gate and the up projection of such experts.
    return found | ({"stacks_experts": True} if getattr(model, "is_3d_moe_weight", False) else {})


def speculation() -> dict[str, Any]:
    fields = dataclasses.fields(speculative.SpeculativeConfig)
    return {
        "keys": sorted(field.name for field in fields if field.init),
        "methods": sorted(set(typing.get_args(speculative.SpeculativeMethod))),
    }
