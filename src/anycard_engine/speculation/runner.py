"""vLLM's model runner for CPUs, extended to draft tokens and to verify them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from anycard.errors import AnycardError
from anycard_engine import refusal
from anycard_engine.decoding.runner import CPURunner
from anycard_engine.speculation import limits, ngram, verification
from anycard_engine.speculation.draft_head import DraftHead
from anycard_engine.speculation.recurrent import RollingState


class _KeepingInnerStates:
    """A model that gives EAGLE3 its inner layers' states, as one that returns only its last."""

    def __init__(self, model: nn.Module) -> None:
        self.wrapped = model
        self.inner_states: Sequence[Tensor] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __call__(self, **inputs: Any) -> Any:
        last, self.inner_states = self.wrapped(**inputs)
        return last


class SpeculativeRunner(CPURunner):
    model: Any
    model_state: Any

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.speculative_config = vllm_config.speculative_config
        self._head: DraftHead | None = None
        self._inner_states: Sequence[Tensor] = ()
        self._num_to_draft = 0
        self._drafts: Any = None

    def load_model(self, *arguments: Any, **options: Any) -> None:
        super().load_model(*arguments, **options)
        if isinstance(self.model_state, MambaHybridModelState):
            self.model_state = RollingState(
                self.vllm_config, self.model, self.encoder_cache, self.device
            )
        if self.speculative_config.uses_aux_hidden_states:
            with refusal.reported():
                try:
                    set_eagle3_aux_hidden_state_layers(self.model, self.speculative_config)
                except RuntimeError as error:
                    cause = f"{type(self.model).__name__} does not support EAGLE3"
                    raise AnycardError(cause, limits.USE_NGRAM) from error
        if self.speculative_config.speculator_config.uses_target_hidden_states:
            self._head = DraftHead(self)

    def get_draft_model(self) -> Any:
        return self._head.model if self._head else None

    def execute_model(self, scheduler_output: Any, *arguments: Any, **options: Any) -> Any:
        is_wanted = not scheduler_output.skip_drafts
        self._num_to_draft = scheduler_output.num_spec_tokens_to_schedule if is_wanted else 0
        if not self.speculative_config.uses_aux_hidden_states:
            return super().execute_model(scheduler_output, *arguments, **options)
        self.model = keeping = _KeepingInnerStates(self.model)
        try:
            return super().execute_model(scheduler_output, *arguments, **options)
        finally:
            self.model, self._inner_states = keeping.wrapped, keeping.inner_states

    def prepare_inputs(self, scheduler_output: Any, batch_req_state: Any) -> Any:
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            verification.add_drafts(batch, drafts, self.req_states.last_sampled_tokens)
        return batch

    def sample(self, hidden_states: Tensor, batch: Any, grammar: Any) -> tuple[Any, Tensor, Tensor]:
        if grammar is not None and grammar.structured_output_request_ids:
            # The scheduler sends a mask for every position that may be drafted, the warm-up one.
            masks = len(grammar.grammar_bitmask) // len(grammar.structured_output_request_ids)
            self.structured_outputs_worker.mask_stride = masks
        output, _, _ = super().sample(hidden_states, batch, grammar)
        if len(batch.logits_indices) > batch.num_reqs:
            verification.keep_accepted(output, batch)
            if isinstance(self.model_state, RollingState):
                self.model_state.roll_back(batch, output.num_sampled)
        return output, output.num_sampled, output.num_rejected

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if step is None:
            return output
        batch = step.input_batch
        if self._head:
            states = get_drafter_hidden_states(self.model, step.hidden_states)
            drafts = self._head.propose(batch, states, self._inner_states, self._num_to_draft)
        else:
            rows = zip(batch.idx_mapping_np, output.sampled_token_ids, strict=True)
            drafts = [self._look_up(request) if sampled else [] for request, sampled in rows]
        self._drafts = DraftTokenIds(batch.req_ids, drafts)
        return output

    def _look_up(self, request: int) -> list[int]:
        length = int(self.req_states.total_len[request])
        # The step that verifies the drafts writes one more token of its own.
        room = int(self.req_states.max_seq_len[request]) - length - 1
        draft = ngram.continuation(
            self.req_states.all_token_ids.numpy()[request, :length],
            shortest=self.speculative_config.prompt_lookup_min,
            longest=self.speculative_config.prompt_lookup_max,
            count=max(min(self._num_to_draft, room), 0),
        )
        # A prompt's placeholders for an image may lie outside the vocabulary.
        return draft if all(0 <= token < self.vocab_size for token in draft) else []

    def take_draft_token_ids(self) -> Any:
        drafts, self._drafts = self._drafts, None
        return drafts

    def shutdown(self) -> None:
        self._head = None
        super().shutdown()
