"""A verdict as one screen of plain text."""

import itertools
import re
import textwrap
from collections.abc import Iterator

from anycard import tables
from anycard.check import needs
from anycard.check.memory import GIB, Memory
from anycard.check.verdict import EVIDENCE, QuantFit, Verdict
from anycard.checkpoint.faults import NotChecked
from anycard.findings import Finding

WIDTH = 100
BAR = 50
# Names come from the checkpoint, so they may hold characters that would steer a terminal.
CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(verdict: Verdict) -> str:
    parts = [
        part(verdict) for part in (_headline, _quants, _layers, _memory, _host, _context, _speed)
    ]
    parts.append(line for finding in verdict.findings for line in _finding(finding))
    return CONTROLS.sub("?", "\n\n".join(filter(None, map("\n".join, parts))))


def _size(size: int) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / (1 << 20):.1f} MiB"


def _headline(verdict: Verdict) -> Iterator[str]:
    if not verdict.memory:
        yield f"No: {verdict.model} will not run on any card."
        return
    runs = itertools.groupby(memory.card.name for memory in verdict.memory)
    cards = " + ".join(f"{len(list(same))} x {name}".removeprefix("1 x ") for name, same in runs)
    flags = needs.as_words(verdict.needs)
    yield {
        "yes": f"Yes: {verdict.model} will run on {cards}{f', with {flags}' if flags else ''}.",
        "no": f"No: {verdict.model} will not run on {cards}.",
        "not checked": f"Not checked: we cannot tell whether {verdict.model} runs on {cards}.",
    }[verdict.answer]
    size = f" of {_size(verdict.download_bytes)} of weights" if verdict.download_bytes else ""
    yield f"This is {EVIDENCE}, from the config and the headers{size}."


def _quants(verdict: Verdict) -> Iterator[str]:
    if not verdict.quants:
        return
    rows = [(one.tag, _size(one.bytes), *_quant_cells(one)) for one in verdict.quants]
    yield tables.columns(("quant", "size", "fits", "context", ""), rows)
    if any(one.estimated and one.fits for one in verdict.quants):
        yield "~ is estimated from the file's size. Add :TAG to the name to check that quant."
    is_moe = any(layer.experts_kernel for plan in verdict.plans for layer in plan.layers)
    if is_moe and verdict.ok and not all(one.fits or one.problem for one in verdict.quants):
        yield "A no is for the card alone. With its :TAG, a quant may run with experts in RAM."


def _quant_cells(quant: QuantFit) -> tuple[str, str | None, str]:
    if not quant.fits:
        return "no", None, textwrap.shorten(quant.problem or "", WIDTH, placeholder=" ...")
    context = f"{'~' if quant.estimated else ''}{quant.max_context:,}"
    if quant.is_split:
        return "with RAM", context, "<- chosen, with experts in RAM" if quant.chosen else ""
    return "yes", context, "<- the best that fits" if quant.chosen else ""


def _layers(verdict: Verdict) -> Iterator[str]:
    lines = []
    for group in verdict.layers:
        names = textwrap.shorten(", ".join(group.names), 48, placeholder=" ...")
        rewrites = ", ".join(group.rewrites) or "none"
        size = _size(group.bytes)
        lines.append((f"{group.count} x {names}", group.layout, rewrites, group.kernel, size))
    if lines:
        yield tables.columns(("layers", "layout", "rewrite", "kernel", "per card"), lines)


def _memory(verdict: Verdict) -> Iterator[str]:
    if not verdict.layers:
        return
    numbered = enumerate(verdict.memory)
    for (title, bar, legend), same in itertools.groupby(numbered, lambda pair: _card(pair[1])):
        first, *rest = (number for number, _ in same)
        ranks = f" (rank {first})" if not rest else f" (ranks {first}-{rest[-1]})"
        yield title + ranks if len(verdict.memory) > 1 else title
        yield bar
        yield legend


def _card(memory: Memory) -> tuple[str, str, str]:
    """A title, a bar and its legend."""
    parts = {
        "# weights": memory.weights,
        "= KV cache": memory.kv_cache,
        "+ activations": memory.activations,
        ". overhead": memory.overhead,
    }
    return f"{memory.card.name}, {_size(memory.total)}", *_bar(parts, memory.total, memory.spare)


def _host(verdict: Verdict) -> Iterator[str]:
    host = verdict.host_memory
    if host is None or not verdict.is_split:
        return
    parts = {
        "# experts": host.experts,
        "% offloaded": host.offloaded,
        "= KV cache": host.kv_cache,
        ". engine and system": host.reserve,
    }
    yield f"The host's RAM, {_size(host.total)}"
    used = {label: size for label, size in parts.items() if size}
    yield from _bar(used, host.total, host.total - host.needed)


def _bar(parts: dict[str, int], total: int, spare: int) -> tuple[str, str]:
    """A bar and its legend. Each part is drawn with the first character of its label."""
    scale = BAR / max(total, sum(parts.values()))
    ends = [round(end * scale) for end in itertools.accumulate(parts.values(), initial=0)]
    cells = zip(parts, itertools.pairwise(ends), strict=True)
    bar = "".join(label[0] * (stop - start) for label, (start, stop) in cells)
    over = f" {_size(-spare)} too much" if spare < 0 else ""
    legend = "  ".join(f"{label} {_size(size)}" for label, size in parts.items())
    return f"[{bar:{BAR}}]{over}", legend


def _speed(verdict: Verdict) -> Iterator[str]:
    if verdict.decode_tokens_per_s:
        limit = f"{verdict.decode_tokens_per_s:.0f}"
        yield f"Memory bandwidth limits one stream to {limit} tokens/s. That is no measured speed."
        yield f"It takes the RAM to read {verdict.ram_gb_per_s:g} GB/s, which --ram-bandwidth sets."


def _context(verdict: Verdict) -> Iterator[str]:
    if verdict.max_context and verdict.layers:
        each = verdict.kv_bytes_per_token_per_gpu / 1024
        yield f"Longest context: {verdict.max_context:,} tokens, at {each:.1f} KiB a token on each card."
        yield f"Requests of {verdict.context:,} tokens that fit at once: {verdict.concurrent_requests}."


def _finding(finding: Finding) -> Iterator[str]:
    label = "" if isinstance(finding, NotChecked) else f"{finding.severity}: "
    lines = (f"{label}{finding.message} [{finding.code}]", f"  fix: {finding.fix}")
    for line in lines:
        yield from textwrap.wrap(
            line, WIDTH, subsequent_indent="    ", break_on_hyphens=False, break_long_words=False
        )
