"""Takes rejected drafts back out of a gated delta net's state.

A step with drafts leaves the state after its token `i` in the `i`-th block after the request's
running block, and widens the convolution's window to hold them all. We move the last accepted state
to the running block at once. Between steps the cache then looks as it does without drafting, so
vLLM's prefix caching and its plain decoding work on it unchanged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.worker.cpu.model_states.interface import ModelSpecificAttnMetadata
from vllm.v1.worker.cpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.mamba_utils import get_mamba_group_ids, get_mamba_groups

from anycard.errors import AnycardError
from anycard_engine import refusal
from anycard_engine.speculation.verification import draft_counts

NOT_DECODING = -1


@dataclass
class _DraftedRows(ModelSpecificAttnMetadata):  # type: ignore[misc]
    drafts: Tensor

    def get_extra_attn_kwargs(self, builder: Any, num_reqs: int) -> dict[str, Tensor]:
        if not isinstance(builder, GDNAttentionMetadataBuilder):
            return {}
        # One accepted token means that the state is in the running block.
        accepted = torch.ones(num_reqs, dtype=torch.int32)
        return {"num_accepted_tokens": accepted, "num_decode_draft_tokens_cpu": self.drafts}


class RollingState(MambaHybridModelState):  # type: ignore[misc]
    def initialize_kv_cache(self, kv_cache_config: Any, block_tables: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, block_tables)
        layers = self.vllm_config.compilation_config.static_forward_context
        groups = kv_cache_config.kv_cache_groups
        numbers = get_mamba_group_ids(get_mamba_groups(kv_cache_config))
        self._block_size: int = groups[numbers[0]].block_size
        self._layers = [
            (layers[name], block_tables.block_tables_np[number])
            for number in numbers
            for name in groups[number].layer_names
        ]
        with refusal.reported():
            if self.prefix_caching and self.vllm_config.num_speculative_tokens >= self._block_size:
                raise AnycardError(
                    f"a draft may not span this model's cache blocks of {self._block_size} tokens",
                    "Lower num_speculative_tokens.",
                )

    def prepare_attn(self, batch: Any, *others: Any) -> Any:
        drafts = draft_counts(batch)
        if not drafts.any():
            return super().prepare_attn(batch, *others)
        # A decoding row without drafts goes with the drafted ones, or the prefill kernel gets it.
        drafts[batch.is_prefilling_np] = NOT_DECODING
        return super().prepare_attn(batch, *others, _DraftedRows(torch.from_numpy(drafts)))

    def roll_back(self, batch: Any, num_sampled: Tensor) -> None:
        for row in np.flatnonzero(draft_counts(batch)):
            request, kept = batch.idx_mapping_np[row], int(num_sampled[row])
            running = 0
            if self.prefix_caching:
                running = (int(batch.seq_lens[row]) - 1) // self._block_size
                # The prefix cache takes a full block to hold the state after its last token.
                to_boundary = running * self._block_size - int(batch.num_computed_tokens_np[row])
                if 0 < to_boundary <= kept:
                    self._copy(request, running, token=to_boundary - 1, column=running - 1)
            if kept > 1:
                self._copy(request, running, token=kept - 1, column=running)

    def _copy(self, request: int, running: int, *, token: int, column: int) -> None:
        """Puts the state after this step's `token` into the request's block at `column`."""
        for layer, block_table in self._layers:
            blocks = block_table[request]
            windows, states = layer.kv_cache[:2]
            if is_conv_state_dim_first():
                windows = windows.transpose(1, 2)
            width = layer.conv_kernel_size - 1
            window = windows[blocks[running], token : token + width].clone()
            windows[blocks[column], :width] = window
            states[blocks[column]] = states[blocks[running + token]]
