"""Whether the rest of a model can run in breakable graphs, which vLLM uses by itself for only some."""

import sys
from collections.abc import Sequence
from typing import Any

from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config.vllm import default_breakable_cudagraph_architectures
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner


def obstacle(split_layers: Sequence[Any], vllm_config: Any) -> str | None:
    """A sentence that says why there can be no graphs, or None."""
    if vllm_config.offload_config.prefetch.offload_group_size:
        return "A graph cannot break while --offload-group-size copies the next layer."
    for layer in split_layers:
        card = layer.quant_method.host.card
        if any(param.device.type != card.type for param in layer.parameters()):
            return "--cpu-offload-gb copies experts to this card at each step."
    if default_breakable_cudagraph_architectures() & set(vllm_config.model_config.architectures):
        return None
    # These are the layers that read the batch's lengths and slots in Python.
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if not isinstance(layer, MoERunner) and not breaks_graphs(type(layer)):
            return f"vLLM does not break a graph for {type(layer).__name__}."
    return None


def breaks_graphs(kind: type) -> bool:
    """Whether the file with the layer's `forward` uses the decorator that breaks a graph.

    vLLM keeps no list of such layers. One that relies on torch.compile to split the graph would
    have the first batch's lengths recorded, and would give wrong output for every other.
    """
    owner = next((base for base in kind.__mro__ if "forward" in vars(base)), kind)
    return eager_break_during_capture.__name__ in vars(sys.modules[owner.__module__])
