"""Runs a gated delta net's recurrence over drafts, with the same result as plain decoding.

vLLM's own kernel for drafts rounds the gate differently, which is enough to change a greedy token.
"""

from typing import Any

import torch
from torch import Tensor

from anycard_engine import compat


def token_by_token(
    layer: Any, metadata: Any, mixed_qkv: Tensor, *, a: Tensor, b: Tensor, states: Tensor
) -> Tensor:
    """The output for each token. The state after a row's token `i` is left in its `i`-th block."""
    num_rows = metadata.num_spec_decodes
    offsets = metadata.spec_query_start_loc[: num_rows + 1].tolist()
    blocks = metadata.spec_state_indices_tensor[:num_rows].tolist()
    accepted = metadata.num_accepted_tokens[:num_rows].tolist()
    lengths = [offsets[row + 1] - offsets[row] for row in range(num_rows)]
    _, heads, _, head_size = states.shape
    output = mixed_qkv.new_empty(len(mixed_qkv), heads, head_size)
    for step in range(max(lengths)):
        rows = [row for row in range(num_rows) if step < lengths[row]]
        for row in rows:
            previous = step - 1 if step else max(accepted[row] - 1, 0)
            if previous != step:
                states[blocks[row][step]] = states[blocks[row][previous]]
        tokens = torch.tensor([offsets[row] + step for row in rows])
        query, key, value = layer.rearrange_mixed_qkv(mixed_qkv[tokens])
        output[tokens] = compat.cpu_delta_rule_step(
            A_log=layer.A_log,
            dt_bias=layer.dt_bias,
            q=query,
            k=key,
            v=value,
            a=a[tokens],
            b=b[tokens],
            initial_state_source=states,
            initial_state_indices=torch.tensor([blocks[row][step] for row in rows]).int(),
            cu_seqlens=torch.arange(len(rows) + 1, dtype=torch.int32),
            use_qk_l2norm_in_kernel=True,
        ).squeeze(1)
    return output
