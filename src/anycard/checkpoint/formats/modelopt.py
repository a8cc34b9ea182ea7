"""NVIDIA ModelOpt's config, as config.json has it or as hf_quant_config.json does."""

from functools import cache

from anycard.checkpoint.formats.floating import smoothing_error
from anycard.checkpoint.formats.settings import (
    Config,
    QuantConfig,
    QuantMethod,
    QuantSettings,
    setting,
    text_setting,
)
from anycard.errors import AnycardError

NAME = "modelopt"
MIXED = "mixed_precision"
# The algorithms that we lower, and the bits of the activations that each was made for.
INPUT_BITS = {
    "fp8": 8,
    "fp8_per_channel_per_token": 8,
    "fp8_pb_wo": 8,  # Despite its name, vLLM and TensorRT-LLM both quantize its activations.
    "fp8_block_scales": 8,
    "mxfp8": 8,
    "nvfp4": 4,
    "w4a16_nvfp4": None,
    "w4a8_nvfp4_fp8": 8,
    "mxfp4": 4,
    "w4a16_mxfp4": None,
    "w4a8_mxfp4_fp8": 8,
}
SMOOTHED = ("nvfp4_awq", "nvfp4_svd")  # Each of their layers has a `pre_quant_scale`.
# These were made for TensorRT-LLM. vLLM refuses them alone, and in a mixture it builds 16-bit
# layers for them, which then fail to load.
NOT_IN_VLLM = ("int8", "w4a16", "w8a16", "w4a16_awq", "w4a8_awq")
SMOOTHQUANT = "w8a8_sq"  # It starts the names of several more.
# The tensors of a module that a mixture does not list still show its weights.
UNLISTED = {"quant_algo": "w4a16_nvfp4"}
# vLLM has a config class for each group of algorithms. The first key that a name contains decides.
VLLM_NAMES = {"fp4": "modelopt_fp4", "mixed": "modelopt_mixed", "mxfp8": "modelopt_mxfp8"}


def wrote(config: Config) -> bool:
    """hf_quant_config.json names its producer, and no method."""
    producer = config.get("producer")
    is_producer = isinstance(producer, dict) and producer.get("name") == NAME
    is_named = text_setting(config, "quant_method").startswith(NAME)
    return is_named or (is_producer and "quantization" in config)


def inner(config: Config) -> Config:
    """The section that holds the settings."""
    return setting(config, dict, "quantization") or config


def algorithm_of(config: Config) -> str:
    return text_setting(inner(config), "quant_algo")


def vllm_name(config: Config) -> str:
    algorithm = algorithm_of(config)
    return next((name for key, name in VLLM_NAMES.items() if key in algorithm), NAME)


def read_config(config: Config) -> QuantConfig | None:
    settings = inner(config)
    _refuse_other_storage(config)
    _refuse_other_storage(settings)
    algorithm = text_setting(settings, "quant_algo")
    if algorithm != MIXED:
        groups = (setting(config, dict, "config_groups") or {}).values()
        inputs = [isinstance(group, dict) and group.get("input_activations") for group in groups]
        if algorithm == "nvfp4" and inputs and not any(inputs):
            algorithm = "w4a16_nvfp4"
        whole = _settings_of(algorithm, _group_size(settings))
        return None if whole is None else lambda _: whole

    layers = setting(settings, dict, "quantized_layers") or {}
    for name in layers:
        _refuse_other_storage(setting(layers, dict, name) or {})

    def settings_of(module: str) -> QuantSettings | None:
        # One entry may stand for all of a layer's experts.
        parents = (module.rsplit(".", cut)[0] for cut in range(3))
        entry = next((layers[name] for name in parents if layers.get(name)), UNLISTED)
        return _settings_of(text_setting(entry, "quant_algo"), _group_size(entry))

    return settings_of


def _group_size(settings: Config) -> int | None:
    """As in vLLM, the number may be written as "16" or as 16.0."""
    stated = str(settings.get("group_size")).strip().removesuffix(".0")
    if stated.isdecimal() and len(stated) < 10:
        return int(stated)
    size: int | None = setting(settings, int, "group_size")
    return size


@cache
def _settings_of(algorithm: str, group: int | None) -> QuantSettings | None:
    if algorithm not in INPUT_BITS:
        return None
    is_square = group and group > 0 and algorithm.startswith("fp8")  # It is then a block's side.
    block = [group, group] if is_square else group
    return QuantSettings.of_floats(NAME, INPUT_BITS[algorithm], block)


def _refuse_other_storage(settings: Config) -> None:
    """These keep the usual tensor names, and put something in them that nothing here reads."""
    if (algorithm := text_setting(settings, "quant_algo")) in SMOOTHED:
        raise smoothing_error(f"ModelOpt's {algorithm.upper()}")
    if algorithm in NOT_IN_VLLM or algorithm.startswith(SMOOTHQUANT):
        raise AnycardError(
            f"the checkpoint uses ModelOpt's {algorithm.upper()}, which vLLM does not load",
            "Use the model's NVFP4, FP8, GPTQ or AWQ release.",
        )
    for key, start in (("weight_scale_encoding", "csf"), ("packing", "ggml")):
        if (value := text_setting(settings, key)).startswith(start):
            raise AnycardError(
                f"ModelOpt's '{key}: {value}' is not supported",
                "Use the model's plain NVFP4 or FP8 release.",
            )


METHOD = QuantMethod(NAME, vllm_names=(NAME, *VLLM_NAMES.values()), read=read_config)
