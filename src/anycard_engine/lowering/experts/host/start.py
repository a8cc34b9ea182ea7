"""Gives a loaded model's split layers the buffers that they share."""

from functools import cache
from typing import Any

from torch import nn
from vllm.logger import init_logger

from anycard.errors import AnycardError
from anycard_engine import refusal
from anycard_engine.kernels import packed
from anycard_engine.lowering.experts.host import settings, split
from anycard_engine.lowering.experts.host.exchange import Exchange
from anycard_engine.lowering.experts.host.streaming import Streamer

logger = init_logger("vllm.anycard")


def connect(model: nn.Module, vllm_config: Any) -> None:
    """Our patch calls this inside the weights' memory pool, so that sleep frees the buffers too."""
    methods = [layer.quant_method for layer in split.layers_of(model)]
    with refusal.reported():
        # A pipeline stage may have no experts, so it is not asked for any.
        if not methods and vllm_config.parallel_config.pipeline_parallel_size == 1:
            raise AnycardError(
                "--host-experts was given, and the CPU cannot compute any of this checkpoint's experts",
                "Use a release whose experts are quantized in groups of 32 or more, or drop the option.",
            )
        threads = settings.threads(vllm_config.parallel_config.local_world_size)
    if not methods:
        return
    first = methods[0]
    device, streams_from = first.host.card, None
    if all(method.can_stream for method in methods):
        sizes = first.moe.num_experts, first.moe.experts_per_token
        streams_from = settings.streams_from(vllm_config, *sizes)
    streamer = Streamer([method.host for method in methods], device) if streams_from else None

    @cache
    def exchange_for(hidden: int, routed: int) -> Exchange:
        return Exchange(
            tokens=streams_from or vllm_config.scheduler_config.max_num_batched_tokens,
            hidden=hidden,
            routed=routed,
            dtype=first.host.dtype,
            device=device,
            threads=threads,
        )

    for method in methods:
        method.exchange = exchange_for(method.hidden, method.moe.experts_per_token)
        method.streamer, method.streams_from = streamer, streams_from or 0
    logger.info(
        "%d of each layer's %d experts are in the host's RAM (%.2f GiB). %d CPU threads compute "
        "them on %s%s.",
        len(first.host.local),
        len(first.local),
        sum(len(method.host.block.data) for method in methods) / (1 << 30),
        threads,
        packed.chosen_path(),
        f", and from {streams_from} tokens in a step they are streamed to the card"
        if streamer
        else "",
    )
