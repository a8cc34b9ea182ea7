"""How many of a server's drafts it accepted, from the counters at vLLM's /metrics."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from anycard.bench.client import Client

# A sample in Prometheus's text format. A label's value may hold any character but a line's end.
SAMPLE = re.compile(
    r"^vllm:spec_decode_num_(drafts|draft_tokens|accepted_tokens)_total(?:\{.*\})?"
    r" +(\d{1,20}(?:\.\d*)?(?:e\+?\d\d?)?)(?: +\d+)?\r?$",
    re.MULTILINE,
)


class Counts(NamedTuple):
    drafts: float  # One for each request in each step.
    draft_tokens: float
    accepted_tokens: float


@dataclass(frozen=True)
class Acceptance:
    draft_tokens: int
    accepted_tokens: int
    rate: float | None  # None if nothing was drafted, as when no n-gram matches.
    # Tokens that a step with drafts yields. As vLLM does, this counts the target's own token.
    mean_length: float | None


def counts(client: Client) -> Counts | None:
    """The sums over the server's engines. None if it does not draft, or has no such metrics."""
    sums: dict[str, float] = {}
    for name, value in SAMPLE.findall(client.metrics()):
        sums[name] = sums.get(name, 0) + float(value)
    return Counts(**sums) if sums.keys() == set(Counts._fields) else None


def between(before: Counts | None, after: Counts | None) -> Acceptance | None:
    if before is None or after is None:
        return None
    drafts, drafted, accepted = (new - old for old, new in zip(before, after, strict=True))
    if drafts < 0 or not 0 <= accepted <= drafted:
        return None  # The server restarted, or a load balancer answered from two of them.
    return Acceptance(
        draft_tokens=round(drafted),
        accepted_tokens=round(accepted),
        rate=accepted / drafted if drafted else None,
        mean_length=1 + accepted / drafts if drafts else None,
    )
