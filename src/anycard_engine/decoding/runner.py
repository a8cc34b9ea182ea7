"""vLLM's model runner for CPUs, with its decoding steps replayed and its head screened."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode
from vllm.forward_context import get_forward_context
from vllm.utils.cpu_resource_utils import get_allowed_cpu_list, get_memory_node_info
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from anycard_engine.decoding.recording import Step
from anycard_engine.decoding.replay import Replayer
from anycard_engine.decoding.screen import Screen

MOST_TOKENS = 32  # In a larger step, Python's share of the time is small.


class CPURunner(StandaloneCPUModelRunner):  # type: ignore[misc]
    model: Any

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.replayer: Replayer | None = None
        self.screen: Screen | None = None
        self._size: tuple[int, int] | None = None  # Of the step at hand, if it may be replayed.

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        self._forward: Callable[..., Any] = self.model.forward
        if not self._is_plain():
            return

        @wraps(self._forward)
        def forward(*positional: Any, **inputs: Any) -> Any:
            size, self._size = self._size, None
            if positional or not (size and self.replayer):
                return self._forward(*positional, **inputs)
            context = get_forward_context()
            return self.replayer(size, Step(inputs, context.attn_metadata, context.slot_mapping))

        self.model.forward = forward

    def _is_plain(self) -> bool:
        """Whether a pass is all in this process's tensors, with no Python that must run each time."""
        config, model = self.vllm_config, self.model_config
        offload = config.offload_config
        return not (
            model.enforce_eager
            or config.compilation_config.mode != CompilationMode.NONE
            or config.parallel_config.world_size_across_dp > 1
            or self.is_pooling_model
            or self.is_encoder_decoder
            or config.lora_config
            or config.kv_transfer_config
            or offload.uva.cpu_offload_gb
            or offload.prefetch.offload_group_size
        )

    def initialize_kv_cache(self, *arguments: Any, **options: Any) -> None:
        super().initialize_kv_cache(*arguments, **options)
        self._start_afresh()

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        super().reload_weights(*arguments, **options)
        self._start_afresh()

    def on_target_weights_replaced(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Recordings hold the weights and the KV cache, and the screen holds a copy of the head."""
        self.replayer = Replayer(self._run)
        is_whole = self.parallel_config.tensor_parallel_size == 1 and not self.lora_config
        self.screen = Screen(self.model, self.sampler, self._spare_bytes) if is_whole else None

    def _spare_bytes(self) -> int:
        """The KV cache takes its memory only as it is written, so most of that still looks free."""
        cache = {one.untyped_storage().data_ptr(): one.untyped_storage() for one in self.kv_caches}
        free = get_memory_node_info(get_allowed_cpu_list()[0].numa_node).available_memory
        return int(free) - sum(storage.nbytes() for storage in cache.values())

    def shutdown(self) -> None:
        self.replayer = self.screen = None
        self.__dict__.pop("_forward", None)
        super().shutdown()

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        is_small = not batch.has_prefill and batch.num_tokens <= MOST_TOKENS
        self._size = (batch.num_tokens, batch.num_reqs) if is_small else None
        return batch

    def sample(self, hidden_states: Tensor, batch: Any, grammar: Any) -> Any:
        sample = partial(super().sample, hidden_states, batch, grammar)
        # A grammar often allows none of the model's likeliest tokens.
        if self.screen is None or grammar is not None:
            return sample()
        return self.screen.sample(sample, hidden_states, batch)

    def _run(self, step: Step) -> Any:
        context = get_forward_context()
        context.attn_metadata, context.slot_mapping = step.attn_metadata, step.slot_mapping
        return self._forward(**step.arguments)
