"""Fits vLLM's options to a GGUF model, which it is given as a folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.logger import init_logger

from anycard.checkpoint.gguf import model, naming, tokenizer
from anycard.checkpoint.gguf.model import GgufModel
from anycard.checkpoint.storage import Folder
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard_engine.checkpoint import gguf_folder

logger = init_logger("vllm.anycard")
GGUF = "gguf"
# With all of these we read the file. With "dummy", vLLM reads no weights.
LOAD_FORMATS = (GGUF, "auto", "hf", "safetensors", "fastsafetensors", "instanttensor")


def settle(args: Any) -> GgufModel | None:
    """If `args.model` is GGUF, points it at a folder and returns the model."""
    named = str(args.model)
    if gguf_folder.is_ours(named):
        return gguf_folder.read(named)
    find = naming.evident if envs.VLLM_USE_MODELSCOPE else naming.find  # That one asks the hub.
    if not (source := find(named, args.revision, args.download_dir, logger.info)):
        return None
    _report(source.findings)
    _settle_formats(args)
    _refuse_own_draft(args)
    file = naming.fetch(source, args.download_dir)
    found = model.read(Folder(file.parent), file.name)
    if args.tokenizer == named or _is_same_file(args.tokenizer, file):
        args.tokenizer = None
    needs_tokenizer = not (args.tokenizer or args.skip_tokenizer_init)
    args.model = str(_folder(file, found, needs_tokenizer))
    args.served_model_name = args.served_model_name or [named]
    return found


def refuse_as_draft(args: Any) -> None:
    """vLLM builds a draft model's layers under other names, which the lowering does not find."""
    named = args.spec_model or (args.speculative_config or {}).get("model")
    if isinstance(named, str) and naming.is_evident(named):
        cause = f"the draft model {named} is GGUF, which this engine loads only as the main model"
        raise AnycardError(cause, "Name the draft model's safetensors release.")


def _folder(file: Path, found: GgufModel, needs_tokenizer: bool) -> Path:
    findings = tokenizer.findings(found.header.metadata)
    if needs_tokenizer:
        _report(findings)
    is_faulty = any(finding.severity == "error" for finding in findings)
    side_files = {} if is_faulty else tokenizer.files(found.header.metadata)
    return gguf_folder.make(file.parent, found, side_files)


def _is_same_file(name: str | None, file: Path) -> bool:
    with suppress(OSError, ValueError):
        return bool(name and file.samefile(name))
    return False


def _report(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.severity == "error":
            raise AnycardError(finding.message, finding.fix, finding.code)
    for finding in findings:
        logger.warning_once("%s. %s", finding.message, finding.fix)


def _settle_formats(args: Any) -> None:
    """Launch commands for the vLLMs that read GGUF themselves name it in these options."""
    if args.load_format in LOAD_FORMATS:
        args.load_format = "auto"
    elif args.load_format != "dummy":
        cause = f"--load-format {args.load_format} cannot read a GGUF file"
        raise AnycardError(cause, "Leave that option out.")
    if args.quantization == GGUF:  # The config names it, unless the file has nothing quantized.
        args.quantization = None
    if args.hf_config_path:
        logger.warning_once("--hf-config-path is not used: a GGUF file has its own config.")
    args.config_format, args.hf_config_path = "hf", None
    if args.tokenizer_mode == "mistral" and not args.tokenizer:
        raise AnycardError(
            "--tokenizer-mode mistral needs Mistral's own files, which a GGUF file does not hold",
            "Leave that option out, or name the base model with --tokenizer.",
        )


def _refuse_own_draft(args: Any) -> None:
    options = args.speculative_config or {}
    method = str(args.spec_method or options.get("method"))
    if method.endswith("mtp") and not (args.spec_model or options.get("model")):
        raise AnycardError(
            "the layers that predict further tokens (MTP) are not loaded from a GGUF file",
            "Use another speculative method, such as ngram, or the model's safetensors release.",
        )
