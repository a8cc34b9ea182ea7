"""The choices as a few lines of plain text."""

from collections.abc import Sequence

from anycard.check.search import CPU_CONTEXT
from anycard.check.speed import USUAL_RAM_GB_PER_S
from anycard.hardware import catalog
from anycard.pick.candidates import Choice
from anycard.pick.ranking import Picks

PREDICTED = "All this is predicted, and the order is a judgement, not a benchmark."
SPEEDS = "A speed is the limit that memory bandwidth sets for one user, with no speculation."
MTP = "`up` speculates where it can, which may shorten the context; --no-speculation keeps it."
SPLIT = (
    "With experts in RAM, the CPU computes those, and the limit takes the RAM to read "
    f"{USUAL_RAM_GB_PER_S} GB/s."
)
ON_CPU = f"On a CPU, `up` sets a context of {CPU_CONTEXT:,} tokens unless you give --max-model-len."


def render(picks: Picks, use: str | None = None) -> str:
    if not picks.choices:
        wanted = f" for {use}" if use else ""
        return (
            f"Nothing in the catalogue{wanted} fits {cards_text(picks.cards)}.\n"
            "Try a small GGUF model with `anycard check org/name-GGUF`."
        )
    parts = [f"On {cards_text(picks.cards)}:"]
    for choice in picks.choices:
        parts.append(f"{title(choice)}\n  {facts(choice)}\n  {choice.command}")
    notes = [PREDICTED]
    is_cpu = picks.cards[0].arch.target == "cpu"
    if is_cpu:
        notes.append(ON_CPU)
    elif any(choice.decode_tokens_per_s for choice in picks.choices):
        notes.append(SPEEDS)
    if any(choice.is_split for choice in picks.choices):
        notes.append(SPLIT)
    if not is_cpu and any(choice.has_mtp for choice in picks.choices):
        notes.append(MTP)
    return "\n\n".join([*parts, "\n".join(notes)])


def cards_text(cards: Sequence[catalog.Gpu]) -> str:
    text = catalog.names_of(cards)
    return "the CPU" if text == "CPU" else text


def title(choice: Choice) -> str:
    if not choice.best_for:
        return f"Also for {_listed(choice.uses)}: {choice.model}"
    return f"Best for {_listed(choice.best_for)}: {choice.model}"


def facts(choice: Choice) -> str:
    parts = [
        choice.format,
        f"{choice.download_bytes / 1e9:.1f} GB to download",
        f"up to {choice.max_context:,} tokens of context",
    ]
    if choice.slow_kernels:
        parts.append("slow, with no tuned kernel here")
    elif choice.decode_tokens_per_s:
        parts.append(f"at most {choice.decode_tokens_per_s:,} tokens/s")
    if choice.is_split:
        parts.append(f"with experts in RAM ({choice.host_bytes / (1 << 30):.0f} GiB)")
    return ", ".join(parts)


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
