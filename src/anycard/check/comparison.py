"""Several models' verdicts side by side."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from anycard import tables
from anycard.check import needs, summary
from anycard.check.memory import GIB
from anycard.check.verdict import EVIDENCE, Verdict
from anycard.errors import AnycardError
from anycard.hardware import catalog

HEADS = ("model", "runs", "mostly", "kernel", "weights", "context", "download")
DRAWBACKS = {
    "slow-kernel": "some layers run on a slow fallback",
    "short-context": "its context is too short for more than a brief chat",
}


def render(results: Sequence[tuple[str, Verdict | AnycardError]]) -> str:
    """Each result is a model's name with its verdict, or with the reason that it has none."""
    parts = [tables.columns(HEADS, [_row(name, result) for name, result in results])]
    remarks = [f"{name}: {text}" for name, result in results if (text := _remark(result))]
    parts.append("\n".join(map(_wrapped, remarks)))
    judged = (result for _, result in results if isinstance(result, Verdict) and result.memory)
    # Profiles may name different cards.
    cards = dict.fromkeys(catalog.names_of(rank.card for rank in one.memory) for one in judged)
    if cards:
        places = ", or for ".join(cards)
        parts.append(_wrapped(f"This is {EVIDENCE}, for {places}. The weights are on each card."))
    return summary.CONTROLS.sub("?", "\n\n".join(filter(None, parts)))


def _row(name: str, result: Verdict | AnycardError) -> list[object]:
    if isinstance(result, AnycardError):
        return [name, "unreadable", *[None] * (len(HEADS) - 2)]
    sizes: Counter[tuple[str, str]] = Counter()
    for group in result.layers:
        sizes[group.layout, group.kernel] += group.bytes
    layout, kernel = sizes.most_common(1)[0][0] if sizes else (None, None)
    return [
        # A GGUF model's verdict adds the chosen quant. A profile's has only its model's name.
        result.model if result.quants else name,
        result.answer,
        layout,
        kernel,
        _size(result.weights_bytes_per_gpu),
        f"{result.max_context:,}" if result.ok else None,
        _size(result.download_bytes),
    ]


def _size(size: int) -> str | None:
    return f"{size / GIB:.1f} GiB" if size else None


def _remark(result: Verdict | AnycardError) -> str:
    if isinstance(result, AnycardError):
        return str(result)
    if not result.ok:
        return f"{result.findings[0].message}. {result.findings[0].fix}"
    said = [f"it needs {needs.as_words(result.needs)}"] if result.needs else []
    if result.is_split:
        said.append(f"{_size(result.host_bytes)} more of its weights are in the host's RAM")
    codes = {finding.code for finding in result.findings}
    said += [text for code, text in DRAWBACKS.items() if code in codes]
    return "; ".join(said)


def _wrapped(line: str) -> str:
    return textwrap.fill(
        line,
        summary.WIDTH,
        subsequent_indent="    ",
        break_on_hyphens=False,
        break_long_words=False,
    )
