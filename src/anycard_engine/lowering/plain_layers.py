"""Layers that we cannot find by name, and that the checkpoint's tensors still show to be 16-bit.

vLLM would build them as the config's lists say. Where those are wrong, it stops, or it runs a
quantized layer that nothing has filled.
"""

from collections.abc import Iterable
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from anycard.checkpoint.formats import registry
from anycard.checkpoint.formats.module import FLOATS, Tensors
from anycard.plan import names
from anycard_engine.lowering.checkpoint_layers import CheckpointLayers


def is_plain(layers: CheckpointLayers, layer: Any, prefix: str) -> bool:
    modules = layers.checkpoint.modules
    if isinstance(layer, RoutedExperts):
        stacks = layers.stacks(prefix)
        return bool(stacks) and all(map(_has_only_floats, stacks))
    if isinstance(layer, ParallelLMHead):
        # It is tied to the embedding, unless some other module outside the layers is the head.
        others = (name for name in modules if not _has_a_known_place(name))
        return layers.lacks_head and not _any_quantized(modules[name] for name in others)
    if isinstance(layer, VocabParallelEmbedding):
        tables = [one for name, one in modules.items() if name.rpartition(".")[2] in names.TABLES]
        return bool(tables) and not _any_quantized(tables)
    if isinstance(layer, LinearBase) and names.TOWER.search(prefix):
        tower = [one for name, one in modules.items() if names.TOWER.search(name)]
        return _is_left_out(prefix, has_tensors=bool(tower)) or (
            bool(tower) and not _any_quantized(tower)
        )
    return False


def _is_left_out(prefix: str, has_tensors: bool) -> bool:
    """vLLM builds even a tower that it will not load, and a quantized one may not fit its groups."""
    config = get_current_vllm_config_or_none()
    limits = config and config.model_config and config.model_config.multimodal_config
    if not limits:
        return False
    # Some towers take no video. One that has no tensors cannot be meant to.
    visual = ("image", "video") if has_tensors else ("image",)
    return not any(map(limits.get_limit_per_prompt, ("audio",) if "audio" in prefix else visual))


def _has_a_known_place(module: str) -> bool:
    is_table = module.rpartition(".")[2] in names.TABLES
    return bool(is_table or names.NUMBERED.match(module) or names.TOWER.search(module))


def _any_quantized(modules: Iterable[Tensors]) -> bool:
    return any(map(registry.quantized_codes, modules))


def _has_only_floats(tensors: Tensors) -> bool:
    return all(one.dtype in FLOATS and "scale" not in name for name, one in tensors.items())
