"""A layer of experts of which the card holds the first, and the host holds the rest."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExpertsOrder

from anycard.plan.experts import Role
from anycard.plan.model_plan import Device, LayerPlan
from anycard_engine import compat
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.lowering.experts.host.exchange import Exchange
from anycard_engine.lowering.experts.host.pool import HostExperts
from anycard_engine.lowering.experts.host.streaming import Streamer
from anycard_engine.lowering.experts.loading import ExpertLoader


def _local_ids(layer: Any) -> list[int]:
    """For each of the model's experts, its number on this rank, or -1."""
    return [compat.local_expert_id(layer, number) for number in range(layer.global_num_experts)]


def keep_first(layer: Any, count: int) -> None:
    """Leaves the layer its first `count` experts. To its kernel, the rest are on another rank."""
    kept = [local if local < count else -1 for local in _local_ids(layer)]
    compat.set_expert_map(layer, torch.tensor(kept, dtype=torch.int32))
    layer.local_num_experts = layer.moe_config.num_local_experts = count


class SplitExperts(ExpertLoader, FusedMoEMethodBase):  # type: ignore[misc]
    """`card` is the method for the card's experts, if it has any."""

    # `start.connect` sets these, once it knows all of the layers.
    exchange: Exchange
    streamer: Streamer | None = None
    streams_from = 0

    def __init__(self, moe: Any, card: Any, host: HostExperts, can_stream: bool) -> None:
        super().__init__(moe)
        self.card, self.host, self.can_stream = card, host, can_stream
        self.kept = 0 if card is None else len(card.local)
        self.hidden = host.plan.down.shard.rows

    def maybe_roundup_sizes(self, *sizes: Any, **options: Any) -> Any:
        if self.card is None:
            return super().maybe_roundup_sizes(*sizes, **options)
        return self.card.maybe_roundup_sizes(*sizes, **options)

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        if self.card is not None:
            self.card.create_weights(layer, **sizes)
        self.host.open(layer, sizes["params_dtype"])
        on_host = [max(local - self.kept, -1) for local in _local_ids(layer)]
        self.host_ids = [number for number, local in enumerate(on_host) if local >= 0]
        # The router gives padding the id -1, which finds the last entry.
        host_map = torch.tensor([*on_host, -1], dtype=torch.int32)
        layer.register_buffer("host_expert_map", host_map, persistent=False)
        self.open_inlets(layer)  # These take the place of the card's own.

    def lower(self, layer: Any, expert: int, sources: Mapping[Role, StoredMatrix]) -> None:
        if expert < self.kept:
            self.card.lower(layer, expert, sources)
        else:
            self.host.lower(self.host.layer, expert - self.kept, sources)
        self._written.add(expert)

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.close_inlets(layer):
            return
        self.host.finish()
        if self.card is not None:
            self.card.process_weights_after_loading(layer)
            self.moe_quant_config = self.card.moe_quant_config

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return None if self.card is None else self.card.get_fused_moe_quant_config(layer)

    def layer_plans(self, name: str, device: Device) -> list[LayerPlan]:
        on_card = [] if self.card is None else self.card.layer_plans(name, device)
        return [*on_card, *self.host.layer_plans(name, "cpu")]

    @property
    def mk_can_overlap_shared_experts(self) -> bool:
        """vLLM then leaves the shared experts to `apply`, which runs them while the CPU works.

        It would otherwise start them on a second stream, and a graph cannot break while that runs.
        """
        return True

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        # The card's kernel may have had `x` padded, and may overwrite it. So the host's turn is first.
        request = self.request_for(layer, x, topk_weights, topk_ids)
        answer = None
        if self.streamer and len(x) >= self.streams_from:
            answer = self.streamer.compute(self.host, *request)
        else:
            self.exchange.send(*request)
        if shared_experts is not None:
            shared_experts(shared_experts_input, SharedExpertsOrder.MK_INTERNAL_OVERLAPPED)
        out = None if self.card is None else self._on_card(layer, x, topk_weights, topk_ids)
        if answer is None:
            answer = self.exchange.receive(self.host.compute, len(x))
        if out is None:
            return answer.clone()
        self._unpadded(out).add_(answer)
        return out

    def request_for(
        self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A step's inputs as the host's experts take them, whether or not they are streamed."""
        return self._unpadded(x), weights, layer.host_expert_map[ids]

    def _unpadded(self, states: Tensor) -> Tensor:
        return states if states.shape[1] == self.hidden else states[:, : self.hidden]

    def _on_card(self, layer: Any, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        # Intel's kernel looks every id up in the map, so padding goes to an expert that it skips.
        ids = torch.where(ids < 0, self.host_ids[0], ids)
        out: Tensor = self.card.apply(
            layer=layer,
            x=x,
            topk_weights=weights,
            topk_ids=ids,
            shared_experts=None,
            shared_experts_input=None,
        )
        return out


def layers_of(model: torch.nn.Module) -> list[Any]:
    """The model's split layers, in order."""
    modules = model.modules()
    return [one for one in modules if isinstance(vars(one).get("quant_method"), SplitExperts)]
