"""Collects each expert's tensors, and has the kernel's class write this rank's share of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anycard.checkpoint.module_layouts import DAMAGED
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard.plan import layer_plans
from anycard.plan.experts import ExpertsPlan, Matrix, Role
from anycard.plan.model_plan import Device, LayerPlan
from anycard_engine import compat
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.lowering import weight_loaders
from anycard_engine.lowering.rewrite import PADDING

ROLES: dict[str, Role] = {"w1": "gate", "w3": "up", "w2": "down"}
# This rank's experts by local number: each one's matrices, with their names.
Experts = Mapping[int, Mapping[Role, tuple[str, WeightLayout]]]


def count(local: Experts) -> Counter[Matrix]:
    return Counter((role, stored) for one in local.values() for role, (_, stored) in one.items())


def _suffixes(stored: WeightLayout) -> frozenset[str]:
    return stored.tensors | {"bias"} if stored.biased_expert else stored.tensors


def _bias_of(source: StoredMatrix, rows: Tensor) -> Tensor:
    bias = source.tensors["bias"]
    if bias.shape != (source.rows,):
        cause = f"the bias of {source.name} has the shape {list(bias.shape)}, not [{source.rows}]"
        raise AnycardError(cause, DAMAGED)
    return torch.nn.functional.pad(bias, (0, 1))[rows]  # PADDING picks the zero at the end.


class ExpertLoader(weight_loaders.Lowered):
    """The base of every quantization method that runs lowered experts."""

    def prepare(self, plan: ExpertsPlan, local: Experts, dtypes: Mapping[str, torch.dtype]) -> None:
        self.plan = plan
        self.local = local
        self._dtypes = dtypes
        self._arrived: dict[int, dict[Role, dict[str, Tensor]]] = defaultdict(dict)
        self._written: set[int] = set()
        self._placeholders: list[str] = []

    def write(
        self, layer: Any, expert: int, role: Role, source: StoredMatrix, rows: Tensor
    ) -> None:
        """Rewrites `rows` of one of an expert's matrices into the layer's parameters."""
        raise NotImplementedError

    def write_bias(self, layer: Any, expert: int, role: Role, values: Tensor) -> None:
        """For gpt-oss: the bias of each row that `write` was given."""
        raise NotImplementedError

    def open_inlets(self, layer: Any) -> None:
        """Gives the layer empty parameters, through which vLLM sends the checkpoint's tensors."""
        for prefix in ("w13_", "w2_"):
            self._placeholders += weight_loaders.open_all(
                layer, self._dtypes, lambda *a, **k: self._take(layer, *a, **k), prefix
            )

    def close_inlets(self, layer: Any) -> bool:
        """Removes those parameters, which ends the loading. False if it had ended before."""
        if not self._dtypes:
            return False
        self.require_filled()
        for name in self._placeholders:
            delattr(layer, name)
        self._dtypes = {}
        return True

    def _take(
        self,
        layer: Any,
        suffix: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        """The weight loader."""
        return self.take(layer, expert_id, ROLES[shard_id], suffix, loaded_weight)

    def take(self, layer: Any, number: int, role: Role, suffix: str, tensor: Tensor) -> bool:
        """Holds an expert's tensors until all have come, and then lowers it.

        `number` counts the whole model's experts. It returns False for one of another rank's.
        """
        expert = compat.local_expert_id(layer, number)
        if expert < 0:
            return False
        matrices, arrived = self.local[expert], self._arrived[expert]
        name, stored = matrices[role]
        if suffix not in _suffixes(stored) or expert in self._written:
            raise AnycardError(f"nothing takes {name}.{suffix}", "Download the checkpoint again.")
        arrived.setdefault(role, {})[suffix] = weight_loaders.held(tensor)
        if all(arrived.get(r, {}).keys() == _suffixes(s) for r, (_, s) in matrices.items()):
            tensors = self._arrived.pop(expert)
            self.lower(layer, expert, {r: StoredMatrix(*matrices[r], tensors[r]) for r in matrices})
        return True

    def lower(self, layer: Any, expert: int, sources: Mapping[Role, StoredMatrix]) -> None:
        """Writes this rank's share of one expert, which `expert` numbers among the rank's own."""
        down = sources["down"]
        gemm = self.plan.gemms["down", down.stored]
        # This rank's gate and up give just the features that its down reads, in that order.
        channels = down.order[gemm.shard.start : gemm.shard.stop]
        if not self.plan.kernel.ours:  # A fused kernel cannot pad down's input as it runs.
            channels = torch.nn.functional.pad(channels, gemm.padding, value=PADDING)
        for role, source in sources.items():
            expected = gemm.shard.rows if role == "down" else down.stored.columns
            if source.rows != expected:
                raise AnycardError(
                    f"{source.name} has {source.rows} outputs, and its layer needs {expected}",
                    "Check that config.json belongs to these weights.",
                )
            rows = torch.arange(expected, device="cpu") if role == "down" else channels
            self.write(layer, expert, role, source, rows)
            if source.stored.biased_expert:
                # The ranks' outputs are added up, so only the first adds down's bias.
                if role == "down" and gemm.shard.start > 0:
                    rows = torch.full_like(rows, PADDING)
                self.write_bias(layer, expert, role, _bias_of(source, rows))
        self._written.add(expert)

    @property
    def supports_eplb(self) -> bool:
        return False  # Redundant experts would need their tensors more than once.

    def matrix_names(self) -> list[str]:
        return [name for expert in self.local.values() for name, _ in expert.values()]

    def missing(self) -> list[str]:
        return [
            f"{name}.{suffix}"
            for expert in sorted(self.local.keys() - self._written)
            for role, (name, stored) in self.local[expert].items()
            for suffix in sorted(_suffixes(stored) - self._arrived[expert].get(role, {}).keys())
        ]

    def layer_plans(self, name: str, device: Device) -> list[LayerPlan]:
        return list(layer_plans.of_experts(name, self.plan, count(self.local), device))
