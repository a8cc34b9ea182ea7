"""The plan for one rank's model, as plain data.

`check` makes it from a checkpoint's headers, and the engine from the layers that vLLM has built.
Whatever needs to know how a layer runs reads these fields. `table` turns them into text.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels
from anycard.plan.rewrites import Rewrite, RewriteKind

Device = Literal["gpu", "cpu"]
UNKNOWN = "unknown"


@dataclass(frozen=True)
class StockFormat:
    """A quantized format that we do not read. vLLM's own code may load and run it."""

    name: str = UNKNOWN


@dataclass(frozen=True)
class Unquantized:
    """A matrix in the model's own floating-point type, which vLLM's own code loads and runs."""

    bits: int


@dataclass(frozen=True)
class Auxiliary:
    """Norms, biases and the like. They take memory, but are no matrix and have no kernel."""


# A layer that we lower has a WeightLayout.
Layout = WeightLayout | StockFormat | Unquantized | Auxiliary
LAYOUT_TYPES: dict[str, type[Layout]] = {
    "lowered": WeightLayout,
    "stock": StockFormat,
    "unquantized": Unquantized,
    "auxiliary": Auxiliary,
}


@dataclass(frozen=True)
class LayerPlan:
    """How one rank holds and runs a layer. A layer whose parts differ has one for each part."""

    name: str  # vLLM's name for the layer.
    layout: Layout  # How the checkpoint stores it.
    kernel: str | None  # What multiplies by it.
    device: Device
    bytes: int  # The weights, after the rewrites.
    stored_bytes: int  # The same weights in the checkpoint.
    rewrites: tuple[Rewrite, ...] = ()
    # For lowered experts, what routes the tokens. It is `kernel` too, if that is a fused kernel.
    experts_kernel: str | None = None
    extra_bytes: int = 0  # What the kernel keeps besides, such as the order of the columns.
    timed: bool = False  # The kernel was chosen because it was measured fastest on this card.

    @property
    def is_lowered(self) -> bool:
        """Whether the weights are quantized, and we rewrite them for the kernel."""
        return isinstance(self.layout, WeightLayout) and self.layout.quantized

    @property
    def is_on_host(self) -> bool:
        """Whether the weights are in the host's RAM, while the rest of the model is on a card."""
        return bool(self.experts_kernel and card_kernels.named(self.experts_kernel).streams_to)

    def has_rewrite(self, *kinds: RewriteKind) -> bool:
        return any(rewrite.kind in kinds for rewrite in self.rewrites)


@dataclass(frozen=True)
class ModelPlan:
    """`check` plans every layer. The engine plans those that it lowers, and vLLM has the rest."""

    layers: tuple[LayerPlan, ...]
    rotary_bytes: int = 0  # The table of sines and cosines, which all layers share.

    @property
    def bytes(self) -> int:
        """What the rank's own device holds."""
        own = (layer for layer in self.layers if not layer.is_on_host)
        return sum(layer.bytes + layer.extra_bytes for layer in own) + self.rotary_bytes

    @property
    def host_bytes(self) -> int:
        return sum(layer.bytes + layer.extra_bytes for layer in self.layers if layer.is_on_host)

    def to_json(self) -> str:
        """Equal plans give equal text in any process, so the text can key a cache."""
        layers = [_layer_to_json(layer) for layer in self.layers]
        return json.dumps({"layers": layers, "rotary_bytes": self.rotary_bytes})

    @classmethod
    def from_json(cls, text: str) -> "ModelPlan":
        """Reads what `to_json` of the same version of anycard wrote."""
        found = json.loads(text)
        return cls(tuple(map(_layer_from_json, found["layers"])), found["rotary_bytes"])


def _layer_to_json(layer: LayerPlan) -> dict[str, Any]:
    fields = asdict(layer)
    layout = fields["layout"]
    layout["type"] = next(
        name for name, kind in LAYOUT_TYPES.items() if isinstance(layer.layout, kind)
    )
    if "tensors" in layout:
        layout["tensors"] = sorted(layout["tensors"])
    return fields


def _layer_from_json(fields: Mapping[str, Any]) -> LayerPlan:
    layout = dict(fields["layout"])
    layout_type = LAYOUT_TYPES[layout.pop("type")]
    if "tensors" in layout:
        layout["tensors"] = frozenset(layout["tensors"])
    rewrites = tuple(Rewrite(**rewrite) for rewrite in fields["rewrites"])
    return LayerPlan(**{**fields, "layout": layout_type(**layout), "rewrites": rewrites})
