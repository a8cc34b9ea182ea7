"""The bytes of weights that one decoding step reads, from a checkpoint's headers."""

from dataclasses import dataclass

from anycard.check import speed
from anycard.check.layer_index import LayerIndex
from anycard.checkpoint import hub, reader
from anycard.checkpoint.config import Config, section
from anycard.checkpoint.formats import registry
from anycard.checkpoint.module_layouts import ModuleLayouts
from anycard.errors import AnycardError
from anycard.plan import model

GIVE_BYTES = "Give what a step reads with --step-gb."


@dataclass(frozen=True)
class WeightTraffic:
    step_bytes: int  # For one stream.
    has_experts: bool = False  # Then more streams read more, by a count that routing decides.
    is_quantized: bool = True


def of(name: str, method: str | None = None) -> WeightTraffic:
    """`name` is a folder or a hub name, and `method` the server's --quantization."""
    found = reader.load(str(hub.cached_copy(name, None) or name))
    config = Config(found.config)
    quantization = section(found.config, "quantization_config")
    is_stored_quantized = bool(quantization or found.sidecars)
    at_load = None if is_stored_quantized else method
    layers = model.layers(
        ModuleLayouts(found.headers, lambda _: None),
        sym_int4=registry.is_quantized_at_load(at_load),
    )
    inventory = LayerIndex(layers, config)
    if not inventory.blocks:
        raise AnycardError(f"{name} has no headers that show its layers", GIVE_BYTES)
    has_stacks = any(entry.leaf == "experts" and entry.layer.parts for entry in inventory.entries)
    if at_load and (not registry.is_quantized_at_load(at_load) or has_stacks):
        raise AnycardError(
            "the server quantizes at load, so the headers overstate its weights", GIVE_BYTES
        )
    unread = registry.unread_suffixes(quantization)
    total, has_experts = 0.0, False
    for entry in filter(lambda entry: speed.is_read(entry, inventory.tied), inventory.entries):
        modules = [*entry.layer.parts, *(m for expert in entry.layer.experts for m in expert)]
        size = sum(_bytes(module, unread) for module in modules)
        if speed.is_routed(entry):
            share = _routed_share(name, config)
            total, has_experts = total + size * share, has_experts or share < 1
        else:
            total += size
    return WeightTraffic(round(total), has_experts, is_stored_quantized or bool(at_load))


def _bytes(module: model.Module, unread: set[str]) -> float:
    if (stored := module.stored) and stored.quantized_at_load:
        return stored.rows * stored.columns * stored.bits_per_weight / 8
    return sum(tensor.bytes for name, tensor in module.tensors.items() if name not in unread)


def _routed_share(name: str, config: Config) -> float:
    if not (share := speed.routed_share(config)):
        raise AnycardError(
            f"the config of {name} does not say how many experts a token uses", GIVE_BYTES
        )
    return share
