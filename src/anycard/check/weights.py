"""What each rank holds once the model has loaded."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from anycard.check import images, shapes
from anycard.check.footprint import Footprint, kernels_for
from anycard.check.layer_index import Entry, LayerIndex
from anycard.check.settings import Settings
from anycard.checkpoint import pinned
from anycard.checkpoint.config import Config
from anycard.hardware import catalog
from anycard.plan import names, table
from anycard.plan.model import Rank
from anycard.plan.model_plan import LayerPlan, ModelPlan

NAMED_BY_PLACE = {"tower": "tower", "draft": "drafter"}
USUAL_ROTARY_PART = dict.fromkeys(shapes.GATED_QUERIES, 0.25) | {"glm4": 0.5, "glm4_moe": 0.5}
# With M-RoPE, a video's positions can pass the number of tokens, so vLLM makes the table four times
# as long. In these models they cannot, unless the video is pruned.
COUNT_TOKENS_IN_VIDEO = ("qwen3_vl", "qwen3_5", "qwen4_exp")


def stage_layers(layers: int, stage: int, stages: int) -> range:
    """If the layers do not divide evenly, vLLM gives one more to the stages before the last."""
    each, spare = divmod(layers, stages)
    longer = range(stages - 1 - spare, stages - 1)
    sizes = [each + 1 if number in longer else each for number in range(stages)]
    return range(sum(sizes[:stage]), sum(sizes[: stage + 1]))


@dataclass(frozen=True)
class RankWeights:
    """A rank's plan, kept short: layers that are alike are planned once."""

    groups: Sequence[tuple[Sequence[Entry], Sequence[LayerPlan]]]  # Alike layers, and one's plan.
    table_bytes: int  # The rotary embedding's table of sines and cosines.

    @property
    def bytes(self) -> int:
        """What the rank's own device holds."""
        held = (len(entries) * ModelPlan(tuple(planned)).bytes for entries, planned in self.groups)
        return sum(held) + self.table_bytes

    @property
    def host_bytes(self) -> int:
        """Its experts in the host's RAM."""
        return sum(
            len(entries) * ModelPlan(tuple(planned)).host_bytes for entries, planned in self.groups
        )

    def beside(self, other: "RankWeights") -> "RankWeights":
        return RankWeights([*self.groups, *other.groups], self.table_bytes + other.table_bytes)

    def distinct_layers(self) -> Iterator[LayerPlan]:
        """The first layer of each group."""
        for _, planned in self.groups:
            yield from planned

    def plan(self) -> ModelPlan:
        layers = (
            replace(layer, name=entry.name)
            for entries, planned in self.groups
            for entry in entries
            for layer in planned
        )
        return ModelPlan(tuple(layers), rotary_bytes=self.table_bytes)

    def rows(self) -> Iterator[table.Row]:
        """`plan`, in words. The table has one name for a tower's layers, and one for a drafter's."""
        for entries, planned in self.groups:
            name = NAMED_BY_PLACE.get(entries[0].place)
            for row, entry in itertools.product(table.rows(planned), entries):
                yield replace(row, layer=f"{entry.name}.{name}" if name else entry.name)


class WeightSizes:
    """Groups the layers that are alike once, and then plans them for any rank and card."""

    def __init__(self, inventory: LayerIndex, config: Config) -> None:
        self._config, self._tied = config, inventory.tied
        alike: dict[object, list[Entry]] = defaultdict(list)
        for entry in inventory.entries:
            is_unused = entry.place == "top" and entry.leaf in names.HEADS and inventory.tied
            if entry.place != "draft" and not is_unused:
                heads = config.attention(entry.number or 0)[0]
                alike[entry.layer, entry.place, names.axis(entry.name), heads].append(entry)
        self._groups = list(alike.values())

    def weigh(
        self,
        arch: catalog.Architecture,
        settings: Settings,
        stage: int,
        rank: int,
        lends_embedding: bool = False,
    ) -> RankWeights:
        """With `lends_embedding`, the last stage holds the embedding too, for a drafter."""
        config = self._config
        card = kernels_for(arch, config, settings)
        layers = stage_layers(config.layers, stage, settings.stages)
        is_parallel = settings.is_on("enable-expert-parallel")
        groups = []
        for group in self._groups:
            held = [
                entry for entry in group if self._holds(entry, layers, settings, lends_embedding)
            ]
            if not held:
                continue
            first = held[0]
            kv_heads = config.attention(first.number or 0)[0]
            share = Rank(rank, settings.tensor_ranks, kv_heads, is_parallel, settings.host_experts)
            if first.place == "tower":
                is_split = images.splits_tower(config, settings)
                share = replace(share, kv_heads=0) if is_split else Rank()
            footprint = Footprint(config, arch, card, share, settings.float_bytes, self._tied)
            groups.append((held, list(footprint.plan(first))))
        rotary_bytes = 4 if config.text_type == "gpt_oss" else settings.float_bytes
        prunes_video = "video-pruning-rate" in settings.args
        return RankWeights(groups, rotary_values(config, prunes_video) * rotary_bytes)

    def _holds(
        self, entry: Entry, layers: range, settings: Settings, lends_embedding: bool
    ) -> bool:
        """Whether the pipeline stage that runs `layers` loads `entry`."""
        is_last = layers.stop == self._config.layers
        if entry.place == "tower":
            return layers.start == 0 and images.is_loaded(entry.name, self._config, settings)
        if entry.place == "decoder":
            return entry.number in layers
        if "embed" in entry.leaf or entry.leaf in names.EMBEDDINGS:
            is_head = entry.leaf in names.HEADS
            in_last = self._tied or is_head or lends_embedding
            return (layers.start == 0 and not is_head) or (is_last and in_last)
        return is_last


def class_of(config: Config) -> dict[str, Any]:
    """What `make generate` recorded of vLLM's class for the model; empty if it has none."""
    known = pinned.table("architectures")
    return next((known[name] for name in config.architectures if name in known), {})


def rotary_values(config: Config, prunes_video: bool = False) -> int:
    """The number of values in the table of sines and cosines, which all layers share."""
    if class_of(config).get("in_transformers"):
        return 0  # The transformers backend computes them at each step.
    return own_rotary_values(config, prunes_video)


def own_rotary_values(config: Config, prunes_video: bool = False) -> int:
    """The same, for a model that runs on vLLM's own layers."""
    is_optional = config.text_type == "granitemoehybrid"
    if config.text_type == "nemotron_h" or (
        is_optional and config.text.get("position_embedding_type") != "rope"
    ):
        return 0  # These use no rotary embedding: their recurrent layers track position.
    rope = config.ropes[0]
    part = rope.get("partial_rotary_factor") or config.text.get("partial_rotary_factor")
    part = part or USUAL_ROTARY_PART.get(config.text_type, 1)
    width = config.head_size * (part if isinstance(part, float) and 0 < part < 1 else 1)
    if config.text_type.startswith(("gemma3", "gemma4")):  # Each type of layer has its own.
        types = {config.layer_type(layer): layer for layer in range(config.layers)}
        width = sum(config.attention(layer)[1] for layer in types.values())
    width = config.number("qk_rope_head_dim", "rotary_dim") or width
    counts_time = prunes_video or not config.text_type.startswith(COUNT_TOKENS_IN_VIDEO)
    return int(config.longest * width * (4 if "mrope_section" in rope and counts_time else 1))
