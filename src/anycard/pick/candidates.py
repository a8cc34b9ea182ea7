"""One release of the catalogue, judged on some cards."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anycard.check import concessions, memory, speed, verdict
from anycard.check.concessions import TEXT_ONLY
from anycard.check.search import CPU_CONTEXT, USEFUL_CONTEXT, WANTED_CONTEXT
from anycard.check.settings import this_host_bytes
from anycard.check.verdict import Verdict
from anycard.checkpoint.config import Config
from anycard.hardware import catalog
from anycard.pick.catalogue import Release
from anycard.profile import options
from anycard.serve.up.sizing import CONTEXT, PIPELINE, SPLIT_CODES, TENSOR

SLOW_TOKENS_PER_S = 15
# A split also waits for the CPU in every layer, which its limit leaves out, so it needs more.
SLOW_SPLIT_TOKENS_PER_S = 25
# It ranks choices for a CPU, and is never shown as their speed.
USUAL_RAM_GB_PER_S = speed.USUAL_RAM_GB_PER_S
MOST_OF_RAM = 2 / 3  # The rest of a machine needs its memory too.
# On a card under this size, the engine's own reserve leaves too little for a long context.
SMALL_CARD_GIB = 11
FILLED_UP_TO_GIB = 32  # Above this, the best model need not be the largest that fits.


@dataclass(frozen=True)
class Choice:
    model: str  # The release's name on the hub.
    format: str
    uses: Sequence[str]  # Some of chat, coding and vision.
    best_for: Sequence[str]  # The uses for which it comes first.
    max_context: int
    decode_tokens_per_s: int | None  # The limit that memory bandwidth sets on one stream.
    weights_bytes_per_gpu: int
    download_bytes: int
    slow_kernels: bool  # Whether some layers run on a slow fallback.
    has_mtp: bool  # Whether `up` can draft with it, which the other figures leave out.
    needs: Mapping[str, str]  # The options that it needs, with no drafting.
    vllm_args: Mapping[str, options.Value]  # The options in `command`.
    command: str
    shapes: str  # "read" from the release's headers, or "reconstructed".
    seen_at: str
    evidence: str = verdict.EVIDENCE
    host_bytes: int = 0  # Its weights in the host's RAM.
    is_split: bool = False  # Whether some of those are experts, which the CPU computes.


@dataclass(frozen=True)
class Candidate:
    release: Release
    choice: Choice
    is_cramped: bool  # Its context is too short for real work, or it takes most of the host's RAM.
    is_short: bool  # Its context is shorter than we aim for.
    is_slow: bool
    wastes_card: bool  # Its weights fill less than half of a card that has room for more.
    given_up: int  # The dearest thing that was given up to make it fit, or 0.


def judged(
    release: Release,
    cards: Sequence[catalog.Gpu],
    host_bytes: int | None,
    *,
    keeps_tower: bool,
    name_cards: bool,
) -> Candidate | None:
    """None unless `check` says yes. With `name_cards`, the command has --card."""
    room = sum(memory.capacity(card, len(cards), host_bytes) for card in cards)
    if Config(release.config).experts and cards[0].arch.target != "cpu":
        room += host_bytes or this_host_bytes()
    if release.least_bytes > room:
        return None
    checkpoint = release.checkpoint()
    for split in _splits(len(cards)):
        args: dict[str, options.Value] = {**split, **({TEXT_ONLY: False} if keeps_tower else {})}
        found = verdict.judge(checkpoint, cards, args, host_bytes=host_bytes, suggests=False)
        if found.ok:
            command = _command(release.name, args, cards if name_cards else ())
            return _candidate(release, found, args, command)
        if found.findings[0].code not in SPLIT_CODES:
            break
    return None


def _splits(count: int) -> Iterator[dict[str, str]]:
    """Tensor parallel is the fastest, but the heads must divide among the cards."""
    yield {TENSOR: str(count)} if count > 1 else {}
    for stages in range(2, count + 1):
        if count % stages == 0:
            yield {TENSOR: str(count // stages), PIPELINE: str(stages)}


def _command(model: str, args: Mapping[str, options.Value], cards: Sequence[catalog.Gpu]) -> str:
    """It leaves the other options to `up`, which chooses them from the release's real headers."""
    words = ["anycard", "up", model]
    if ids := [card.id for card in cards]:  # One card stands for as many as the split needs.
        words += ["--card", ids[0] if len(set(ids)) == 1 else ",".join(ids)]
    for name, value in args.items():
        flag = "--gpus" if name == TENSOR else f"--{name}"
        words += [flag, value] if isinstance(value, str) else options.command_line(name, value)
    return shlex.join(words)


def _candidate(
    release: Release, found: Verdict, args: Mapping[str, options.Value], command: str
) -> Candidate:
    config, stages = Config(release.config), int(str(args.get(PIPELINE, 1)))
    limit = speed.tokens_per_s(found, config, stages)
    choice = Choice(
        model=release.name,
        format=release.format,
        uses=tuple(use for use in release.uses if use != "vision" or TEXT_ONLY not in found.needs),
        best_for=(),
        max_context=found.max_context,
        decode_tokens_per_s=round(limit) if limit else None,
        weights_bytes_per_gpu=found.weights_bytes_per_gpu,
        download_bytes=found.download_bytes,
        slow_kernels=any(finding.code == "slow-kernel" for finding in found.findings),
        has_mtp=found.has_mtp and not found.is_split,
        needs=dict(found.needs),
        vllm_args=args,
        command=command,
        shapes=release.shapes,
        seen_at=release.seen_at,
        host_bytes=found.host_bytes,
        is_split=found.is_split,
    )
    context = int(found.needs.get(CONTEXT, found.max_context))
    smallest = min(found.memory, key=lambda rank: rank.total)
    gib = smallest.card.memory or 0
    takes_ram = False
    if smallest.card.arch.target == "cpu":
        limit = speed.tokens_per_s(found, config, stages, USUAL_RAM_GB_PER_S)
        least = wanted = CPU_CONTEXT
        takes_ram = smallest.weights > MOST_OF_RAM * smallest.total
    else:
        least = USEFUL_CONTEXT
        wanted = USEFUL_CONTEXT if gib < SMALL_CARD_GIB else WANTED_CONTEXT
    is_one_large_card = len(found.memory) == 1 and gib >= SMALL_CARD_GIB
    half = min(gib, FILLED_UP_TO_GIB) * memory.GIB / 2
    slowest = SLOW_SPLIT_TOKENS_PER_S if found.is_split else SLOW_TOKENS_PER_S
    return Candidate(
        release=release,
        choice=choice,
        is_cramped=takes_ram or context < min(least, config.longest),
        is_short=context < min(wanted, config.longest),
        is_slow=choice.slow_kernels or (limit is not None and limit < slowest),
        wastes_card=is_one_large_card and found.weights_bytes_per_gpu < half,
        given_up=concessions.cost_of(found.concessions),
    )
