"""Finds each module's layout from its tensors' headers and the quantization config."""

from collections import defaultdict
from dataclasses import replace

from anycard.checkpoint import stacked_experts
from anycard.checkpoint.formats import ggml, registry
from anycard.checkpoint.formats.module import (
    DAMAGED,
    FLOATS,
    INPUT_TENSORS,
    OTHER_TENSORS,
    QuantizedModule,
    Tensors,
)
from anycard.checkpoint.formats.settings import QuantConfig
from anycard.checkpoint.headers import Headers, Tensor
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError

__all__ = ["DAMAGED", "FLOATS", "OTHER_TENSORS", "ModuleLayouts"]


class ModuleLayouts:
    def __init__(self, headers: Headers, claims: QuantConfig) -> None:
        """`claims` gives what the quantization config says of a module."""
        self.modules: dict[str, dict[str, Tensor]] = {}
        # The tensors of stacked experts that we lower. `modules` has their parts instead of them.
        self.stacked = {
            name: stacked
            for name, stacked in stacked_experts.find(headers).items()
            if claims(f"{stacked.layer}.0.down_proj")
        }
        self._biased_layers = {one.layer for one in self.stacked.values() if one.is_interleaved}
        for name, tensor in headers.items():
            if stacked := self.stacked.get(name):
                for module, part in stacked_experts.unstacked(stacked, tensor.dtype):
                    self.modules.setdefault(module, {})[stacked.suffix] = part
            else:
                module, _, suffix = name.rpartition(".")
                self.modules.setdefault(module, {})[suffix] = tensor
        self.claim = claims
        # Where shapes overruled the config: the modules, by what was overruled.
        self.disagreements: dict[str, list[str]] = defaultdict(list)

    def is_matrix(self, module: str) -> bool:
        """Whether `module` looks like a matrix in 16 bits, or in a format that we lower."""
        tensors = self.modules[module]
        weight = tensors.get("weight")
        if weight and weight.dtype in FLOATS:
            return len(weight.shape) == 2
        settings = self.claim(module)
        # Beside a quantized `weight`, only a format that keeps its codes there can read it.
        formats = [f for f in registry.LOWERED.values() if not weight or f.codes == "weight"]
        return any(format.is_matrix(tensors, settings) for format in formats)

    def columns(self, module: str) -> int | None:
        """The inputs of `module`, as far as headers show. The engine asks its layer instead."""
        tensors = self.modules[module]
        for suffix in registry.GROUP_INDEXES:
            if suffix in tensors and tensors[suffix].shape:
                return tensors[suffix].shape[0]
        settings = self.claim(module)
        counts = (format.columns(tensors, settings) for format in registry.LOWERED.values())
        return next((count for count in counts if count is not None), None)

    def stored(self, module: str, columns: int) -> WeightLayout | None:
        """The layout of `module`, which takes `columns` inputs, or None if we do not lower it."""
        tensors = {k: v for k, v in self.modules[module].items() if k not in OTHER_TENSORS}
        weight = tensors.get("weight")
        if weight and weight.dtype in FLOATS and not tensors.keys() & registry.QUANTIZED_SUFFIXES:
            return WeightLayout.plain(weight.shape[0] if weight.shape else 0, columns)
        settings = self.claim(module)
        if settings is None:
            return None

        def report_overruled(what: str) -> None:
            self.disagreements[what].append(module)

        format = next((f for f in registry.LOWERED.values() if f.holds(tensors, settings)), None)
        if format is None:
            _require_whole(module, tensors)
            return None
        layout = format.layout(
            QuantizedModule(module, tensors, settings, columns, report_overruled)
        )
        if settings.method == ggml.NAME:
            # Its experts come one by one, and only gpt-oss's have biases.
            is_biased = ".experts." in module and "bias" in self.modules[module]
        else:
            is_biased = module.rsplit(".", 2)[0] in self._biased_layers
        return replace(layout, biased_expert=True) if is_biased else layout


def _require_whole(module: str, tensors: Tensors) -> None:
    """A module in no format of ours is left to vLLM, unless it is damaged in any format."""
    if registry.lacks_codes(tensors):
        raise AnycardError(f"the checkpoint has no {module}.weight", DAMAGED)
    if codes := registry.quantized_codes(tensors):
        is_scaled = any("scale" in suffix for suffix in tensors.keys() - INPUT_TENSORS)
        if codes.dtype in ("F8_E4M3", "U8") and not is_scaled:
            raise AnycardError(f"the checkpoint has no {module}.weight_scale", DAMAGED)
    elif "weight" in tensors:
        raise AnycardError(
            f"{module}.weight is {tensors['weight'].dtype}, and yet it has a scale",
            "Use an export that holds the quantized weights, and not their 16-bit originals.",
        )
