"""Drafts by finding the newest tokens earlier in the same request."""

import numpy as np
from numpy.typing import NDArray


def continuation(tokens: NDArray[np.int32], shortest: int, longest: int, count: int) -> list[int]:
    """Up to `count` tokens that followed the longest ending of `tokens` that also occurs earlier.

    The ending has from `shortest` to `longest` tokens. Of equal matches, the first is taken.
    """
    ends = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 1
    while length < longest and len(ends):
        longer = ends[ends >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    if length < shortest or not len(ends):
        return []
    return [int(token) for token in tokens[ends[0] + 1 : ends[0] + 1 + count]]
