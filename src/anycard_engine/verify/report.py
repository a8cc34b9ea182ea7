"""For `anycard verify`: every layout on every kernel of each kind of card, as one JSON report."""

import json
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from vllm.platforms import current_platform

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard.checkpoint.formats import ggml
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels, gemm, linear
from anycard.process import say
from anycard_engine.hardware import devices
from anycard_engine.lowering import kernel_choice
from anycard_engine.selftest import fingerprint, results
from anycard_engine.selftest.trial import NOT_OFFERED, SIZE, Trial
from anycard_engine.verify import all_reduce, parallel

LAYOUTS = [
    WeightLayout("compressed", SIZE, SIZE, bits, group, symmetric, act_order)
    for bits, group, act_order in (
        *((4, group, False) for group in (16, 32, 64, 128, SIZE)),
        *((bits, 128, False) for bits in (2, 3, 8)),
        (8, SIZE, False),
        (4, 128, True),
    )
    for symmetric in (True, False)
]
_FP8 = WeightLayout("fp8", SIZE, SIZE, bits=8, group=SIZE, encoding="fp8")
_MXFP4 = replace(_FP8, packing="mxfp4", encoding="mxfp4", bits=4, group=32)
FLOAT_LAYOUTS = [
    _FP8,
    replace(_FP8, group=128, row_block=128),
    replace(_FP8, packing="mxfp8", encoding="mxfp8", group=32),
    replace(_FP8, packing="nvfp4", encoding="nvfp4", bits=4, group=16),
    _MXFP4,
    replace(_MXFP4, biased_expert=True),
]
# One of ggml's types for each block encoding.
BLOCK_LAYOUTS = [
    format.layout_of(SIZE, SIZE, frozenset({format.codes}))
    for format in map(ggml.of_encoding, BLOCK_ENCODINGS)
]


def trials(card: card_kernels.CardKernels) -> Iterator[Trial]:
    layouts = LAYOUTS + FLOAT_LAYOUTS + BLOCK_LAYOUTS
    for dtype in ("float16", "bfloat16"):
        kernels = card.for_dtype(dtype)
        for layout, kernel in product(layouts, kernels.linear + kernels.experts):
            stored = replace(layout, quantized_inputs=kernel.quantizes_inputs)
            if kernel.for_experts:
                if kernel.uses_linear_kernels or kernel.suits(stored):
                    yield Trial(kernel.name, stored, dtype)
            elif not stored.biased_expert:
                shard = gemm.Shard(SIZE, 0, SIZE, stored.row_block)
                if found := next(gemm.candidates(stored, shard, [kernel], linear.SLACK), None):
                    yield Trial(kernel.name, stored, dtype, found)


def check_card(
    device: str, is_among_others: bool = False, skipped: Collection[str] = ()
) -> dict[str, Any]:
    """Runs every trial on one device. `is_among_others` says that other cards are unlike it."""
    facts = fingerprint.describe(device)
    card = kernel_choice.card(facts.get("architecture"))
    wanted = [trial for trial in trials(card) if trial.kernel not in skipped]
    by_kernel = {
        kernel.name: own
        for kernel in card.linear + card.experts
        if (own := [trial for trial in wanted if trial.kernel == kernel.name])
    }
    say(f"trying each kernel on the {facts['card']}")
    # vLLM offers the kernels of its first visible device, so the worker must see only this one.
    is_masked = is_among_others and device.startswith("cuda")
    own_name, env = ("cuda:0", devices.alone(device)) if is_masked else (device, {})
    workers = parallel.workers_on(own_name, env)
    rows = []
    try:
        # The workers try one kernel at a time, so that if it hangs the card no other is blamed.
        for number, (kernel, own) in enumerate(by_kernel.items(), 1):
            say(f"kernel {number} of {len(by_kernel)}: {kernel}")
            rows += [
                {"kernel": kernel, "layout": trial.layout, "dtype": trial.dtype} | asdict(outcome)
                for trial, outcome in parallel.until_a_fault(own, workers)
                if outcome != NOT_OFFERED
            ]
    finally:
        for worker in workers:
            worker.close()
    return {**facts, "trials": rows}


def report(ranks: int | None, time_limit_s: float, skipped: Collection[str] = ()) -> dict[str, Any]:
    results.forget()
    kind = current_platform.device_type
    count = 1 if kind == "cpu" else torch.accelerator.device_count()
    all_devices = [kind] if kind == "cpu" else [f"{kind}:{index}" for index in range(count)]
    one_of_each: dict[str, str] = {}
    for device in all_devices:
        one_of_each.setdefault(repr(fingerprint.describe(device)), device)
    is_mixed = len(one_of_each) > 1
    cards = [check_card(device, is_mixed, skipped) for device in one_of_each.values()]
    found: dict[str, Any] = {"cards": cards, "all_reduce": None}
    if (ranks := ranks or count) > 1:
        say(f"adding a tensor across {ranks} ranks")
        found["all_reduce"] = {"ranks": ranks, **asdict(all_reduce.attempt(ranks, time_limit_s))}
    return found


if __name__ == "__main__":
    file, ranks, time_limit_s, *skipped = sys.argv[1:]
    Path(file).write_text(json.dumps(report(int(ranks), float(time_limit_s), skipped)))
