"""Reads a checkpoint with the code of `anycard check`, before vLLM reads any of it."""

import json
import os
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from anycard.check import analysis, images, settings, towers
from anycard.checkpoint import headers, hub, reader, shards, storage
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import NotChecked, Unreadable
from anycard.checkpoint.gguf import naming
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard_engine.checkpoint import clean_folder, gguf_folder, gguf_options

logger = init_logger("vllm.anycard")
SWITCH = "ANYCARD_CHECKPOINT_CHECK"
# The other load formats have files of their own, or none.
LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor")
# The errors of `check` that we refuse here, since vLLM might load such a checkpoint without
# complaint. vLLM reports the other errors clearly by itself.
REFUSED_CODES = ("bad-shard", "config-mismatch")


def is_strict() -> bool:
    """A user can overrule the checks that might mistake an odd checkpoint for a damaged one."""
    return os.environ.get(SWITCH) != "0"


def settle(args: Any) -> None:
    """Refuses a damaged checkpoint, or changes `args` so that vLLM loads the files that we read.

    Our patch calls this with vLLM's EngineArgs.
    """
    named = str(args.model)
    gguf_options.refuse_as_draft(args)
    if gguf := gguf_options.settle(args):
        _judge(Checkpoint(named, gguf.config, gguf.headers, warnings=gguf.warnings), args)
        return
    if not _is_ours_to_read(args):
        return
    place, args.revision = storage.locate(named, args.revision)
    found = _read(place, args.revision)
    if found is None:
        return
    _judge(found, args)
    if _must_pass_over_mistrals_copy(found):
        args.load_format = "hf" if args.load_format == "auto" else args.load_format
        args.config_format = "hf" if args.config_format == "auto" else args.config_format
    if isinstance(place, Path):
        place = clean_folder.of(place, found.stale)
    if Path(place) != Path(named):
        args.served_model_name = args.served_model_name or [named]
        args.model = str(place)


def finds_by_itself(name: str) -> bool:
    """Whether `name` means a GGUF model. Offline, our patch then keeps vLLM from looking it up."""
    return naming.is_evident(str(name))


def tensors_of(model: str, revision: str | None) -> headers.Headers:
    """Empty if the model has no safetensors files, or if they cannot be reached."""
    if gguf_folder.is_ours(model):
        return gguf_folder.read(model).headers
    if Path(model).is_dir():
        return shards.read_folder(Path(model))
    found = _read(model, revision)
    return found.headers if found else {}


def _judge(found: Checkpoint, args: Any) -> None:
    for finding in _errors(found, args):  # Only the first is reported.
        raise AnycardError(finding.message, finding.fix)
    for warning in found.warnings:
        logger.warning_once("%s. %s", warning.message, warning.fix)


def _is_ours_to_read(args: Any) -> bool:
    """False if vLLM will get the weights or the config from somewhere that `check` cannot read."""
    named = str(args.model)
    is_in_a_bucket = "://" in named and not storage.HUB_URL.match(named)
    is_elsewhere = is_in_a_bucket or envs.VLLM_USE_MODELSCOPE or args.model_weights
    has_own_config = args.hf_config_path or args.config_format not in ("auto", "hf")
    return args.load_format in LOAD_FORMATS and not (is_elsewhere or has_own_config)


def _read(place: Path | str, revision: str | None) -> Checkpoint | None:
    if isinstance(place, Path):
        return reader.load(str(place))
    return _read_from_hub(place, revision)


@cache
def _read_from_hub(model: str, revision: str | None) -> Checkpoint | None:
    try:
        return reader.load(model, revision)
    except Unreadable as problem:
        if problem.code in hub.CODES:
            return None  # vLLM may have a token or a download folder of its own.
        raise


def _errors(found: Checkpoint, args: Any) -> Iterator[Finding]:
    has_own_tokenizer = args.skip_tokenizer_init or args.tokenizer not in (None, args.model)
    yield from (f for f in found.faults if f.code != "tokenizer-missing" or not has_own_tokenizer)
    overrides = args.hf_overrides or {}
    if not is_strict() or not isinstance(overrides, Mapping):
        return
    config = Config(_overridden(found.config, overrides))
    pools = args.runner == "pooling" or args.convert not in ("auto", "none")
    studied = analysis.of(found, config, args.quantization, pools=pools)
    # Quantized tensors under a config that names no format would load as if they were 16-bit.
    codes = REFUSED_CODES if studied.method.name else (*REFUSED_CODES, "unknown-quantization")
    for finding in studied.findings:
        if (
            finding.severity == "error"
            and finding.code in codes
            and not isinstance(finding, NotChecked)
        ):
            yield finding
    # vLLM does not notice every matrix of a tower that it has left unfilled.
    yield from towers.findings(studied, _modality_settings(args))


def _modality_settings(args: Any) -> settings.Settings:
    """The options that say which towers vLLM builds, as `check` takes them."""
    limits = json.dumps(args.limit_mm_per_prompt or {}, default=vars)
    given: settings.Args = {
        "language-model-only": bool(args.language_model_only),
        images.LIMITS: limits,
    }
    return settings.read(given, [catalog.gpu_named("cpu")])


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """As in vLLM, an override of an inner config changes only the keys that it gives."""
    merged = {**config, **overrides}
    for key, value in overrides.items():
        if key != "quantization_config" and key.endswith("_config"):
            inner = config.get(key)
            if isinstance(inner, dict) and isinstance(value, dict):
                merged[key] = inner | value
    return merged


def _must_pass_over_mistrals_copy(found: Checkpoint) -> bool:
    """vLLM prefers Mistral's own files. Beside quantized shards, those are the 16-bit original."""
    has_copy = any(
        name.startswith(shards.MISTRAL_PREFIX) for name in shards.candidates(found.files)
    )
    if not (has_copy and found.shards):
        return False
    if "params.json" not in found.files:
        return True
    return "quantization_config" in found.config and not _mentions_quantization(found)


def _mentions_quantization(found: Checkpoint) -> bool:
    """Whether params.json, the config of Mistral's own files, says that those are quantized too."""
    folder = storage.Folder(found.folder) if found.folder else None
    source = folder or storage.Repository(found.name, found.revision)
    return b"quantization" in source.read("params.json", 0, 1 << 20)[0]
