"""What can be given up to make room for the KV cache, with no change to the model's text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from anycard.check import images, needs, offload
from anycard.check.analysis import Analysis
from anycard.check.fitting import Fit
from anycard.check.memory import GIB
from anycard.check.settings import Settings, read
from anycard.hardware import detect

REQUESTS = (32, 16, 8, 4)
BATCH_TOKENS = (4096, 2048, 1024, 512)
TEXT_ONLY = "language-model-only"
IMAGE_OPTIONS = (TEXT_ONLY, images.LIMITS, images.PROCESSOR)
OFFLOAD_OPTIONS = ("cpu-offload-gb", offload.PARAMS, "offload-backend", "offload-group-size")
SHARED_MEMORY = ("gfx1150", "gfx1151")  # These GPUs' memory is the host's RAM.


@dataclass(frozen=True)
class Concession:
    kind: str  # One of KINDS.
    options: Mapping[str, str]
    cost: str


# The cheapest comes first. `split_search` makes the last two.
KINDS = ("requests", "batches", "images", "embedding", "tower", "experts", "streaming")


def ladders(study: Analysis, fit: Fit, settings: Settings) -> list[list[Concession]]:
    """For each kind that the user left open, its steps from the mildest to the harshest."""
    has_tower = any(e.place == "tower" for rank in fit.seats for (e, *_), _ in rank.load.groups)
    steps = [*_requests(settings), *_batches(settings), *_embedding(study, fit, settings)]
    if has_tower and not _is_given(settings, *IMAGE_OPTIONS[1:]):
        budgets = images.smaller_budgets(study.config)
        steps += [Concession("images", options, cost) for options, cost in budgets]
    # Someone who sets an image budget means to send images.
    if has_tower and not _is_given(settings, *IMAGE_OPTIONS):
        steps.append(Concession("tower", {TEXT_ONLY: needs.SWITCHED_ON}, "it takes only text"))
    by_kind = ([step for step in steps if step.kind == kind] for kind in KINDS)
    return [ladder for ladder in by_kind if ladder]


def options_of(chosen: Sequence[Concession]) -> dict[str, str]:
    return {name: value for one in chosen for name, value in one.options.items()}


def cost_of(chosen: Sequence[Concession]) -> int:
    """Orders sets of concessions by the dearest kind in each."""
    return max((KINDS.index(one.kind) + 1 for one in chosen), default=0)


def _is_given(settings: Settings, *options: str) -> bool:
    """A JSON option may be given one key at a time, as in --limit-mm-per-prompt.image."""
    return any(name.partition(".")[0] in options for name in settings.args)


def _requests(settings: Settings) -> Iterator[Concession]:
    if _is_given(settings, "max-num-seqs", "max-num-active-seqs"):
        return
    for count in REQUESTS:
        if count < min(settings.batch_requests, settings.batch_tokens):
            cost = f"{count} requests run at once, and more wait their turn"
            yield Concession("requests", {"max-num-seqs": str(count)}, cost)


def _batches(settings: Settings) -> Iterator[Concession]:
    is_chunked = settings.args.get("enable-chunked-prefill") is not False
    related = ("max-num-batched-tokens", "max-num-scheduled-tokens", "disable-chunked-mm-input")
    if _is_given(settings, *related) or not is_chunked:
        return
    for tokens in BATCH_TOKENS:
        # vLLM refuses a batch with fewer tokens than requests, unless it chooses the requests.
        is_enough = tokens >= settings.batch_requests or "max-num-seqs" not in settings.args
        if tokens < settings.batch_tokens and is_enough:
            cost = f"prompts are read {tokens:,} tokens at a time, which is a little slower"
            yield Concession("batches", {"max-num-batched-tokens": str(tokens)}, cost)


def _embedding(study: Analysis, fit: Fit, settings: Settings) -> Iterator[Concession]:
    """The card reads the table in pinned RAM, which vLLM does not use under WSL."""
    first = fit.seats[0]
    arch = first.memory.card.arch
    has_own_memory = arch.target != "cpu" and arch.name not in SHARED_MEMORY
    if _is_given(settings, *OFFLOAD_OPTIONS) or not has_own_memory or detect.WSL_NODE.exists():
        return
    tables = offload.table_bytes(first.load, study.inventory.tied)
    options = offload.for_tables(tables)
    cards = [rank.memory.card for rank in fit.seats]
    moved = read({**settings.args, **needs.as_args(options)}, cards, settings.host_bytes)
    if tables and not any(offload.findings(moved, arch.target)):
        size = f"{sum(tables) / GIB:.1f} GiB"
        cost = f"the embedding table ({size}) is in the host's RAM, and a token reads one row of it"
        yield Concession("embedding", options, cost)
