"""For a long step: copies the host's experts to the card a layer ahead, and computes them there.

A layer arrives in one buffer in the CPU's layout, and is unpacked into another in the layout of
our Triton kernels. The next layer then arrives while the card computes this one.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from anycard.plan import card_kernels
from anycard.plan.experts import ExpertsPlan
from anycard_engine.kernels import packed
from anycard_engine.lowering import kernel_registry
from anycard_engine.lowering.experts.host import memory
from anycard_engine.lowering.experts.host.pool import HostExperts, is_in_panels, side_layer


def plan_of(host: ExpertsPlan) -> ExpertsPlan:
    """The same matrices on our Triton kernels, which take no padding after the rows."""
    kernel = host.kernel.streams_to
    gemms = {
        matrix: gemm if gemm.bits == 16 else replace(gemm, kernel=kernel, rows=gemm.shard.rows)
        for matrix, gemm in host.gemms.items()
    }
    return ExpertsPlan(card_kernels.named(kernel), gemms)


class _OnCard:
    """A pool's experts as the card computes them, in buffers that all layers share."""

    def __init__(self, pool: HostExperts, landing: Tensor, working: Tensor) -> None:
        plan = plan_of(pool.plan)
        self.method = kernel_registry.implementation(plan.kernel)(pool.moe)
        self.method.prepare(plan, pool.local, {})
        self.layer = side_layer(self.method, pool.layer, pool.dtype)
        memory.bind(self.layer, working)
        self._copies: list[tuple[Tensor, Tensor, bool]] = []
        targets = memory.tensors_of(self.layer)
        for name, source in memory.views(pool.layer, landing).items():
            path, _, field = name.rpartition(".")
            gemm = getattr(self.layer.get_submodule(path), "gemm", None)  # A bias has none.
            is_panelled = gemm is not None and is_in_panels(gemm, field)
            self._copies.append((targets[name].data, source, is_panelled))

    def unpack(self) -> None:
        for target, source, is_panelled in self._copies:
            if is_panelled:
                packed.copy_from_panels(target, source)
            else:
                target.copy_(source[:, : target.shape[1]] if source.dim() > 1 else source)


class Streamer:
    def __init__(self, pools: Sequence[HostExperts], device: torch.device) -> None:
        """`pools` are in the order in which a step runs them."""
        size = max(len(pool.block.data) for pool in pools)
        self.landing = torch.empty(size, dtype=torch.uint8, device=device)
        self.working = torch.empty_like(self.landing)
        self._on_card = {pool: _OnCard(pool, self.landing, self.working) for pool in pools}
        self._after = dict(pairwise(pools))
        self._driver = torch.get_device_module(device)
        self._copies = self._driver.Stream()
        self._arrived, self._unpacked = self._driver.Event(), self._driver.Event()
        self._fetched: HostExperts | None = None  # What `landing` holds, or soon will.
        for pool in pools:
            pool.block.pin()

    def compute(self, pool: HostExperts, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        """As `pool.compute`, with all tensors on the card."""
        if self._fetched is not pool:
            self._fetch(pool)
        # The host waits, and not just the stream. If a copy is staged through another buffer, as
        # torch may on Arc, a host that ran ahead would hold such a buffer for every layer.
        with gpu_sync_allowed():
            self._arrived.synchronize()
        on_card = self._on_card[pool]
        on_card.unpack()
        self._unpacked.record()
        out: Tensor = on_card.method.apply(on_card.layer, x, weights, ids)
        if pool in self._after:
            self._fetch(self._after[pool])
        return out

    def _fetch(self, pool: HostExperts) -> None:
        with self._driver.stream(self._copies):
            self._unpacked.wait()
            self.landing[: len(pool.block.data)].copy_(pool.block.data, non_blocking=True)
            self._arrived.record()
        self._fetched = pool
