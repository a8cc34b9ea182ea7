"""What a drafter's load needs beyond its target's: its own headers, names and quantization."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config

from anycard.checkpoint.headers import Headers
from anycard.checkpoint.module_layouts import FLOATS
from anycard.errors import AnycardError
from anycard.plan import names
from anycard_engine.checkpoint import preflight
from anycard_engine.lowering import borrowed
from anycard_engine.lowering.checkpoint_layers import CheckpointLayers

# vLLM numbers these drafters' layers on from the target's last, and their checkpoints from 0.
# Each uses the target's embedding or head if its checkpoint has none.
EAGLE_LIKE = ("eagle", "eagle3", "dflash")
# MTP classes whose embedding and head vLLM always replaces with the target's.
ALWAYS_BORROW = (
    "Qwen3_5MTP",
    "Qwen3_5MoeMTP",
    "Qwen3NextMTP",
    "DeepSeekMTPModel",
    "Glm4MoeMTPModel",
    "Glm4MoeLiteMTPModel",
)

# The drafter whose layers vLLM is building. Its quantization configs ask for it.
building: ContextVar["Drafter | None"] = ContextVar("drafter", default=None)


def of(vllm_config: Any, model_config: Any, prefix: str) -> "Drafter | None":
    """None if `model_config` is the target's. With n-grams, vLLM calls that the draft's too."""
    speculative = vllm_config.speculative_config
    if speculative is None or model_config is speculative.target_model_config:
        return None
    if model_config is not speculative.draft_model_config:
        return None
    return Drafter(vllm_config, prefix)


class Drafter:
    def __init__(self, vllm_config: Any, prefix: str) -> None:
        self._speculative = vllm_config.speculative_config
        self._own = self._speculative.draft_model_config
        target = self._speculative.target_model_config
        self._target_layers: int = target.get_total_num_hidden_layers()
        self._prefix = f"{prefix}." if prefix else ""
        self.is_separate = self._own.model not in (target.model, target.model_weights)
        self.is_whole_model: bool = self._speculative.method == "draft_model"
        # Other drafters may have optional layers, which their checkpoints rightly leave empty.
        self.fills_every_linear_layer = (
            self._speculative.method in EAGLE_LIKE or self._own.architecture in ALWAYS_BORROW
        )
        self.vllm_config = vllm_config
        if self.is_separate and vllm_config.model_config is not self._own:
            # Some drafters take the quantization from here, where vLLM leaves the target's.
            self.vllm_config = copy.copy(vllm_config)
            self.vllm_config.quant_config = VllmConfig.get_quantization_config(
                self._own, vllm_config.load_config
            )
        quant_config = self.vllm_config.quant_config
        self.checkpoint_layers: CheckpointLayers | None = getattr(
            quant_config, "checkpoint_layers", None
        )
        if self.checkpoint_layers and self._speculative.method in EAGLE_LIKE:
            if self._speculative.method == "dflash" and isinstance(
                quant_config, ModelOptMxFp8Config
            ):
                self.checkpoint_layers.leave_floats()  # It copies rows of vLLM's own layers.
            self.checkpoint_layers.add_names(self._vllm_name)

    @contextmanager
    def being_built(self) -> Iterator[None]:
        self._require_mtp_layer()
        token = building.set(self)
        try:
            with borrowed.weightless(self.borrows):
                yield
        finally:
            building.reset(token)

    @cached_property
    def borrows(self) -> set[borrowed.Kind]:
        """The layers that vLLM is sure to replace with the target's."""
        kinds: set[borrowed.Kind] = set()
        if self._own.architecture in ALWAYS_BORROW:
            kinds = {"embedding", "head"}
            if self._speculative.target_parallel_config.pipeline_parallel_size > 1:
                kinds.remove("embedding")  # The target's is on another rank.
        elif self._speculative.method in EAGLE_LIKE and self._headers:
            parts = {part for name in self._headers for part in name.split(".")}
            if parts.isdisjoint(names.EMBEDDINGS):
                kinds.add("embedding")
            if parts.isdisjoint(names.HEADS):
                kinds.add("head")
        if self._speculative.draft_lm_head_quantization:
            kinds.discard("head")
        return kinds

    def skips(self, tensor: str) -> bool:
        """Whether the tensor belongs to a layer that the drafter borrows."""
        return borrowed.kind_of(tensor.rpartition(".")[0]) in self.borrows

    def own_name(self, prefix: str) -> str:
        """A layer's name without the prefix that vLLM gives the whole of a draft model."""
        return prefix.removeprefix(self._prefix)

    def is_discarded(self, layer: Any, prefix: str) -> bool:
        """EAGLE3 builds its first qkv_proj as any model's, then again with twice the inputs."""
        return bool(
            self._speculative.method == "eagle3"
            and prefix.endswith(f"layers.{self._target_layers}.self_attn.qkv_proj")
            and layer.input_size == self._own.get_hidden_size()
        )

    def is_plain(self, prefix: str) -> bool:
        """Whether a layer that we cannot match with matrices is stored in 16 bits.

        Quantizers often copy an MTP layer as it is, with its experts stacked, and leave it out of
        their list of ignored modules.
        """
        under = [name for name in self._tensors if name.startswith(f"{prefix}.")]
        tensors = [self._headers[name] for name in under or self._tensors]
        return bool(tensors) and all(tensor.dtype in FLOATS for tensor in tensors)

    @cached_property
    def _headers(self) -> Headers:
        """Empty if they cannot be read. vLLM then reports what is wrong, if anything is."""
        with suppress(AnycardError):
            return preflight.tensors_of(self._own.model, self._own.revision)
        return {}

    @cached_property
    def _tensors(self) -> list[str]:
        """The names of the drafter's tensors, without its target's."""
        return [name for name in self._headers if self.is_separate or self._is_mtp(name)]

    def _is_mtp(self, tensor: str) -> bool:
        numbered = names.NUMBERED.match(tensor)
        is_extra_layer = numbered and int(numbered[2]) >= self._target_layers
        return bool(
            names.DRAFT.search(tensor) or (is_extra_layer and not names.TOWER.search(tensor))
        )

    def _require_mtp_layer(self) -> None:
        if self._own.architecture in ALWAYS_BORROW and self._headers and not self._tensors:
            raise AnycardError(
                f"the config of {self._own.model} has an MTP layer, but its files have none",
                "Serve it without --speculative-config, or use a release that keeps that layer.",
            )

    def _vllm_name(self, module: str) -> str:
        """What vLLM calls a module of an EAGLE or DFlash checkpoint."""
        if module == "lm_head":
            return module
        name = re.sub(r"^midlayer\.", "layers.0.", module.removeprefix("model."))
        name = re.sub(r"^encoder\.fc$", "fc", name)
        name = re.sub(r"(?<=^layers\.)\d+", lambda n: str(int(n[0]) + self._target_layers), name)
        return f"model.{name}"
