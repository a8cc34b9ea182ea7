"""The n-gram drafter's search, against one that tries every ending in turn."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from anycard_engine.speculation import ngram


def searched(tokens, shortest, longest, count):
    for length in range(longest, shortest - 1, -1):
        for end in range(length, len(tokens)):
            if tokens[end - length : end] == tokens[-length:]:
                return tokens[end : end + count]
    return []


@given(
    tokens=st.lists(st.integers(0, 2), min_size=1, max_size=30),
    lengths=st.tuples(st.integers(1, 6), st.integers(1, 6)).map(sorted),
    count=st.integers(0, 5),
)
def test_the_first_of_the_longest_matches_is_continued(tokens, lengths, count):
    found = ngram.continuation(np.array(tokens, dtype=np.int32), *lengths, count)
    assert found == searched(tokens, *lengths, count)
