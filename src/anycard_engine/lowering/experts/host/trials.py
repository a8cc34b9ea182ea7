"""Tries the split layers on this card, with their real weights, before vLLM captures any graph.

A hand-off that is wrong under replay raises no error: the card just adds an old answer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.distributed import get_world_group
from vllm.forward_context import set_forward_context
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.torch_utils import current_stream

from anycard.errors import AnycardError
from anycard_engine import refusal
from anycard_engine.lowering.experts.host import graph_breaks, split

logger = init_logger("vllm.anycard")
# Of the output's norm. Rounding gives about 0.01, and one stale expert among ten gives 0.4.
TOLERANCE = 0.1
REPLAYED_TOKENS = (1, 4)  # Kernels switch code between one token and a batch.
REPLAYS = 2  # A buffer may go stale only once a replay has written it.
STREAMED_TOKENS = 72


class Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor


@torch.inference_mode()
def run(model: nn.Module, vllm_config: Any) -> None:
    """Our patch calls this on every rank, also on one that has no split layer."""
    layers, random = split.layers_of(model), torch.Generator().manual_seed(0)
    graphs = vllm_config.compilation_config
    with refusal.reported(), set_current_vllm_config(vllm_config):
        if layers and layers[0].quant_method.streamer:
            # Two layers use both ways of fetching: on demand, and ahead.
            _require_streaming_agrees(layers[:2], random)
        if graphs.cudagraph_mode == CUDAGraphMode.NONE:
            return
        fault = graph_breaks.obstacle(layers, vllm_config)
        if layers and not fault and (replay := _replay_fault(layers, vllm_config, random)):
            fault = (
                f"On this card, a graph with experts in the host's RAM {replay}. "
                "Please send us this log."
            )
    if fault:
        logger.warning("%s The model is served without graphs, which is right but slower.", fault)
    elif layers:
        logger.info("Checked on this card: a replayed graph gets fresh results from the CPU.")
    if _on_any_rank(bool(fault)):  # A rank with graphs pads its batches, so all must agree.
        graphs.cudagraph_mode = CUDAGraphMode.NONE


def _require_streaming_agrees(layers: Sequence[Any], random: torch.Generator) -> None:
    """The two ways share no arithmetic, so each is a check of the other."""
    for layer in layers:
        method = layer.quant_method
        request = method.request_for(layer, *_inputs(layer, STREAMED_TOKENS, random))
        on_cpu = method.host.compute(*(tensor.cpu() for tensor in request))
        error = _error(method.streamer.compute(method.host, *request), on_cpu)
        if error > TOLERANCE:
            raise AnycardError(
                f"the card and the CPU differ by {error:.0%} on the experts of {layer.layer_name}",
                "Send us this log and the report of `anycard verify`. If the card is at fault, "
                "--stream-experts-from 0 leaves these experts to the CPU.",
            )


def _replay_fault(layers: Sequence[Any], vllm_config: Any, random: torch.Generator) -> str | None:
    """What the graph does wrong, as the end of a sentence. None if every replay is right."""
    driver = torch.get_device_module(layers[0].quant_method.host.card)
    largest = vllm_config.compilation_config.max_prefill_cudagraph_capture_tokens
    current_stream()  # Its first call makes vLLM's own stream, which must be the one we return to.
    torch.accelerator.synchronize()
    try:
        with driver.stream(driver.Stream()):  # The default stream cannot be captured.
            sizes = sorted({min(tokens, largest) for tokens in REPLAYED_TOKENS} - {0})
            errors = [_replay_error(layers, tokens, vllm_config, random) for tokens in sizes]
    except Exception as error:  # If an eager run fails too, vLLM's warm-up will show that.
        logger.debug("The trial of a graph failed.", exc_info=True)
        return f"does not run ({str(error).strip().partition(chr(10))[0][:200]})"
    finally:
        torch.accelerator.synchronize()
        torch.accelerator.empty_cache()
    if (worst := max(errors, default=0)) > TOLERANCE:
        return f"gives other results when it is replayed than an eager run does (by {worst:.0%})"
    return None


def _replay_error(
    layers: Sequence[Any], tokens: int, vllm_config: Any, random: torch.Generator
) -> float:
    inputs = [_inputs(layer, tokens, random) for layer in layers]

    def step() -> list[Tensor]:
        # A kernel may overwrite its input, and may give each layer the same output buffer.
        return [
            layer.forward_modular(x.clone(), weights, ids).clone()
            for layer, (x, weights, ids) in zip(layers, inputs, strict=True)
        ]

    errors: list[float] = []
    mode = CUDAGraphMode.PIECEWISE
    with set_forward_context(None, vllm_config, num_tokens=tokens, cudagraph_runtime_mode=mode):
        step()  # This compiles the kernels and sizes their workspace.
        # Without a pool, each piece of the graph would reserve memory of its own.
        with BreakableCUDAGraphCapture(current_platform.graph_pool_handle()) as graph:
            outputs = step()
        for _ in range(REPLAYS):
            for layer, held in zip(layers, inputs, strict=True):
                for tensor, changed in zip(held, _inputs(layer, tokens, random), strict=True):
                    tensor.copy_(changed)
            # The eager run must come second, or it would leave right answers in the buffers.
            graph.replay()
            replayed = [output.clone() for output in outputs]
            errors += map(_error, replayed, step())
    return max(errors)


def _inputs(layer: Any, tokens: int, random: torch.Generator) -> Inputs:
    """Random ones on the card, in which each token has at least one of the host's experts."""
    method, moe = layer.quant_method, layer.moe_config
    with torch.device("cpu"):
        x = torch.zeros(tokens, moe.hidden_dim)
        x[:, : method.hidden] = torch.randn(tokens, method.hidden, generator=random) / 4
        scores = torch.rand(tokens, moe.num_experts, generator=random)
        chosen = torch.randint(len(method.host_ids), (tokens, 1), generator=random)
        scores.scatter_(1, torch.tensor(method.host_ids)[chosen], 2)
        ids = scores.topk(moe.experts_per_token).indices.int()
        weights = torch.full(ids.shape, 1 / moe.experts_per_token, dtype=torch.float32)
    card = method.host.card
    return Inputs(x.to(card, method.host.dtype), weights.to(card), ids.to(card))


def _error(got: Tensor, right: Tensor) -> float:
    """An overflow counts as zero, so it is an error only if it is in one of the two alone."""
    got, right = (one.float().cpu().nan_to_num(0, 0, 0) for one in (got, right))
    return float((got - right).norm() / right.norm().clamp(min=torch.finfo(torch.float32).tiny))


def _on_any_rank(is_true: bool) -> bool:
    world = get_world_group()
    if world.world_size == 1:
        return is_true
    count = torch.tensor([int(is_true)], device="cpu")
    torch.distributed.all_reduce(count, group=world.cpu_group)
    return bool(count)
