"""One layer's experts in the host's RAM, in the layout of our CPU kernel, which computes them."""

from typing import Any

import torch
from torch import Tensor, nn

from anycard.plan.experts import Role
from anycard.plan.gemm import Gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import packed
from anycard_engine.lowering import rewrite
from anycard_engine.lowering.experts.general import GeneralExperts
from anycard_engine.lowering.experts.host import activation, memory
from anycard_engine.lowering.experts.stacks import ExpertsInStacks
from anycard_engine.lowering.linear_kernels import cpu_packed
from anycard_engine.lowering.rewrite import Buffers

PANELLED = ("words", "scales", "zeros", "sub_scales")


def is_in_panels(gemm: Gemm, field: str) -> bool:
    """Whether the host holds this one of a matrix's `Buffers` as `packed.in_panels` gives it."""
    return gemm.bits < 16 and field in PANELLED


def side_layer(method: GeneralExperts, like: Any, dtype: torch.dtype) -> Any:
    """A layer for `method`, whose tensors have no memory yet, with the activation of `like`.

    It is no part of the model, since vLLM's loader would move its parameters to the card and back.
    """
    layer: Any = nn.Module()
    layer.layer_name, layer.activation, layer.expert_map = like.layer_name, like.activation, None
    layer.apply_router_weight_on_input = like.apply_router_weight_on_input
    with torch.device("meta"):
        method.create_weights(layer, dtype)
    return layer


class HostExperts(ExpertsInStacks):
    """Call `open`, then `lower` for each expert, then `finish`, and then `compute`."""

    def open(self, like: Any, dtype: torch.dtype) -> None:
        packed.library()  # If the CPU cannot run it, that is said before the load.
        self.dtype, self.card = dtype, torch.get_default_device()
        self.layer = side_layer(self, like, dtype)
        self.block = memory.HostBlock(memory.size_of(self.layer))
        memory.bind(self.layer, self.block.data)
        for stack in self.layer.stacks:
            stack.slots.copy_(torch.tensor(stack.places, device="cpu"))

    def write_matrix(self, target: Buffers, source: StoredMatrix, gemm: Gemm, rows: Tensor) -> None:
        """The card rewrites the matrix, as it does its own, and sends it back."""
        with torch.device("cpu") if rewrite.works_on_host() else self.card:
            written = Buffers.allocate(gemm, self.dtype)
        rewrite.write(written, source, gemm, rows)
        for field, into, tensor in zip(Buffers._fields, target, written, strict=True):
            if into is not None and tensor is not None:
                laid_out = packed.in_panels(tensor) if is_in_panels(gemm, field) else tensor
                into.copy_(laid_out.view(into.shape))

    def finish(self) -> None:
        experts = [
            [self._matrix(expert, role) for role in self._roles] for expert in sorted(self.local)
        ]
        self._gate_up, self._down = packed.gate_up_and_down(experts)
        self._is_one_call = self.is_plain_swiglu(self.layer)

    def _matrix(self, expert: int, role: Role) -> packed.Matrix:
        stack = self.stack_of(self.layer, expert, role)
        gemm, buffers = stack.gemm, stack.matrix_of(expert)
        if gemm.bits == 16:
            plain = packed.Matrix.plain(buffers.words)
            assert plain is not None
            return plain
        panels = buffers.words.view(gemm.rows // packed.PANEL, -1, packed.PANEL)
        gather = None if stack.gather is None else stack.gather[stack.places[expert]]
        return cpu_packed.matrix_of(
            gemm, buffers._replace(words=panels), gather, gemm.shard.columns
        )

    def compute(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """Each token's weighted sum. `ids` count the host's experts, and -1 adds nothing."""
        if self._is_one_call:
            return packed.mixture(self._gate_up, self._down, x, weights, ids)
        return self.apply(self.layer, x, weights, ids)

    def run_pairs(self, layer: Any, x: Tensor, ids: Tensor) -> Tensor:
        return self._down(self.activate(layer, self._gate_up(x, ids), ids), ids)

    def apply_activation(self, layer: Any, projected: Tensor) -> Tensor:
        return activation.apply(layer.activation, self._activation, projected).to(projected.dtype)
