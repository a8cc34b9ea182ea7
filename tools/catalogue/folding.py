"""Writes a checkpoint's headers as patterns, which `anycard.pick.catalogue` reads back."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from anycard.checkpoint.headers import Headers, Tensor

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
Numbers = tuple[int, ...]


def tensors(headers: Headers) -> dict[str, str]:
    """Such as {"layers.{0-2,4}.mlp.up_proj.weight": "BF16 8192 2048"}."""
    alike: dict[tuple[str, Tensor], set[Numbers]] = defaultdict(set)
    for name, tensor in headers.items():
        alike[NUMBER.sub("{}", name), tensor].add(tuple(map(int, NUMBER.findall(name))))
    return {
        pattern: " ".join([tensor.dtype, *map(str, tensor.shape)])
        for (template, tensor), numbers in alike.items()
        for pattern in _patterns(template, numbers)
    }


def names(listed: Iterable[str]) -> list[str]:
    return list(tensors(dict.fromkeys(listed, Tensor("U8", ()))))


def _patterns(template: str, numbers: set[Numbers]) -> Iterator[str]:
    axes = [sorted(set(axis)) for axis in zip(*numbers, strict=True)]
    if math.prod(map(len, axes)) == len(numbers):
        yield template.format(*map(_ranges, axes))
        return
    for first in axes[0]:  # The layers differ in their experts, so each gets its own pattern.
        rest = {one[1:] for one in numbers if one[0] == first}
        yield from _patterns(template.replace("{}", str(first), 1), rest)


def _ranges(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    texts = (f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"{{{','.join(texts)}}}"


def grouped(patterns: dict[str, str]) -> dict[str, dict[str, str]]:
    """The same, with each name cut after its last number, so that the start is written once."""
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for pattern, tensor in patterns.items():
        start, _, end = pattern.rpartition("}")
        groups[f"{start}}}" if start else ""][end] = tensor
    return dict(groups)
