"""Plans the experts that a GPU's rank keeps in the host's RAM, and the buffers that they need.

Every layer is split alike: the card has its first experts and the host has the rest. So both have
work in each layer, and can do it at the same time.
"""

import math
from collections import Counter
from dataclasses import replace

from anycard.checkpoint.encodings import BLOCK
from anycard.checkpoint.weight_layout import ceil_div
from anycard.plan import card_kernels, experts, gemm
from anycard.plan.card_kernels import CardKernels
from anycard.plan.experts import ExpertsPlan, Matrix

OPTION = "host-experts"
STREAM_OPTION = "stream-experts-from"
# Streaming takes as long for any batch, while the CPU's time grows with each token. At 20 GB/s
# over PCIe and 0.6 trillion multiplications a second on the CPU, they are equal near this many
# tokens for each expert.
STREAMED_TOKENS_PER_EXPERT = 16
STAGING_BUFFERS = 2  # The card computes from one while the next layer arrives in the other.
# In a longer step the CPU's work dwarfs the launches that a graph would save.
MOST_TOKENS_IN_A_GRAPH = 64


def count(asked: int, own: int, total: int) -> int:
    """How many of a rank's `own` experts go to the host, if `asked` of a layer's `total` do."""
    return min(own, ceil_div(asked * own, total))


def plan(matrices: Counter[Matrix], rank: int = 0, ranks: int = 1) -> ExpertsPlan | None:
    """None if the CPU's kernel cannot take every matrix, as with integers in groups of 16.

    The card's Triton kernels take these same matrices when they are streamed, so one copy does.
    """
    kernel = card_kernels.card("cpu").linear[0]
    shards = experts.shards_of(matrices, rank, ranks)
    gemms = {}
    for role, stored in matrices:
        planned = next(gemm.candidates(stored, shards[role], [kernel], slack=math.inf), None)
        if planned is None or planned.columns % BLOCK:
            return None
        gemms[role, stored] = planned
    return ExpertsPlan(card_kernels.for_host_experts(), gemms)


def card_kernels_beside(card: CardKernels) -> CardKernels:
    """The kernels that can run the card's part of a split layer."""
    return replace(card, experts=tuple(one for one in card.experts if one.maps_experts))


def streams_from(asked: int | None, total: int, routed: int, batch_tokens: int) -> int | None:
    """The fewest tokens in a step for which the experts are streamed. None if they never are.

    `asked` is the user's own number. Each token is routed to `routed` of a layer's `total` experts.
    """
    tokens = STREAMED_TOKENS_PER_EXPERT * total // max(routed, 1) if asked is None else asked
    return tokens if 0 < tokens <= batch_tokens else None
