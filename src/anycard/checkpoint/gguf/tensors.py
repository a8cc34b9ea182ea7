"""Matches a GGUF file's tensors with an architecture's rules, and checks each one's shape."""

import re
from collections.abc import Iterator, Mapping
from itertools import dropwhile
from typing import Any

from anycard.checkpoint import encodings
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import rope, rules
from anycard.checkpoint.gguf.architectures import Architecture
from anycard.checkpoint.gguf.header import TensorInfo
from anycard.checkpoint.gguf.metadata import CONVERT_AGAIN, Metadata
from anycard.checkpoint.gguf.origins import WIDENED, Constant, Origin, Slice, Stack
from anycard.checkpoint.gguf.rules import Rule, Rules
from anycard.checkpoint.headers import Tensor

# Ollama keeps the image and audio encoders in the model's own file.
ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
BLOCK = re.compile(r"blk\.([0-9]{1,9})\.")
MAX_EXPERTS = 1 << 16  # In all layers. The largest models have half as many.
STACKED = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}

Shape = tuple[int, ...]


def origins(
    keys: Metadata, architecture: Architecture, config: Mapping[str, Any]
) -> dict[str, Origin]:
    """By transformers' names. Refuses a tensor that is missing, misshapen or not taken."""
    layers = config["num_hidden_layers"]
    if layers * rules.sizes(config, 0)["experts"] > MAX_EXPERTS:
        raise keys.damaged(f"claims more than the limit of {MAX_EXPERTS:,} experts in all")
    taken = {rope.DIVISORS}
    top = _Group(keys, architecture.top, {}, config, None, taken)
    found = dict(top.origins())
    layer_rules = {name: rule for some in architecture.layer for name, rule in some.items()}
    for layer in range(layers):
        group = _Group(keys, layer_rules, architecture.merged, config, layer, taken)
        own = dict(group.origins())
        if architecture.stacks_plain_experts:
            own = _with_stacks(own, group.sizes["experts"])
        found |= {f"model.layers.{layer}.{name}": origin for name, origin in own.items()}
    predicting = range(layers, keys.size("block_count"))
    for name in keys.tensors:
        block = BLOCK.match(name)
        is_draft = name.startswith("mtp.") or (block and int(block[1]) in predicting)
        if not (name in taken or is_draft or name.startswith(ENCODERS)):
            cause = f"{keys.path} has the tensor {name!r:.80}, which nothing in a "
            raise Unreadable("bad-shard", f"{cause}{keys.architecture} model takes", CONVERT_AGAIN)
    return found


class _Group:
    """The tensors of one layer, or with a `layer` of None, those outside the layers."""

    def __init__(
        self,
        keys: Metadata,
        own_rules: Rules,
        merged: Mapping[str, tuple[str, ...]],
        config: Mapping[str, Any],
        layer: int | None,
        taken: set[str],
    ) -> None:
        self._keys, self._rules, self._merged, self._taken = keys, own_rules, merged, taken
        self._prefix = "" if layer is None else f"blk.{layer}."
        self._swaps = rules.swaps(config)
        self.sizes = rules.sizes(config, layer or 0)

    def origins(self) -> Iterator[tuple[str, Origin]]:
        for name, rule in self._rules.items():
            if not rule.needs or self.sizes[rule.needs]:
                yield from self._stack(name, rule) if "{}" in rule.name else self._one(name, rule)
            elif rule.is_spare:
                self._taken.add(self._prefix + name)

    def _one(self, name: str, rule: Rule) -> Iterator[tuple[str, Origin]]:
        shape = self._shape(name)
        if not (found := self._find(name, axis=0)):
            yield rule.name, self._default(name, rule, shape)
            return
        origin = self._slice(rule, *found, shape)
        if origin.is_packed and origin.column_swap:  # Its reader reorders the columns.
            runs = origin.column_swap.runs()
            module = rule.name.removesuffix(".weight")
            yield f"{module}.column_runs", Constant(runs, Tensor("I32", (len(runs),)))
            origin = origin._replace(column_swap=None)
        yield _name(rule, origin), origin

    def _stack(self, name: str, rule: Rule) -> Iterator[tuple[str, Origin]]:
        experts, shape = self._shape(name)[0], self._shape(name)[1:]
        found = self._find(name, axis=1)
        for expert in range(experts):
            origin: Origin
            if found:
                origin = self._slice(rule, *found, shape, expert)
            # The first converters of Mixtral wrote a tensor for each expert.
            elif stored := self._take(name.replace("_exps.", f".{expert}."), shape):
                origin = self._slice(rule, stored, 0, shape)
            else:
                origin = self._default(name, rule, shape)
            yield _name(rule, origin).format(expert), origin

    def _find(self, name: str, axis: int) -> tuple[TensorInfo, int] | None:
        """The tensor that holds it, and its first row there. `axis` is that of its rows."""
        shape = self._shape(name)
        if stored := self._take(name, shape):
            return stored, 0
        stem, _, ending = name.partition(".")
        for whole, stems in self._merged.items():
            parts = [f"{part}.{ending}" for part in stems]
            if stem in stems and all(part in self._rules for part in parts):
                rows = [self._shape(part)[axis] for part in parts]
                joined = (*shape[:axis], sum(rows), *shape[axis + 1 :])
                if stored := self._take(f"{whole}.{ending}", joined):
                    return stored, sum(rows[: stems.index(stem)])
        return None

    def _take(self, name: str, shape: Shape) -> TensorInfo | None:
        if (stored := self._keys.tensors.get(self._prefix + name)) is None:
            return None
        if _trimmed(stored.shape) != _trimmed(shape):
            raise Unreadable(
                "bad-shard",
                f"{stored.name} in {self._keys.path} has the shape {list(stored.shape)}, and the "
                f"file's metadata makes it {list(shape)}",
                CONVERT_AGAIN,
            )
        self._taken.add(self._prefix + name)
        return stored._replace(shape=shape)

    def _slice(
        self, rule: Rule, stored: TensorInfo, start: int, shape: Shape, expert: int | None = None
    ) -> Slice:
        kind, rows = stored.type, range(start, start + shape[0])
        row_swap, column_swap = self._swaps.get(rule.rows), self._swaps.get(rule.columns)
        dtype = WIDENED if kind.is_quantized else kind.name
        can_reorder = not column_swap or column_swap.run % encodings.BLOCK == 0
        if rule.new_axis is not None:
            shape = (*shape[: rule.new_axis], 1, *shape[rule.new_axis :])
        elif kind.is_quantized and len(shape) == 2 and can_reorder and not rule.is_widened:
            dtype, shape = "U8", (shape[0], kind.row_bytes(shape[1]))
        header = Tensor("F32" if rule.change else dtype, shape)
        return Slice(stored, rows, header, expert, row_swap, column_swap, rule.change)

    def _default(self, name: str, rule: Rule, shape: Shape) -> Constant:
        if rule.if_absent is None:
            cause = f"{self._keys.path} has no tensor {self._prefix}{name}"
            raise Unreadable("bad-shard", cause, CONVERT_AGAIN)
        return Constant((rule.if_absent,), Tensor("F32", shape))

    def _shape(self, name: str) -> Shape:
        return tuple(self.sizes[size] for size in self._rules[name].shape.split())


def _name(rule: Rule, origin: Origin) -> str:
    if isinstance(origin, Slice) and origin.is_packed:
        return rule.name.removesuffix("weight") + origin.stored.type.suffix
    return rule.name


def _trimmed(shape: Shape) -> Shape:
    """ggml does not tell a shape from the same one with axes of length 1 in front."""
    return tuple(dropwhile(lambda size: size == 1, shape))


def _with_stacks(layer: dict[str, Origin], experts: int) -> dict[str, Origin]:
    """Puts gpt-oss's experts back in their four tensors, unless some of them stay packed."""
    own = {name: one for name, one in layer.items() if name.startswith("mlp.experts.")}
    parts = {name: one for name, one in own.items() if not isinstance(one, Stack)}
    if any(isinstance(part, Slice) and part.is_packed for part in parts.values()):
        return layer
    stacked = {name: origin for name, origin in layer.items() if name not in own}
    for whole, leaves in STACKED.items():
        for suffix, ending in (("weight", ""), ("bias", "_bias")):
            each = tuple(
                tuple(parts[f"mlp.experts.{expert}.{leaf}.{suffix}"] for leaf in leaves)
                for expert in range(experts)
            )
            dtype, (rows, *columns) = each[0][0].header
            header = Tensor(dtype, (experts, *columns, rows * len(leaves)))
            stacked[f"mlp.experts.{whole}{ending}"] = Stack(each, header)
    return stacked
