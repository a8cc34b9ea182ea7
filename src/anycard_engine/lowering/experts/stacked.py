"""Hands stacked experts to their lowered layers, a matrix at a time.

Each model cuts such tensors up in its own way, and gpt-oss also divides them among the ranks. A
lowered layer needs whole matrices, so these tensors never reach the model's own loader.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from anycard.checkpoint.stacked_experts import StackedTensor
from anycard.plan import names
from anycard_engine.lowering.experts.loading import ExpertLoader


class StackedExperts:
    def __init__(self, stacked: Mapping[str, StackedTensor], layers: Iterable[Any]) -> None:
        """`layers` are this rank's lowered layers, of any kind."""
        self._stacked = stacked
        self._layers = {
            layer.quant_method.matrix_names()[0].rsplit(".", 2)[0]: layer
            for layer in layers
            if isinstance(layer.quant_method, ExpertLoader)
        }

    def takes(self, name: str) -> bool:
        return name in self._stacked and self._stacked[name].layer in self._layers

    def load(self, name: str, tensor: Tensor) -> None:
        stacked = self._stacked[name]
        layer = self._layers[stacked.layer]
        for expert in range(stacked.experts):
            for place, leaf in enumerate(stacked.leaves):
                part = part_of(stacked, tensor, expert, place)
                layer.quant_method.take(layer, expert, names.ROLES[leaf], stacked.suffix, part)

    def takes_matrix(self, name: str) -> bool:
        """A GGUF file's stacks come cut up already, in a form that gpt-oss's loader would skip."""
        found = names.EXPERT.match(name)
        return bool(found and found[1] in self._layers)

    def load_matrix(self, name: str, tensor: Tensor) -> None:
        stack, expert, leaf, suffix = name.rsplit(".", 3)
        layer = self._layers[stack]
        layer.quant_method.take(layer, int(expert), names.ROLES[leaf], suffix, tensor)


def part_of(stacked: StackedTensor, tensor: Tensor, expert: int, place: int) -> Tensor:
    """A view of one expert's matrix. `place` is 0 for gate or down, and 1 for up."""
    part = tensor[expert] if stacked.has_expert_axis else tensor
    if stacked.is_transposed:
        part = part.T
    if part.dim() == 3:
        part = part.flatten(1)
    if not stacked.is_split:
        return part
    return part[place::2] if stacked.is_interleaved else part.chunk(2)[place]
