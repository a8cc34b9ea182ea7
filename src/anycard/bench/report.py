"""A run's figures as JSON, and as a table."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from anycard.bench.ceiling import Ceiling
from anycard.bench.client import printable
from anycard.bench.load import Level
from anycard.errors import AnycardError
from anycard.tables import columns

FORMAT = 1
BUSY_CLIENT_CORES = 0.5
SOURCES = {"maker": "by its maker", "measured": "as measured now", "given": "as given"}
HEADS = (
    "STREAMS",
    "FIRST TOKEN MS (WORST)",
    "PER TOKEN MS (WORST)",
    "OUTPUT TOK/S",
    "DECODE TOK/S",
    "BANDWIDTH",
)
DRAFT_HEADS = ("DRAFTS ACCEPTED", "MEAN LENGTH")
FEW_DRAFT_TOKENS = 200  # With fewer, chance alone can move the rate by 7 points.


def build(
    url: str, model: str, asked: dict[str, int], ceiling: Ceiling, levels: Sequence[Level]
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "url": url,
        "model": model,
        **asked,
        "card": ceiling.card,
        "gpus": ceiling.gpus,
        "bandwidth_gb_per_s": ceiling.gb_per_s,
        "bandwidth_source": ceiling.source,
        "step_bytes": ceiling.traffic.step_bytes if ceiling.traffic else None,
        "levels": [asdict(level) | {"bandwidth_share": ceiling.share(level)} for level in levels],
        "notes": [*ceiling.notes, *_cautions(levels, ceiling, asked["output_tokens"])],
    }


def _cautions(levels: Sequence[Level], ceiling: Ceiling, output_tokens: int) -> Iterator[str]:
    if any(level.prompt_tokens is None for level in levels):
        yield "The server counts no tokens, so each streamed event is taken for one."
    if any(round(level.output_tokens, 3) < output_tokens for level in levels):
        yield "The server ended replies early; the figures count the tokens that came."
    if queued := [str(level.concurrency) for level in levels if not level.decode_tokens_per_s]:
        yield (
            f"At {', '.join(queued)} streams there was no steady stretch with all of them "
            "decoding. Raise --output-tokens, or the server's max-num-seqs."
        )
    if any((ceiling.share(level) or 0) > 1 for level in levels):
        yield (
            "A share above 100% means that a step reads less than counted, as with speculative "
            "decoding or weights that fit the cache, or that the card is another."
        )
    yield from _drafting_cautions(levels)
    if (cores := max(level.client_cores for level in levels)) > BUSY_CLIENT_CORES:
        yield f"This client used up to {cores:.0%} of a core, so it may be the limit itself."


def _drafting_cautions(levels: Sequence[Level]) -> Iterator[str]:
    drafted = {one.concurrency: one.acceptance.draft_tokens for one in levels if one.acceptance}
    if not drafted:
        return
    yield (
        "The server drafts. These prompts are random and the replies greedy, so acceptance and "
        "speed are not those of real text: noise is hard to draft, and a reply that loops is easy. "
        "Other clients' requests are counted too."
    )
    if few := [str(streams) for streams, tokens in drafted.items() if tokens < FEW_DRAFT_TOKENS]:
        yield (
            f"At {', '.join(few)} streams it drafted under {FEW_DRAFT_TOKENS} tokens, too few for "
            "a steady rate. Raise --output-tokens or --waves."
        )


def _draft_cells(level: dict[str, Any]) -> tuple[str | None, str | None]:
    found = level.get("acceptance")  # Older reports lack the key.
    if not (found and found["draft_tokens"] and found["mean_length"]):
        return None, None
    return f"{found['rate']:.0%}", f"{found['mean_length']:.2f}"


def summary(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']} at {report['url']}: "
        f"{report['prompt_tokens']} tokens in, {report['output_tokens']} out"
    ]
    if report["bandwidth_gb_per_s"] and report["step_bytes"]:
        lines.append(
            f"{report['gpus']} x {report['card'] or 'card'}, "
            f"{report['bandwidth_gb_per_s']:.0f} GB/s {SOURCES[report['bandwidth_source']]}; "
            f"a step reads {report['step_bytes'] / 1e9:.3g} GB of weights"
        )
    drafts = any(level.get("acceptance") for level in report["levels"])
    rows = [
        (
            level["concurrency"],
            "{median:.0f} ({worst:.0f})".format(**level["first_token_ms"]),
            level["per_token_ms"] and "{median:.1f} ({worst:.1f})".format(**level["per_token_ms"]),
            f"{level['output_tokens_per_s']:.1f}",
            level["decode_tokens_per_s"] and f"{level['decode_tokens_per_s']:.1f}",
            level["bandwidth_share"] and f"{level['bandwidth_share']:.0%}",
            *(_draft_cells(level) if drafts else ()),
        )
        for level in report["levels"]
    ]
    table = columns(HEADS + DRAFT_HEADS if drafts else HEADS, rows)
    return "\n".join([*map(printable, lines), "", table, "", *map(printable, report["notes"])])


def require_writable(path: Path, flag: str) -> None:
    is_file = path.is_file() or not path.exists()
    if not (is_file and path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise AnycardError(f"cannot write {path}", f"Name another file with {flag}.")


def save(path: Path, text: str) -> None:
    """Write the file whole, or leave it as it was."""
    path = path.resolve()
    staged = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        staged.write_text(text, encoding="utf-8")
        staged.replace(path)
    except OSError as error:
        fix = "Free some disk space, or name another file."
        raise AnycardError(f"cannot write {path}: {error.strerror}", fix) from None
    finally:
        staged.unlink(missing_ok=True)
