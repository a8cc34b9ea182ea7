"""What --speculative-config and its short flags ask for, in any of their spellings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from anycard.check import settings
from anycard.check.settings import Args
from anycard.checkpoint import pinned
from anycard.errors import AnycardError, suggest

OPTION = "speculative-config"
SHORT_FLAGS = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
}
ADAPTIVE = "enable_adaptive_verification"
MAX_TOKENS = 1 << 16
SUFFIX_TOKENS = 8  # vLLM's default for that method. Only MTP has another.
# These change what the drafter holds, in ways that we do not count.
UNCOUNTED_KEYS = (
    "draft_decode_context_parallel_size",
    "draft_lm_head_quantization",
    "draft_load_config",
    "moe_backend",
    "prefill_context_kv_only",
)


@dataclass(frozen=True)
class Request:
    method: str | None  # None if the drafter's checkpoint is to tell.
    tokens: int | None  # How many tokens are drafted in a step.
    model: str | None = None
    subfolder: str | None = None  # Of the target's checkpoint.
    revision: str | None = None
    quantization: str | None = None
    cache_dtype: str | None = None
    ranks: int | None = None
    length: int | None = None
    uncounted: tuple[str, ...] = ()
    is_adaptive: bool = False  # Whether vLLM's adaptive verification is on.


def read(args: Args) -> Request | None:
    """None if the options ask for no drafting. What vLLM's parser would refuse is an error."""
    given = {key.replace("-", "_"): value for key, value in settings.document(args, OPTION).items()}
    for flag, key in SHORT_FLAGS.items():
        if args.get(flag, "None") == "None":
            continue
        if key in given:
            raise AnycardError(f"--{flag} and --{OPTION} both give '{key}'", "Drop one of them.")
        given[key] = args[flag]
    if not given and args.get(OPTION, "None") == "None":
        return None
    known = pinned.table("speculation")["keys"]
    if stray := next((key for key in given if key not in known), None):
        others = [key for key in known if key != "tensor_parallel_size"]
        raise AnycardError(f"--{OPTION} has no key '{stray}'", suggest(stray, others, "Remove it."))
    if given.get("tensor_parallel_size") is not None:
        cause = f"--{OPTION} does not take 'tensor_parallel_size'"
        raise AnycardError(cause, "Call it 'draft_tensor_parallel_size'.")
    shortest, longest = _count(given, "prompt_lookup_min"), _count(given, "prompt_lookup_max")
    if shortest and longest and shortest > longest:
        cause = f"--{OPTION} has a prompt_lookup_min above its prompt_lookup_max"
        raise AnycardError(cause, "Lower the first, or raise the second.")
    model, subfolder = _text(given, "model"), _text(given, "subfolder")
    if model and subfolder:
        raise AnycardError(f"--{OPTION} has both a model and a subfolder", "Drop one of them.")
    method = _method(_text(given, "method"), model)
    tokens = _count(given, "num_speculative_tokens", MAX_TOKENS)
    return Request(
        method=method,
        tokens=tokens or (SUFFIX_TOKENS if method == "suffix" else None),
        model=model,
        subfolder=subfolder,
        revision=_text(given, "revision"),
        quantization=_text(given, "quantization"),
        cache_dtype=_text(given, "kv_cache_dtype"),
        ranks=_count(given, "draft_tensor_parallel_size"),
        length=_count(given, "max_model_len"),
        uncounted=tuple(key for key in UNCOUNTED_KEYS if given.get(key)),
        # With the second, there are no drafts to verify, and vLLM turns the first off.
        is_adaptive=_is_on(given, ADAPTIVE) and not _is_on(given, "prefill_context_kv_only"),
    )


def _method(name: str | None, model: str | None) -> str | None:
    if name is None:
        return "ngram" if model in ("ngram", "[ngram]") else None
    methods = pinned.table("speculation")["methods"]
    if name not in methods:
        fix = suggest(name.lower(), methods, "Use mtp, ngram, eagle3, dflash or draft_model.")
        raise AnycardError(f"vLLM has no speculative method '{name}'", fix)
    return "mtp" if name.endswith("_mtp") else name


def _is_on(given: Mapping[str, Any], key: str) -> bool:
    """These are the spellings that pydantic, which reads vLLM's config, takes for true."""
    return str(given.get(key)).lower() in ("true", "t", "yes", "y", "on", "1")


def _text(given: Mapping[str, Any], key: str) -> str | None:
    value = given.get(key)
    if value is not None and not (isinstance(value, str) and value):
        raise _bad(key, value, "Give it a name, in quotes.")
    return value


def _count(given: Mapping[str, Any], key: str, most: int = 1 << 40) -> int | None:
    value = given.get(key)
    if value is None:
        return None
    text = str(value).replace("_", "").removeprefix("+").removesuffix(".0")
    if not (text.isdecimal() and len(text) < 19 and 0 < int(text) <= most):
        raise _bad(key, value, f"Give it a whole number from 1 to {most:,}.")
    return int(text)


def _bad(key: str, value: object, fix: str) -> AnycardError:
    return AnycardError(f"--{OPTION} cannot give '{key}' as {json.dumps(value)[:60]}", fix)
