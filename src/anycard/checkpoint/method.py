"""Which quantization vLLM would use for a checkpoint, given its config and the options."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from anycard.checkpoint import pinned, quant_config
from anycard.checkpoint.config import Config, section
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.formats import ggml, modelopt, registry
from anycard.checkpoint.patterns import SlowPattern
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding

USE_ANOTHER = "Use the model's GPTQ, AWQ, AutoRound or compressed-tensors release."
FP8_AT_LOAD = ("fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block")
# Values of --quantization that read a quantized checkpoint, and cannot quantize one at load.
CHECKPOINT_ONLY = tuple(
    flag for known in registry.METHODS.values() for flag in known.flags if flag not in FP8_AT_LOAD
)


@dataclass(frozen=True)
class Method:
    name: str = ""  # vLLM's; empty for 16 bits.
    settings: Mapping[str, Any] = field(default_factory=dict)
    reader: quant_config.QuantConfig | None = None  # For the formats that we lower.
    at_load: bool = False
    finding: Finding | None = None
    leaves_floats: bool = False  # FP8, FP4 and W8A8 are left to vLLM's own code for this model.

    @property
    def cache_scheme(self) -> Any:
        inner = section(self.settings, "quantization") or self.settings
        if self.name.startswith("modelopt"):
            return inner.get("kv_cache_scheme") or inner.get("kv_cache_quant_algo")
        return inner.get("kv_cache_scheme") if self.name == "compressed-tensors" else None


def resolve(subject: Checkpoint, config: Config, flag: str | None) -> Method:
    settings = _settings(subject, config, flag)
    stated = str(settings.get("quant_method") or "").lower()
    stated = stated.replace("compressed_tensors", "compressed-tensors")
    if not settings:
        return _at_load(flag)
    known = registry.method_of(settings)
    spellings = known.flags if known else (stated,)
    name = spellings[0]
    if known is modelopt.METHOD:
        stated, name = modelopt.NAME, modelopt.vllm_name(settings)
    elif stated == "mxfp4":  # vLLM gives it another name only for gpt-oss.
        name = stated
    if name not in pinned.table("quantization_methods")["cuda"] and known is not ggml.METHOD:
        said = f"'{stated}'" if stated else "a method that its config does not name, such as MLX's"
        message = f"the checkpoint is quantized with {said}, which this engine does not load"
        return Method(name, finding=Finding("unknown-quantization", message, USE_ANOTHER))
    leaves_floats = quant_config.reads_own_scales(config.architectures)
    if name == "mxfp4" and config.model_type != "gpt_oss":
        leaves_floats = True  # We replace only gpt-oss's config.
    try:
        reader = quant_config.reader(settings, leaves_floats)
    except SlowPattern:
        raise
    except AnycardError as error:
        return Method(name, finding=Finding("unknown-quantization", error.cause, error.fix))
    finding = (
        _of_other_flag(flag, name, stated, settings) if flag and flag not in spellings else None
    )
    if finding:
        return Method(name, settings, reader, finding=finding, leaves_floats=leaves_floats)
    if reader is None and (settings.get("transform_config") or _is_sparse(settings)):
        finding = not_checked("rotated and sparse checkpoints are left to vLLM's own code")
    elif reader is None:
        finding = not_checked(f"this kind of {stated} checkpoint is left to vLLM's own code")
    return Method(name, settings, reader, finding=finding, leaves_floats=leaves_floats)


def _of_other_flag(
    flag: str, name: str, stated: str, settings: Mapping[str, Any]
) -> Finding | None:
    """For a --quantization that is not the checkpoint's own method, which vLLM calls `name`."""
    message = f"the checkpoint is already quantized with {stated}, and --quantization is {flag}"
    is_plain_fp8 = name == modelopt.NAME and modelopt.algorithm_of(settings) == "fp8"
    # vLLM's configs for these claim the checkpoint, whatever the flag says.
    is_overruled = is_plain_fp8 or name.startswith(("inc", "mxfp4", "modelopt_"))
    is_laid_over = is_overruled and flag in pinned.table("limits")["quantize_at_load"]
    if is_laid_over and name == "inc":  # vLLM would accept the flag, and fail as it loads.
        return Finding("config-mismatch", message, "Drop --quantization.")
    if is_laid_over or flag == "humming":
        return not_checked(f"what --quantization {flag} makes of {stated} weights", "Drop it.")
    if is_overruled:
        return None
    return Finding("unknown-quantization", message, "Drop --quantization.")


def _is_sparse(settings: Mapping[str, Any]) -> bool:
    return bool(section(settings, "sparsity_config").get("format", "dense") != "dense")


def _settings(subject: Checkpoint, config: Config, flag: str | None) -> Mapping[str, Any]:
    found = (
        section(config.whole, "quantization_config")
        or subject.sidecars.get("hf_quant_config.json")
        or section(config.text, "quantization_config")
        or section(config.whole, "compression_config")
    )
    # Older mixtures of ModelOpt's list their layers only in the separate file.
    is_mixture = modelopt.wrote(found) and modelopt.vllm_name(found) == "modelopt_mixed"
    if is_mixture and "quantized_layers" not in found:
        return subject.sidecars.get("hf_quant_config.json") or found
    if found:
        return found
    # vLLM reads an older checkpoint's separate file only if --quantization names its method.
    sidecars = subject.sidecars
    older = sidecars.get("quantize_config.json") or sidecars.get("quant_config.json")
    for known in registry.METHODS.values():
        if older and known.has_own_file and flag in known.vllm_names:
            return {"quant_method": known.name, **older}
    return {}


def _at_load(flag: str | None) -> Method:
    if flag is None:
        return Method()
    finding: Finding | None = None
    if flag in CHECKPOINT_ONLY or flag.startswith("modelopt"):
        message = f"--quantization {flag} reads a quantized checkpoint, and this config names none"
        fix = "Drop --quantization, or use sym_int4, which quantizes at load."
        finding = Finding("unknown-quantization", message, fix)
    elif not registry.is_quantized_at_load(flag) and flag not in FP8_AT_LOAD:
        finding = not_checked(f"--quantization {flag} is left to vLLM's own code")
    return Method(flag, at_load=True, finding=finding)
