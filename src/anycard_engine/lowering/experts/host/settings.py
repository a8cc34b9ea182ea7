"""What `--host-experts` asks of the engine's other settings, and what it cannot be used with."""

import os
from typing import Any

import psutil
from vllm import envs
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.utils.torch_utils import available_cpu_count

from anycard.errors import AnycardError
from anycard.plan import host_experts
from anycard_engine.kernels import vllm_settings

THREADS_VARIABLE = "ANYCARD_HOST_THREADS"
DROP = "Drop --host-experts"


def configure(vllm_config: Any) -> None:
    """Our patch calls this before vLLM settles its graphs, also for each copy of the config."""
    _refuse_other_options(vllm_config)
    graphs = vllm_config.compilation_config
    # The CPU can only work in a break between two graphs, and vLLM makes no break in a full graph.
    is_breakable = "VLLM_USE_BREAKABLE_CUDAGRAPH" not in os.environ or (
        envs.VLLM_USE_BREAKABLE_CUDAGRAPH
    )
    if graphs.cudagraph_mode is None:
        wants_graphs = vllm_config.optimization_level > 0
    else:
        wants_graphs = graphs.cudagraph_mode != CUDAGraphMode.NONE
    has_graphs = wants_graphs and is_breakable
    graphs.cudagraph_mode = CUDAGraphMode.PIECEWISE if has_graphs else CUDAGraphMode.NONE
    given_sizes = (
        graphs.cudagraph_capture_sizes,
        graphs.max_cudagraph_capture_size,
        graphs.prefill_cudagraph_capture_token_sizes,
        graphs.max_prefill_cudagraph_capture_tokens,
    )
    if all(sizes is None for sizes in given_sizes):
        most = host_experts.MOST_TOKENS_IN_A_GRAPH
        if streamed := vllm_config.offload_config.stream_experts_from:
            most = min(most, streamed - 1)
        graphs.max_prefill_cudagraph_capture_tokens = most
        if not most:
            graphs.cudagraph_mode = CUDAGraphMode.NONE


def _refuse_other_options(vllm_config: Any) -> None:
    if current_platform.is_cpu():
        cause = "--host-experts moves experts from a GPU to RAM, and on a CPU they are in RAM"
        raise AnycardError(cause, f"{DROP}.")
    parallel, drafting = vllm_config.parallel_config, vllm_config.speculative_config
    others = {
        "--enable-lora": vllm_config.lora_config is not None,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # It needs full graphs.
        "adaptive verification": drafting is not None and drafting.enable_adaptive_verification,
    }
    for option, is_given in others.items():
        if is_given:
            raise AnycardError(f"--host-experts cannot be used with {option}", "Drop one of them.")


def require_quantized_experts(vllm_config: Any) -> None:
    """This much is known before the model is built, which might not fit on the card."""
    if not vllm_config.offload_config.host_experts:
        return
    if not vllm_config.model_config.is_moe:
        raise AnycardError("--host-experts was given, and this model has no experts", f"{DROP}.")
    if vllm_config.quant_config is None:
        raise AnycardError(
            "--host-experts needs quantized experts, and this checkpoint's are in 16 bits",
            "Use a quantized release, or add --quantization sym_int4.",
        )


def streams_from(vllm_config: Any, total: int, routed: int) -> int | None:
    """The fewest tokens in a step for which the experts are streamed. None if they never are."""
    if vllm_settings.is_batch_invariant():  # The card rounds otherwise than the CPU does.
        return None
    batch_tokens = vllm_config.scheduler_config.max_num_batched_tokens
    asked = vllm_config.offload_config.stream_experts_from
    tokens = host_experts.streams_from(asked, total, routed, batch_tokens)
    graphs = vllm_config.compilation_config
    if tokens is None or graphs.cudagraph_mode == CUDAGraphMode.NONE:
        return tokens
    # Streaming cannot be captured, so a step that has a graph is left to the CPU.
    tokens = max(tokens, graphs.max_prefill_cudagraph_capture_tokens + 1)
    return tokens if tokens <= batch_tokens else None


def threads(ranks: int) -> int:
    """One for each core, shared among this machine's `ranks`.

    OMP_NUM_THREADS is not followed, since launch scripts for GPUs often set it to 1.
    """
    if given := os.environ.get(THREADS_VARIABLE, "").strip():
        if not (given.isdecimal() and 1 <= int(given) <= (os.cpu_count() or 1)):
            fix = f"Unset it, or give it a whole number from 1 to {os.cpu_count()}."
            raise AnycardError(f"{THREADS_VARIABLE} cannot be '{given}'", fix)
        return int(given)
    usable: int = available_cpu_count()
    cores = min(usable, psutil.cpu_count(logical=False) or usable)
    if cores == usable and cores > 2:
        cores -= 1  # The API server would otherwise take a core from a thread in mid-layer.
    return max(cores // ranks, 1)
