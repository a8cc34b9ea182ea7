"""What the engine refuses of speculative decoding, by the model, the target and the options."""

from collections.abc import Iterator

from anycard.check.analysis import Analysis
from anycard.check.settings import Settings
from anycard.check.speculation import HEADS, WITHOUT_A_MODEL, Speculation
from anycard.check.weights import class_of
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.findings import Finding
from anycard.profile import cpu_drafting

READ_INNER_LAYERS = ("eagle3", "dflash")
# In a pipeline, a drafter needs the embedding on the last stage, and some need the states of inner
# layers too. The transformers backend gives both, and so do these of vLLM's own classes.
RELAY_INNER_LAYERS = ("mistral", "qwen3", "gpt_oss")
LEND_ONLY_EMBEDDING = ("qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h")
# A config has one of these if its recurrent layers can undo a rejected token. Mamba 1 cannot.
ROLLING_BACK = ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads", "conv_L_cache")


def findings(
    drafting: Speculation, study: Analysis, settings: Settings, target: str
) -> Iterator[Finding]:
    yield from drafting.findings
    if not drafting.method:
        return
    config, method = study.config, drafting.method
    blocks = (block for layer in study.inventory.blocks.values() for block in layer.values())
    is_recurrent = any(block.is_recurrent for block in blocks)
    if target == "cpu":
        yield from _on_cpu(method, config, settings, is_recurrent)
    elif is_recurrent and not config.number(*ROLLING_BACK):
        yield not_checked(f"whether the recurrent layers of {config.text_type} can draft")
    if method in READ_INNER_LAYERS and not class_of(config).get("eagle3", True):
        message = (
            f"{method} reads the model's inner layers, which vLLM's class for it does not show"
        )
        yield Finding("unsupported-architecture", message, 'Use "method": "ngram".')
    if settings.stages > 1 and method not in WITHOUT_A_MODEL:
        yield from _in_stages(method, config)
    lookahead = drafting.tokens + 1 if method == "dflash" else drafting.tokens
    if drafting.drafter and settings.batch_tokens <= lookahead:
        message = (
            f"a step of {settings.batch_tokens} tokens has no room for {lookahead} drafted ones"
        )
        yield Finding("bad-option", message, "Raise --max-num-batched-tokens, or draft fewer.")
    if drafting.drafter:
        yield from _of_split(drafting.drafter.config, drafting.ranks, settings.tensor_ranks)


def _on_cpu(
    method: str, config: Config, settings: Settings, is_recurrent: bool
) -> Iterator[Finding]:
    if method not in cpu_drafting.METHODS:
        fix = f"Use one of {', '.join(cpu_drafting.METHODS)}."
        yield Finding("bad-option", f"the CPU does not draft by the method {method}", fix)
    elif settings.stages > 1 or settings.replicas > 1:
        message = "the CPU does not draft with pipeline stages or replicas"
        yield Finding("bad-option", message, "Drop either.")
    elif is_recurrent and not config.number(cpu_drafting.GATED_DELTA_NET_KEY):
        message = f"on the CPU, the recurrent layers of {config.text_type} cannot undo a draft"
        yield Finding("bad-option", message, "Drop --speculative-config.")


def _in_stages(method: str, config: Config) -> Iterator[Finding]:
    relays = class_of(config).get("in_transformers") or config.text_type in RELAY_INNER_LAYERS
    lends = relays or config.text_type in LEND_ONLY_EMBEDDING
    if not lends or method not in (*HEADS, "mtp"):
        yield not_checked(f"whether {method} drafts for {config.text_type} in pipeline stages")
    elif method in READ_INNER_LAYERS and not relays:
        message = f"vLLM cannot run {method} for {config.text_type} in pipeline stages"
        yield Finding("bad-option", message, "Use --gpus instead of the stages.")


def _of_split(own: Config, asked: int | None, ranks: int) -> Iterator[Finding]:
    if asked not in (None, 1, ranks):
        message = f"draft_tensor_parallel_size is {asked}, and vLLM takes only 1 or the model's own"
        yield Finding("bad-option", message, "Drop it.")
    elif asked not in (None, ranks):
        yield not_checked("how a drafter is held by only one of the ranks")
    elif own.heads % ranks or (not own.latent and own.kv_heads % ranks and ranks % own.kv_heads):
        message = f"{ranks} ranks do not divide the drafter's attention heads"
        yield Finding("tp-vs-heads", message, "Use another tensor-parallel size.")
