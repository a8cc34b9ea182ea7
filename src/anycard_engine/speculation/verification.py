"""Puts drafts into a batch, and keeps those that the model would have written itself.

vLLM's sampler draws a token after each draft token, with noise that depends only on the request's
seed and the position. A draft stands while it equals the token drawn in its place. So every token
that is kept is the model's own draw, and any sampling setting has the effect it has without drafts.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NO_TOKEN = -1


def add_drafts(batch: Any, drafts: Mapping[str, Sequence[int]], newest_tokens: Tensor) -> None:
    """Writes each request's drafts after its newest token, and asks for the logits of them all."""
    ends = batch.query_start_loc_np[1:]
    counts = np.ones(batch.num_reqs, dtype=np.int32)
    input_ids = batch.input_ids.numpy()
    for row, request in enumerate(batch.req_ids):
        if draft := drafts.get(request):
            counts[row] += len(draft)
            newest = int(newest_tokens[batch.idx_mapping_np[row]])
            input_ids[ends[row] - counts[row] : ends[row]] = [newest, *draft]
    offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    within = (np.arange(offsets[-1]) - offsets[:-1].repeat(counts)).astype(np.int32)
    batch.cu_num_logits_np = offsets
    batch.cu_num_logits = torch.from_numpy(offsets)
    batch.expanded_local_pos = torch.from_numpy(within)
    batch.expanded_idx_mapping = torch.from_numpy(batch.idx_mapping_np.repeat(counts))
    batch.logits_indices = torch.from_numpy((ends - counts).repeat(counts) + within).long()


def draft_counts(batch: Any) -> NDArray[np.int32]:
    counts: NDArray[np.int32] = np.diff(batch.cu_num_logits_np) - 1
    return counts


def keep_accepted(output: Any, batch: Any) -> None:
    """Changes the sampler's `output` from one row for each position to one for each request."""
    drawn = output.sampled_token_ids.flatten().tolist()
    given = batch.input_ids[batch.logits_indices].tolist()
    offsets = batch.cu_num_logits_np.tolist()
    width = int(draft_counts(batch).max()) + 1
    rows, kept, rejected, nans = [], [], [], []
    for row, is_sampled in enumerate(output.num_sampled.tolist()):
        first, end = offsets[row], offsets[row + 1]
        stop = first + 1
        while stop < end and given[stop] == drawn[stop - 1]:
            stop += 1
        rows.append(drawn[first:stop] + [NO_TOKEN] * (width - (stop - first)))
        kept.append(stop - first if is_sampled else 0)  # An unfinished prompt gives no token.
        rejected.append(end - stop)
        if output.num_nans is not None:
            nans.append(output.num_nans[first:stop].sum())
    output.sampled_token_ids = output.sampled_token_ids.new_tensor(rows)
    output.num_sampled = output.num_sampled.new_tensor(kept)
    output.num_rejected = output.num_rejected.new_tensor(rejected)
    if nans:
        output.num_nans = torch.stack(nans)
