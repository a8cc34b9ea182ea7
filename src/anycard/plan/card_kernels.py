"""The registry of kernels: each one's record, and each card's list, from `configs/kernels.yaml`.

Plans, logs and stored results refer to a kernel by its name. `named` gives the record.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import yaml

from anycard.checkpoint.encodings import EncodingName
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.hardware import catalog
from anycard.resources import CONFIGS

EXPERTS_SUFFIX = "Experts"  # A fused kernel of vLLM's is named for its backend, with this ending.


@dataclass(frozen=True)
class Kernel:
    name: str

    # The layouts that it takes.
    symmetric_bits: tuple[int, ...] = ()
    asymmetric_bits: tuple[int, ...] = ()
    tiles: tuple[tuple[int, ...], ...] = ()  # A matrix must be whole tiles of one of these shapes.
    groups: tuple[int, ...] = ()  # The group sizes that it takes.
    group_multiple: int = 0  # It also takes every group size that is a multiple of this.
    channel_wise: bool = False  # It takes one scale for each output, whatever the in features.

    # How the planner treats it.
    # A tuned kernel is tried first, but only if the layer grows little on it. Unless its record
    # says otherwise, every kernel that is not a fallback is tuned.
    tuned: bool = True
    ours: bool = False  # It is not vLLM's. Ours accept a last group smaller than the group size.
    pads: bool = False  # A narrow layer is padded to its tiles at any cost, as in stock vLLM.
    for_experts: bool = False  # It runs a layer of routed experts, and not a linear layer.
    fallback: str = ""  # For a slow fallback, the end of the sentence "These layers ...".
    last_resort: bool = False  # It needs only torch, and is used on any card where the rest fail.
    uses_linear_kernels: bool = False  # It runs each expert's matrices on the linear kernels.
    batches_experts: bool = False  # A linear kernel that can run all of the experts in one call.
    # It skips the experts that `expert_map` marks as absent, so it can share a layer with the host.
    maps_experts: bool = False
    batch_invariant: bool = False  # It follows VLLM_BATCH_INVARIANT. Only ours are marked.

    # What it keeps in memory besides the codes and the 16-bit scales.
    zero_point_bits: int = 0  # The size of each zero point, if not that of a code.
    always_has_zero_points: bool = False  # It makes them for symmetric weights too.

    # How the engine reaches it.
    moe_backend: str = ""  # The value of --moe-backend that makes vLLM choose it.
    # "module:Class" in anycard_engine/lowering/linear_kernels, or in experts beside it. A kernel
    # of vLLM's that is used just as vLLM uses it needs none.
    implementation: str = ""

    # What it takes besides integers with 16-bit activations. A float encoding has one bit width,
    # and all but `fp8` have one group size, so the limits above on those do not apply to them.
    encodings: tuple[EncodingName, ...] = ("int",)
    quantizes_inputs: bool = False  # It rounds the activations, so the checkpoint must expect that.
    square_blocks: bool = False  # A group's scale is shared by as many rows as it has columns.
    biased_experts: bool = False  # A fused kernel for gpt-oss's experts, and for no others.
    gated_only: bool = False  # A fused kernel that needs each expert to have both gate and up.
    gate_up_tile: int = 1  # A fused kernel needs gate and up together to be a multiple of this.
    needs_bfloat16: bool = False  # It does not run with float16 activations.
    scale_bits: int = 0  # The size in which it keeps a scale, if not that of the encoding.
    linear_backend: str = ""  # The value of --linear-backend that asks for it.
    # vLLM's class, if we ask for that very one. vLLM itself chooses among the kernels without it.
    vllm_class: str = ""
    bias_bits: int = 0  # The size in which it keeps experts' biases, if not the activations'.

    # What a family's list may say of a kernel for experts.
    in_reserve: bool = False  # Ours runs in its place, unless it is asked for or ours cannot.
    # It is the card's own path for integers that no tuned kernel takes, so there it is not called
    # a slow fallback. Nor is it called tuned, as it has not been timed on the card.
    untimed: bool = False

    # Only the kernel for experts in the host's RAM has this: the one that runs them on the card.
    streams_to: str = ""

    def suits(self, stored: WeightLayout) -> bool:
        """Whether it computes what a matrix of this kind means, shapes aside."""
        if stored.encoding not in self.encodings:
            return False
        if self.for_experts and not self.ours and self.biased_experts != stored.biased_expert:
            return False
        return stored.quantized_inputs or not self.quantizes_inputs

    def takes(self, bits: int, symmetric: bool) -> bool:
        return bits in (self.symmetric_bits if symmetric else self.asymmetric_bits)

    def takes_group(self, group: int) -> bool:
        is_multiple = self.group_multiple > 0 and group % self.group_multiple == 0
        return is_multiple or group in self.groups

    def extra_bits_per_group(self, bits: int, symmetric: bool) -> int:
        """What its zero points cost beyond the usual: none if symmetric, or else `bits` each."""
        kept = self.zero_point_bits or bits
        if symmetric:
            return kept if self.always_has_zero_points else 0
        return kept - bits


@dataclass(frozen=True)
class CardKernels:
    """Kernels are in order of preference, and the last of each kind takes any layout."""

    architecture: str
    linear: tuple[Kernel, ...]
    experts: tuple[Kernel, ...]

    def only_ours(self) -> "CardKernels":
        """For an embedding, whose rows cannot be looked up in the layout of a vendor's kernel."""
        return replace(self, linear=tuple(kernel for kernel in self.linear if kernel.ours))

    def for_dtype(self, dtype: object) -> "CardKernels":
        """Only the kernels that take activations of `dtype`, which is torch's or its name."""
        if str(dtype).endswith("bfloat16"):
            return self
        linear = tuple(kernel for kernel in self.linear if not kernel.needs_bfloat16)
        experts = tuple(kernel for kernel in self.experts if not kernel.needs_bfloat16)
        return replace(self, linear=linear, experts=experts)

    def with_reserves(self) -> "CardKernels":
        """The same kernels, with none held in reserve."""
        return replace(self, experts=tuple(replace(one, in_reserve=False) for one in self.experts))

    def for_options(self, *, has_lora: bool, moe_backend: str) -> "CardKernels":
        """Our experts take no LoRA, and a --moe-backend asks for a kernel of vLLM's."""
        return self.with_reserves() if has_lora or moe_backend not in ("", "auto") else self


@cache
def registry() -> Mapping[str, Kernel]:
    """Every kernel that has a record, by name."""
    return {
        name: _record(name, fields, for_experts=kind == "experts")
        for kind in ("linear", "experts")
        for name, fields in _config()[kind].items()
    }


def named(name: str) -> Kernel:
    """vLLM may choose a kernel that has no record. It counts as tuned, and is never planned for."""
    return registry().get(name) or Kernel(name, for_experts=name.endswith(EXPERTS_SUFFIX))


def of_moe_backend(backend: str) -> Kernel:
    """The fused kernel behind a member of vLLM's `WNA16MoEBackend`, such as `MARLIN`."""
    for_integers = (kernel for kernel in registry().values() if "int" in kernel.encodings)
    listed = (kernel for kernel in for_integers if kernel.moe_backend == backend.lower())
    return next(listed, None) or named(backend + EXPERTS_SUFFIX)


def for_host_experts() -> Kernel:
    return next(kernel for kernel in registry().values() if kernel.streams_to)


def last_resort(*, for_experts: bool) -> Kernel:
    kernels = registry().values()
    return next(one for one in kernels if one.last_resort and one.for_experts == for_experts)


@cache
def card(name: str) -> CardKernels:
    """The card with the id `name`, such as `rtx-5090`, or an architecture such as `sm_120`."""
    families = _config()["families"]
    family = name if name in families else catalog.architecture_of(name).kernels
    return CardKernels(
        family,
        linear=tuple(map(_member, families[family]["linear"])),
        experts=tuple(map(_member, families[family]["experts"])),
    )


@cache
def _config() -> Any:
    return yaml.safe_load((CONFIGS / "kernels.yaml").read_bytes())


def _record(name: str, fields: Mapping[str, Any], for_experts: bool) -> Kernel:
    values = {field: _frozen(value) for field, value in fields.items()}
    values.setdefault("tuned", "fallback" not in fields)
    return Kernel(name, for_experts=for_experts, **values)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _member(entry: str | Mapping[str, Any]) -> Kernel:
    """One kernel of a family's list, which may change some of its fields or limit its bit widths."""
    if isinstance(entry, str):
        return registry()[entry]
    kernel = registry()[entry["name"]]
    if "only_bits" not in entry:
        return replace(kernel, **{field: _frozen(value) for field, value in entry.items()})
    allowed = entry["only_bits"]
    return replace(
        kernel,
        symmetric_bits=tuple(bits for bits in kernel.symmetric_bits if bits in allowed),
        asymmetric_bits=tuple(bits for bits in kernel.asymmetric_bits if bits in allowed),
    )
