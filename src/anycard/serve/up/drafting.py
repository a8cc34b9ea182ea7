"""Turns on a checkpoint's own MTP layer, if the user left speculation open and there is room."""

import json
from collections.abc import Callable
from dataclasses import replace

from anycard.check.search import WANTED_CONTEXT
from anycard.check.verdict import Verdict
from anycard.findings import Finding
from anycard.plan import host_experts
from anycard.serve.up.sizing import PIPELINE, TENSOR, Args, Sized

OPTION = "speculative-config"
# Qwen's model cards draft two tokens. A third is accepted less often, and takes more recurrent state.
DRAFTED_TOKENS = 2
MTP = json.dumps({"method": "mtp", "num_speculative_tokens": DRAFTED_TOKENS})


def is_open(args: Args) -> bool:
    """vLLM also takes the option one key at a time, and as --spec-method and the like."""
    return not any(name.startswith((OPTION, "spec-")) for name in args)


def with_unused_mtp_noted(verdict: Verdict, args: Args) -> Verdict:
    """`check` judges a model without drafting, so it says why `up` may show other figures."""
    if not (is_open(args) and verdict.ok and verdict.has_mtp) or verdict.is_split:
        return verdict
    message = "this is without the checkpoint's MTP layer, which `up` turns on if there is room"
    note = Finding("mtp-off", message, f"To count it, add --{OPTION} '{MTP}'.", "note")
    return replace(verdict, findings=[*verdict.findings, note])


def with_mtp(size: Callable[[Args], Sized], args: Args) -> tuple[Sized, list[Finding]]:
    """`size` chooses the settings that some options leave open."""
    plain = size(args)
    if not (is_open(args) and plain.verdict.ok and plain.verdict.has_mtp):
        return plain, []
    if plain.verdict.is_split:
        return plain, _left_off("each drafted token would read more experts from the host's RAM")
    # The split is pinned, so that drafting never takes another card.
    split = {name: value for name, value in plain.added.items() if name in (TENSOR, PIPELINE)}
    # Nor may it push experts into the host's RAM, which would cost more than it gains.
    drafting = size({TENSOR: "1", host_experts.OPTION: "0", **args, **split, OPTION: MTP})
    if obstacle := _obstacle(plain, drafting):
        return plain, _left_off(obstacle)
    message = (
        f"the checkpoint's MTP layer is on. It drafts {DRAFTED_TOKENS} tokens a step, which the "
        "model verifies, so answers come sooner and are as good"
    )
    before, after = plain.verdict.context, drafting.verdict.context
    if after < before:
        message += f". The context is {after:,} tokens with it, and {before:,} without"
    note = Finding("mtp-on", message, "--no-speculation turns it off.", "note")
    return replace(drafting, added=split | {OPTION: MTP} | drafting.added), [note]


def _left_off(reason: str) -> list[Finding]:
    message = f"the checkpoint's MTP layer is left off, since {reason}"
    return [Finding("mtp-off", message, f"To try it, add --{OPTION} '{MTP}'.", "note")]


def _obstacle(plain: Sized, drafting: Sized) -> str | None:
    before, after = plain.verdict, drafting.verdict
    if not after.ok:
        return f"with it, {after.findings[0].message}"
    if after.max_context < min(before.max_context, before.context, WANTED_CONTEXT):
        return f"it would cut the context to {after.max_context:,} tokens"
    kinds = [{one.kind for one in verdict.concessions} for verdict in (before, after)]
    if "tower" in kinds[1] - kinds[0]:
        return "it would leave no room for the vision tower"
    return None
