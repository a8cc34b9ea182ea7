"""Hands a step's activations to the CPU, and its answer back to the card.

A graph replays only the card's work. So each half of the hand-off is a break in the graph, and the
card's own experts are the piece between the two. A break must read and write the same addresses at
every replay, which is why these buffers are made once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.utils import torch_utils
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from anycard_engine.kernels import packed

Compute = Callable[[Tensor, Tensor, Tensor], Tensor]


class Side(NamedTuple):
    """The buffers on the card, or those on the host. Each has a row for each token."""

    request: Tensor  # Bytes. The next three are views of it, so that one copy carries them.
    x: Tensor
    weights: Tensor
    ids: Tensor
    answer: Tensor

    @classmethod
    def allocate(
        cls, tokens: int, hidden: int, routed: int, dtype: torch.dtype, device: torch.device
    ) -> "Side":
        is_pinned = device.type == "cpu" and torch_utils.PIN_MEMORY

        def zeros(width: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(tokens, width, dtype=dtype, device=device, pin_memory=is_pinned)

        widths = [hidden * dtype.itemsize, 4 * routed, 4 * routed]
        request = zeros(sum(widths), torch.uint8)
        x, weights, ids = torch.split(request, widths, 1)
        views = x.view(dtype), weights.view(torch.float32), ids.view(torch.int32)
        return cls(request, *views, answer=zeros(hidden, dtype))

    def first(self, tokens: int) -> "Side":
        return Side(*(buffer[:tokens] for buffer in self))


class Exchange:
    """All layers share one. Call `send`, then launch the card's own work, and then `receive`."""

    def __init__(
        self,
        *,
        tokens: int,
        hidden: int,
        routed: int,
        dtype: torch.dtype,
        device: torch.device,
        threads: int,
    ) -> None:
        self.card = Side.allocate(tokens, hidden, routed, dtype, device)
        self.host = Side.allocate(tokens, hidden, routed, dtype, torch.device("cpu"))
        self._sent = torch.get_device_module(device).Event()
        self._threads = threads
        # These are kept, since each layer of each step would otherwise slice ten tensors.
        self._slices: dict[int, tuple[Side, Side]] = {}

    def send(self, x: Tensor, weights: Tensor, ids: Tensor) -> None:
        card, _ = self._sides(len(x))
        card.x.copy_(x)
        card.weights.copy_(weights)
        card.ids.copy_(ids)
        self._start(len(x))

    def receive(self, compute: Compute, tokens: int) -> Tensor:
        """What `compute` makes of the last request, on the card. The next layer overwrites it."""
        self._finish(compute, tokens)
        return self._sides(tokens)[0].answer

    def _sides(self, tokens: int) -> tuple[Side, Side]:
        if tokens not in self._slices:
            self._slices[tokens] = self.card.first(tokens), self.host.first(tokens)
        return self._slices[tokens]

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _start(self, tokens: int) -> None:
        card, host = self._sides(tokens)
        host.request.copy_(card.request, non_blocking=True)
        self._sent.record()

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _finish(self, compute: Compute, tokens: int) -> None:
        card, host = self._sides(tokens)
        # This waits for the request alone, and not for the card's experts behind it. The last
        # answer was ahead of the request in the stream, so its buffer is free again too.
        with gpu_sync_allowed():
            self._sent.synchronize()
        before = packed.use_threads(self._threads)
        try:
            host.answer.copy_(compute(host.x, host.weights, host.ids))
        finally:
            packed.use_threads(before)
        card.answer.copy_(host.answer, non_blocking=True)
