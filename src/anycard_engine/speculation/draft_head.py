"""Drafts with an MTP or EAGLE head, which reads the model's hidden states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm.config import CompilationMode, get_layers_from_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.worker.cpu.attn_utils import build_attn_metadata, build_slot_mappings_by_layer
from vllm.v1.worker.cpu.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

from anycard_engine.lowering import cpu_step

Integers: TypeAlias = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class _Pass:
    """The head pairs the hidden state at each position with the token at the next one."""

    rows: Integers  # Of the model's batch.
    starts: Integers  # Each row's first position.
    ends: Integers
    tokens: Tensor
    hidden_states: Tensor


class DraftHead:
    def __init__(self, runner: Any) -> None:
        self._runner, config = runner, runner.vllm_config
        models_layers = set(get_layers_from_vllm_config(config, AttentionLayerBase))
        self.model = load_eagle_model(runner.model, config)
        layers = get_layers_from_vllm_config(config, AttentionLayerBase)
        self._layer_names = layers.keys() - models_layers
        for name in self._layer_names:
            layers[name].is_draft_layer = True
        is_compiled = config.compilation_config.mode != CompilationMode.NONE
        cpu_step.use_our_kernels(self.model, is_compiled, borrowed=set(runner.model.modules()))

    def propose(
        self, batch: Any, hidden_states: Tensor, inner_states: Sequence[Tensor], count: int
    ) -> list[list[int]]:
        """Up to `count` drafts for each row, once the runner has recorded the step's tokens."""
        if inner_states:
            hidden_states = self.model.combine_hidden_states(torch.cat(list(inner_states), dim=-1))
        step = self._accepted(batch, hidden_states)
        drafts: list[list[int]] = [[] for _ in batch.req_ids]
        # The first pass runs even if nothing is drafted, since it fills the head's own cache.
        for_logits, carried = self._forward(batch, step)
        for number in range(1, count + 1):
            # A prompt that is not finished needs no draft, and neither does a full context.
            has_room = step.ends + 1 < self._runner.max_model_len
            going = np.flatnonzero((step.ends >= batch.prefill_len_np[step.rows]) & has_room)
            if not len(going):
                break
            rows, ends = step.rows[going], step.ends[going]
            tokens = self._choose(for_logits[going], batch.idx_mapping[rows], ends)
            for row, token in zip(rows, tokens.tolist(), strict=True):
                drafts[row].append(token)
            if number < count:
                step = _Pass(rows, ends, ends + 1, tokens.int(), carried[going])
                for_logits, carried = self._forward(batch, step)
        return drafts

    def _accepted(self, batch: Any, hidden_states: Tensor) -> _Pass:
        """The step that the model has just taken, without the drafts that it rejected."""
        requests = self._runner.req_states
        starts = batch.num_computed_tokens_np
        ends = requests.num_computed_tokens_np[batch.idx_mapping_np]
        tokens, states = [], []
        for row, request in enumerate(batch.idx_mapping_np):
            first = batch.query_start_loc_np[row]
            tokens.append(requests.all_token_ids[request, starts[row] + 1 : ends[row] + 1])
            states.append(hidden_states[first : first + ends[row] - starts[row]])
        # The head embeds an image's placeholder tokens, which may lie outside the vocabulary.
        known = torch.cat(tokens).clamp_(0, self._runner.vocab_size - 1)
        return _Pass(np.arange(batch.num_reqs), starts, ends, known, torch.cat(states))

    def _forward(self, batch: Any, step: _Pass) -> tuple[Tensor, Tensor]:
        """For each row's last position: the input to the logits, and that to the next pass."""
        runner, lengths = self._runner, step.ends - step.starts
        requests = batch.idx_mapping[step.rows]
        offsets = torch.from_numpy(np.concatenate([[0], lengths.cumsum()])).int()
        positions = torch.from_numpy(np.concatenate(list(map(np.arange, step.starts, step.ends))))
        positions, seq_lens = positions.long(), torch.from_numpy(step.ends).int()
        slots = runner.block_tables.compute_slot_mappings(
            requests, offsets, positions, len(positions)
        )
        metadata = build_attn_metadata(
            attn_groups=[
                [group for group in groups if self._layer_names.intersection(group.layer_names)]
                for groups in runner.attn_groups
            ],
            num_reqs=len(requests),
            num_tokens=len(positions),
            query_start_loc=offsets,
            max_query_len=int(lengths.max()),
            seq_lens=seq_lens,
            max_seq_len=int(step.ends.max()),
            block_tables=[table[step.rows] for table in runner.block_tables.input_block_tables],
            slot_mappings=slots,
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=seq_lens,
            positions=positions,
        )
        with set_forward_context(
            metadata,
            runner.vllm_config,
            num_tokens=len(positions),
            slot_mapping=build_slot_mappings_by_layer(slots, runner.kv_cache_config),
        ):
            output = self.model(
                input_ids=step.tokens,
                positions=positions,
                hidden_states=step.hidden_states,
                inputs_embeds=None,
            )
        for_logits, carried = output if isinstance(output, tuple) else (output, output)
        last = offsets[1:].long() - 1
        return for_logits[last], carried[last]

    def _choose(self, hidden_states: Tensor, requests: Tensor, positions: Integers) -> Tensor:
        logits = self.model.compute_logits(hidden_states)
        tokens: Tensor
        if self._runner.vllm_config.speculative_config.draft_sample_method == "greedy":
            tokens = logits.argmax(dim=-1)
            return tokens
        # With the noise that the model will draw there, like logits give the same token.
        settings = self._runner.sampler.sampling_states
        tokens = gumbel_sample(
            logits,
            requests,
            settings.temperature,
            settings.seeds,
            torch.from_numpy(positions).long(),
            apply_temperature=True,
            is_drafting=False,
            use_fp64=self._runner.sampler.use_fp64_gumbel,
        )
        return tokens
