"""Says what the search for settings gave up, and what the user could still trade for context."""

from collections.abc import Callable

from anycard.check import concessions, needs, search
from anycard.check.search import Outcome
from anycard.check.settings import Args
from anycard.checkpoint.config import Config
from anycard.findings import Finding
from anycard.plan import host_experts

CHOSEN = "settings-chosen"
CACHE_DTYPE = "kv-cache-dtype"
KEEP = {
    "tower": "To keep images, with a shorter context, give --no-language-model-only.",
    "images": "To keep large images, with a shorter context, give --mm-processor-kwargs '{}'.",
    "embedding": "To keep it on the card, give --cpu-offload-gb 0.",
    "experts": "The model does not fit otherwise. To forbid this, give --host-experts 0.",
    "streaming": "The card has no room for the buffers. A larger card or a smaller model has.",
}
# What an FP8 cache can win back, the most valuable first.
REGAINED = {
    "experts": "keep every expert on the card",
    "tower": "still take images",
    "embedding": "keep the embedding table on the card",
    "images": "keep images at full size",
}


def advice_on(
    outcome: Outcome,
    config: Config,
    args: Args,
    settle: Callable[[Args], Outcome],
    split: Callable[[], Outcome | None] = lambda: None,
) -> list[Finding]:
    """`args` are the user's own options, and `settle` searches again with others.

    `split` searches again with experts in the host's RAM.
    """
    if not outcome.context or outcome.is_refused:
        return []
    found = costs_of(outcome)
    wanted = search.aim(config, outcome.settings, outcome.target)
    if outcome.context < min(wanted, search.USEFUL_CONTEXT):
        message = (
            f"{outcome.context:,} tokens hold a short chat, but too little for a coding agent, "
            "a long document or a model that reasons at length"
        )
        fix = "Use a smaller model; `anycard pick` lists those that fit well."
        found.append(Finding("short-context", message, fix, "warning"))
        if not outcome.is_split and host_experts.OPTION not in args:
            found += _split_offer(split(), min(wanted, search.USEFUL_CONTEXT))
    loses_detail = any(one.kind in ("images", "tower") for one in outcome.concessions)
    is_wanting = outcome.context < wanted or loses_detail
    if (is_wanting or outcome.is_split) and outcome.settings.text(CACHE_DTYPE) == "auto":
        with_fp8 = settle({**args, CACHE_DTYPE: "fp8"})
        # A split that reaches the aim would only move a few experts fewer.
        if outcome.context < wanted or not with_fp8.is_split:
            found += _fp8_offer(outcome, with_fp8)
    return found


def costs_of(outcome: Outcome) -> list[Finding]:
    return [_cost(one) for one in outcome.concessions]


def _split_offer(split: Outcome | None, useful: int) -> list[Finding]:
    if split is None or split.context < useful:
        return []
    message = f"with some experts in the host's RAM it would hold {split.fit.longest:,} tokens"
    fix = f"To accept slower answers for that, add --host-experts {split.settings.host_experts}."
    return [Finding("split-offered", message, fix, "note")]


def _cost(chosen: concessions.Concession) -> Finding:
    message = f"with {needs.as_words(chosen.options)}, {chosen.cost}"
    fix = KEEP.get(chosen.kind, "This makes room for the context. To overrule it, give a value.")
    return Finding(
        CHOSEN, message, fix, "warning" if chosen.kind in ("tower", "streaming") else "note"
    )


def _fp8_offer(outcome: Outcome, with_fp8: Outcome) -> list[Finding]:
    """An FP8 cache rounds every key and value, so we never choose it for the user."""
    if not with_fp8.fit.ok:
        return []
    before, after = ({one.kind for one in each.concessions} for each in (outcome, with_fp8))
    regained = next((REGAINED[kind] for kind in REGAINED if kind in before - after), None)
    tokens, is_longer = f"{with_fp8.fit.longest:,} tokens", with_fp8.context > outcome.context
    if "tower" in after - before:
        gain = f"hold {tokens} of text alone" if is_longer else None
    elif regained:
        gain = f"{regained}, and hold {tokens}"
    else:
        gain = f"hold {tokens}" if is_longer else None
    if not gain:
        return []
    message = f"with an FP8 cache it would {gain}, at some cost to accuracy on long prompts"
    return [Finding("lossy-option", message, "To accept that, add --kv-cache-dtype fp8.", "note")]
