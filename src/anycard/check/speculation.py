"""Speculative decoding: finds the drafter that the options ask for, and whether it can run."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from anycard.check import analysis, draft_options, drafter
from anycard.check.analysis import Analysis
from anycard.check.draft_options import OPTION, Request
from anycard.check.drafter import Drafter
from anycard.check.layer_index import DRAFT_KEYS, LayerIndex
from anycard.check.settings import Args, Settings
from anycard.checkpoint import pinned, reader
from anycard.checkpoint.config import Config, section
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding

WITHOUT_A_MODEL = ("ngram", "ngram_gpu", "suffix")
HEADS = ("eagle", "eagle3", "dflash")  # Small drafters that read their target's hidden states.
COUNTED = (*WITHOUT_A_MODEL, *HEADS, "mtp", "draft_model")
# vLLM has an MTP class for each of these model types, and we know what it loads.
MTP_TYPES = (
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    *("deepseek_v3", "glm4_moe", "glm4_moe_lite", "nemotron_h"),
)
MTP_ASSISTANTS = ("gemma4_assistant",)  # MTP layers that are released as a model of their own.
USE_NGRAM = 'Use a release that has them, or "method": "ngram", which needs no weights.'


@dataclass(frozen=True)
class Speculation:
    method: str = ""  # Empty if nothing is drafted.
    tokens: int = 0
    drafter: Drafter | None = None
    findings: tuple[Finding, ...] = ()
    ranks: int | None = None  # The drafter's tensor-parallel size, if it is given.
    longest: int | None = None  # vLLM cuts the context to this, which is the drafter's own.

    @property
    def download_bytes(self) -> int:
        return self.drafter.download_bytes if self.drafter else 0

    def applied(self, study: Analysis, settings: Settings) -> tuple[Analysis, Settings]:
        """The model and the settings as vLLM runs them beside this drafter."""
        settings = replace(settings, draft_tokens=self.tokens)
        if self.longest is None:
            return study, settings
        config = copy.copy(study.config)
        config.longest = self.longest
        length = settings.length and min(settings.length, self.longest)
        return replace(study, config=config), replace(settings, length=length)


# A search judges one analysis many times, and a drafter's headers may be on the hub.
_known: WeakKeyDictionary[LayerIndex, dict[Request, Speculation]] = WeakKeyDictionary()


def has_mtp(study: Analysis) -> bool:
    """Whether the checkpoint stores an MTP layer that vLLM can draft with."""
    is_gguf = study.checkpoint is not None and study.checkpoint.is_gguf
    is_known = study.config.model_type in MTP_TYPES and not is_gguf
    return is_known and bool(drafter.mtp_entries(study.inventory))


def of(study: Analysis, args: Args) -> Speculation:
    request = draft_options.read(args)
    if request is None:
        return Speculation()
    known = _known.setdefault(study.inventory, {})
    if request not in known:
        found = _resolve(study, request)
        uncounted = (not_checked(f"what '{key}' changes in drafting") for key in request.uncounted)
        known[request] = replace(found, findings=(*found.findings, *uncounted), ranks=request.ranks)
    return known[request]


def _resolve(study: Analysis, request: Request) -> Speculation:
    method = request.method
    if method and method not in COUNTED:
        return Speculation(findings=(not_checked(f"the memory that {method} drafting takes"),))
    if method in WITHOUT_A_MODEL:
        return Speculation(method, _tokens(request))
    own_name = study.checkpoint.name if study.checkpoint else None
    if method == "mtp" and request.model in (None, own_name) and not request.subfolder:
        return _mtp(study, request)
    if request.model is None:
        return _in_subfolder(study, request)
    return _separate(study, request, request.model, request.revision)


def _tokens(request: Request, default: int = 0) -> int:
    if tokens := request.tokens or default:
        return tokens
    cause = f"--{OPTION} does not say how many tokens to draft"
    raise AnycardError(cause, 'Add "num_speculative_tokens": 3 to it.')


def _refused(message: str, fix: str, code: str = "bad-option") -> Speculation:
    return Speculation(findings=(Finding(code, message, fix),))


def _mtp(study: Analysis, request: Request) -> Speculation:
    config, entries = study.config, drafter.mtp_entries(study.inventory)
    if study.checkpoint and study.checkpoint.is_gguf:
        return _refused("MTP layers are not loaded from GGUF files", 'Use "method": "ngram".')
    if not entries:
        return _refused(
            "MTP drafting is asked for, and the checkpoint has no MTP layers", USE_NGRAM
        )
    if not has_mtp(study):
        what = f"whether vLLM drafts with the MTP layers of {config.model_type}"
        return Speculation(findings=(not_checked(what),))
    layers = config.number(*DRAFT_KEYS)
    tokens = _tokens(request, layers)
    if 0 < layers < tokens and tokens % layers:
        message = f"{tokens} drafted tokens are no multiple of the {layers} MTP layers"
        return _refused(message, f"Set num_speculative_tokens to {layers}.")
    return Speculation("mtp", tokens, Drafter("mtp", config, entries, 0, request.cache_dtype))


def _in_subfolder(study: Analysis, request: Request) -> Speculation:
    """With no model, vLLM looks in the target's subfolder that is named after the method."""
    target, subfolder = study.checkpoint, request.subfolder or request.method or "draft_model"
    if target and target.folder and (target.folder / subfolder / "config.json").is_file():
        return _separate(study, request, str(target.folder / subfolder), None)
    if target and f"{subfolder}/config.json" in target.files:
        return Speculation(findings=(not_checked(f"the drafter in the subfolder {subfolder}"),))
    cause = f"--{OPTION} names no drafter, and the model has none in a subfolder '{subfolder}'"
    raise AnycardError(cause, 'Give the drafter as "model", or use the method mtp or ngram.')


def _load(name: str, revision: str | None) -> tuple[Checkpoint, Config]:
    try:
        found = reader.load(name, revision)
        return found, Config(_flattened(found.config))
    except AnycardError as error:
        # Without its code, since a fault of the drafter's is no verdict on the target.
        raise AnycardError(f"the drafter cannot be read: {error.cause}", error.fix) from None


def _separate(study: Analysis, request: Request, name: str, revision: str | None) -> Speculation:
    found, config = _load(name, revision)
    method = request.method or _detected(found, config)
    is_assistant = config.model_type in MTP_ASSISTANTS
    if method not in COUNTED or not found.headers or found.is_gguf:
        return Speculation(findings=(not_checked(f"the size of the drafter {found.name}"),))
    own = analysis.of(found, config, request.quantization)
    if method == "mtp" and not is_assistant:
        inner = _mtp(own, request)
        files = inner.drafter and replace(inner.drafter, download_bytes=found.download_bytes)
        return replace(inner, drafter=files)
    entries = drafter.own_entries(own.inventory)
    model = Drafter(method, config, entries, found.download_bytes, request.cache_dtype)
    findings = list(_mismatches(model, study.config))
    # A head has only some of a model's layers, so only a whole model is tested for completeness.
    faults = own.findings if method == "draft_model" else filter(None, [own.method.finding])
    errors = (fault for fault in faults if fault.severity == "error")
    findings += (replace(fault, message=f"{fault.message} (in the drafter)") for fault in errors)
    blocks = (block for layer in own.inventory.blocks.values() for block in layer.values())
    if any(block.is_recurrent for block in blocks):
        findings.append(not_checked("the recurrent state of a drafter"))
    longest = min(config.longest, request.length or config.longest)
    is_cut = method == "draft_model" and longest < study.config.longest
    if is_cut:
        message = f"the drafter ends at {longest:,} tokens, so vLLM cuts the context to that"
        fix = "For a longer context, use another drafter."
        findings.append(Finding("context-too-long", message, fix, "warning"))
    tokens = _tokens(request, default=1 if is_assistant else 0)
    return Speculation(method, tokens, model, tuple(findings), longest=longest if is_cut else None)


def _flattened(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `speculators` library keeps a head's sizes in a section of their own."""
    return {**config, **section(config, "transformer_layer_config")}


def _detected(found: Checkpoint, config: Config) -> str:
    """vLLM goes by the drafter's class, and then by its name."""
    if config.model_type in MTP_ASSISTANTS:
        return "mtp"
    declared = f"{found.config.get('speculators_model_type')} {config.architectures}".lower()
    for method in ("eagle3", "dspark", "dflash", "eagle"):
        if method in declared:
            return method
    for method in ("eagle-", "eagle3", "dflash", "dspark"):
        if method in found.name.lower():
            return method.removesuffix("-")
    return "draft_model"


def _mismatches(model: Drafter, target: Config) -> Iterator[Finding]:
    own, fix = model.config, "Use a drafter that was made for this model."
    if model.method == "draft_model":
        if own.vocabulary != target.vocabulary:
            sizes = f"{own.vocabulary:,} tokens, and the model's has {target.vocabulary:,}"
            yield Finding("config-mismatch", f"the drafter's vocabulary has {sizes}", fix)
        elif not any(name in pinned.table("architectures") for name in own.architectures):
            yield not_checked("vLLM does not list the drafter's architecture")
    elif not model.input_width:
        message = f"the drafter is no {model.method} head: no layer of it takes hidden states"
        yield Finding("config-mismatch", message, 'For a whole model, use "method": "draft_model".')
    else:
        reads = own.whole.get("backbone_hidden_size") or own.number("target_hidden_size")
        if (reads or own.hidden) != target.hidden:
            sizes = f"{reads or own.hidden}, and the model's is {target.hidden}"
            yield Finding("config-mismatch", f"the drafter reads a hidden size of {sizes}", fix)
