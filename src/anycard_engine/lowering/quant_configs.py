"""Replaces vLLM's quantization configs with subclasses that send layers through the lowering.

They subclass vLLM's and keep its names, because models check both.
"""

import copy
import os
from pathlib import Path
from typing import Any

from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.inc import INCConfig
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config
from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata

from anycard.checkpoint import headers, quant_config
from anycard.checkpoint.formats import registry
from anycard.errors import AnycardError
from anycard_engine import compat
from anycard_engine.checkpoint import preflight
from anycard_engine.lowering import drafter, plain_layers
from anycard_engine.lowering.checkpoint_layers import CheckpointLayers, local_experts
from anycard_engine.lowering.experts.choice import method_for
from anycard_engine.lowering.linear import LoweredLinearMethod
from anycard_engine.lowering.loader import AuditedLoader

# vLLM's configs refuse some settings that we can lower. We then construct the config from these
# harmless ones instead. No layer is built from them.
PLACEHOLDER = {"bits": 4, "group_size": 128, "sym": True, "desc_act": False, "zero_point": True}


class LoweringConfig:
    """Mixed into a stock config, which still gets the layers that are not ours."""

    stock: Any  # vLLM's config class.
    method: str  # Its key in `registry.METHODS`.
    packed_modules_mapping: dict[str, list[str]]
    settings: dict[str, Any]  # The checkpoint's `quantization_config`.
    stock_accepts: bool  # False if vLLM refused the settings, and was given `placeholder`'s.
    checkpoint_layers: CheckpointLayers

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        # vLLM passes its own options to ModelOpt's configs, under a key with an underscore.
        stated = {key: value for key, value in config.items() if not key.startswith("_")}
        settings = copy.deepcopy({"quant_method": cls.method, **stated})
        if quant_config.reader(settings) is None:
            return cls.stock.from_config(config)
        # `__func__` unbinds vLLM's classmethod, so that it can build our subclass.
        build = cls.stock.from_config.__func__
        accepted = True
        try:
            built = build(cls, config)
        except (ValueError, TypeError, AssertionError, NotImplementedError):
            built, accepted = build(cls, cls.placeholder(settings)), False
        built.settings, built.stock_accepts = settings, accepted
        built.checkpoint_layers = CheckpointLayers(settings, {})  # Until `maybe_update_config`.
        return built

    @classmethod
    def placeholder(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"quant_method": cls.method, **PLACEHOLDER}

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        # Launch commands often say `--quantization moe_wna16`, which would bypass the lowering.
        is_ours = hf_quant_cfg.get("quant_method") == cls.method
        if is_ours and user_quant in registry.METHODS[cls.method].generic_names:
            return cls.stock.get_name()
        return cls.stock.override_quantization_method(hf_quant_cfg, user_quant, hf_config)

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        """vLLM names the checkpoint here, so this is where we read its headers."""
        # A drafter makes a config for each of its layers, and all must share what they learn.
        draft = drafter.building.get()
        shared = draft.checkpoint_layers if draft else None
        self.checkpoint_layers = shared or self._read_layers(model_name, hf_config, revision)
        self.stock.maybe_update_config(self, model_name, hf_config, revision)

    def _read_layers(
        self, model_name: str, hf_config: Any, revision: str | None
    ) -> CheckpointLayers:
        found = preflight.tensors_of(model_name, revision)
        if not found and not Path(model_name).is_dir():  # vLLM has other ways to reach a hub.
            metadata = get_safetensors_params_metadata(model_name, revision=revision)
            found = headers.from_metadata(metadata)
        if not found and not self.stock_accepts:
            raise AnycardError(
                f"cannot read the safetensors headers of {model_name}, which its layout needs",
                "Check the network, or use a checkpoint in safetensors files.",
            )
        architectures = getattr(hf_config, "architectures", None) or ()
        leaves_floats = quant_config.reads_own_scales(architectures)
        return CheckpointLayers(self.settings, found, leaves_floats)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.checkpoint_layers.rename(hf_to_vllm_mapper)
        self.stock.apply_vllm_mapper(self, hf_to_vllm_mapper)

    def get_checkpoint_weight_mapper(self) -> Any:
        """Stock drops every g_idx here. If any layer is ours, our loader drops only the others'."""
        if self.checkpoint_layers.has_lowered_layers:
            return WeightsMapper()
        stock: Any = super()  # The method is static in some of vLLM's configs, and not in others.
        return stock.get_checkpoint_weight_mapper()

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        """Our method for a layer that we lower, a 16-bit one if it is not quantized, or stock's."""
        if self.stock_accepts and _needs_stocks_float_layers(self.checkpoint_layers):
            self.checkpoint_layers.leave_floats()
        # For a head or for experts, None makes vLLM use its own 16-bit method.
        plain = UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        draft = drafter.building.get()
        name = draft.own_name(prefix) if draft else prefix
        if isinstance(layer, LinearBase | ParallelLMHead):
            if draft and draft.is_discarded(layer, name):
                return plain
            name = name if isinstance(layer, LinearBase) else (name or "lm_head")
            if matrices := self.checkpoint_layers.linear(layer, name, self.packed_modules_mapping):
                if not any(stored.quantized for _, stored in matrices):
                    return plain
                self.checkpoint_layers.has_lowered_layers = True
                return LoweredLinearMethod(matrices, self.checkpoint_layers.dtypes(matrices))
        elif isinstance(layer, RoutedExperts):
            if experts := self.checkpoint_layers.experts(layer, name):
                matrices = [matrix for expert in experts.values() for matrix in expert.values()]
                if not any(stored.quantized for _, stored in matrices):
                    return plain
                local = {
                    local_id: experts[global_id]
                    for local_id, global_id in local_experts(layer).items()
                }
                self.checkpoint_layers.has_lowered_layers = True
                return method_for(layer, local, self.checkpoint_layers.dtypes(matrices))
        elif not isinstance(layer, VocabParallelEmbedding):
            return self.stock.get_quant_method(self, layer, prefix)
        if draft and draft.is_plain(name):
            return plain
        if plain_layers.is_plain(self.checkpoint_layers, layer, name):
            return plain
        self.checkpoint_layers.last_left_to_stock = prefix
        # A config built from placeholders must not build a layer, so the layer stays in 16 bits.
        # If it is in fact quantized, nothing takes its tensors, and the load stops with an error.
        return self.stock.get_quant_method(self, layer, prefix) if self.stock_accepts else plain


def _needs_stocks_float_layers(layers: CheckpointLayers) -> bool:
    """Whether the options ask for something that only vLLM's own FP8, FP4 and W8A8 layers do."""
    if os.environ.get("ANYCARD_LOWER_FLOATS") == "0":
        return True
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None:
        return False
    # --quantization-config quantizes layers again, or changes their activations.
    if config.parallel_config.enable_eplb or config.model_config.quantization_config:
        return True
    load_format = config.load_config.load_format
    if load_format == "runai_streamer":  # Only our own loader cuts up stacked experts.
        return bool(layers.checkpoint.stacked)
    # The other loaders restore layers that were saved as vLLM holds them.
    return load_format != "dummy" and compat.model_loaders().get(load_format) is not AuditedLoader


class GPTQ(LoweringConfig, AutoGPTQConfig):  # type: ignore[misc]
    stock, method = AutoGPTQConfig, "gptq"


class AWQ(LoweringConfig, AutoAWQConfig):  # type: ignore[misc]
    stock, method = AutoAWQConfig, "awq"


class AutoRound(LoweringConfig, INCConfig):  # type: ignore[misc]
    stock, method = INCConfig, "auto-round"


class CompressedTensors(LoweringConfig, CompressedTensorsConfig):  # type: ignore[misc]
    stock, method = CompressedTensorsConfig, "compressed-tensors"

    @classmethod
    def placeholder(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The real settings without act-order and sparsity, since the KV cache reads them too."""
        in_order: dict[str, Any] = copy.deepcopy(settings) | {"sparsity_config": {}}
        for group in in_order["config_groups"].values():
            (group.get("weights") or {}).pop("actorder", None)
        return in_order


class Fp8(LoweringConfig, Fp8Config):  # type: ignore[misc]
    stock, method = Fp8Config, "fp8"

    @classmethod
    def placeholder(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"quant_method": cls.method, "activation_scheme": "dynamic"}


class GptOss(LoweringConfig, GptOssMxfp4Config):  # type: ignore[misc]
    stock, method = GptOssMxfp4Config, "mxfp4"


class Quark(LoweringConfig, QuarkConfig):  # type: ignore[misc]
    stock, method = QuarkConfig, "quark"

    @classmethod
    def placeholder(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """The real settings, without a quantized KV cache."""
        empty: dict[str, Any] = {
            "exclude": [],
            "layer_quant_config": {},
            "layer_type_quant_config": {},
        }
        export = {"pack_method": "reorder", **(settings.get("export") or {}), "kv_cache_group": []}
        return empty | copy.deepcopy(settings) | {"export": export}


class ModelOptConfig(LoweringConfig):
    method = "modelopt"
    algorithm: str  # One that the stock class accepts.

    @classmethod
    def placeholder(cls, settings: dict[str, Any]) -> dict[str, Any]:
        layers = {"none": {"quant_algo": "FP8"}}
        return {"quant_method": cls.method, "quant_algo": cls.algorithm, "quantized_layers": layers}


class ModelOptFp8(ModelOptConfig, modelopt.ModelOptFp8Config):  # type: ignore[misc]
    stock, algorithm = modelopt.ModelOptFp8Config, "FP8"


class ModelOptFp4(ModelOptConfig, modelopt.ModelOptNvFp4Config):  # type: ignore[misc]
    stock, algorithm = modelopt.ModelOptNvFp4Config, "NVFP4"


class ModelOptMxFp8(ModelOptConfig, modelopt.ModelOptMxFp8Config):  # type: ignore[misc]
    stock, algorithm = modelopt.ModelOptMxFp8Config, "MXFP8"


class ModelOptMixed(ModelOptConfig, modelopt.ModelOptMixedPrecisionConfig):  # type: ignore[misc]
    stock, algorithm = modelopt.ModelOptMixedPrecisionConfig, "MIXED_PRECISION"


# The plugin registers each of these with vLLM, in place of vLLM's own config of that name.
BY_NAME: dict[str, type[LoweringConfig]] = {
    name: config
    for config in (GPTQ, AWQ, AutoRound, CompressedTensors, Fp8, GptOss, Quark)
    for name in registry.METHODS[config.method].vllm_names
}
BY_NAME |= {
    "modelopt": ModelOptFp8,
    "modelopt_fp4": ModelOptFp4,
    "modelopt_mxfp8": ModelOptMxFp8,
    "modelopt_mixed": ModelOptMixed,
}
