"""A model that drafts tokens for its target: the layers that it loads, and those that it caches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from anycard.check import kv_cache, weights
from anycard.check.footprint import Footprint, kernels_for
from anycard.check.kv_cache import LayerCache
from anycard.check.layer_index import KEY_LEAVES, Entry, LayerIndex
from anycard.check.settings import Settings
from anycard.check.weights import RankWeights
from anycard.checkpoint.config import Config, section
from anycard.hardware import catalog
from anycard.plan import layer_plans, model, names
from anycard.plan.model import Layer, Rank
from anycard.plan.model_plan import Auxiliary, LayerPlan

# An MTP layer always uses its target's, even if the checkpoint stores copies.
BORROWED_BY_MTP = (*names.EMBEDDINGS, *names.HEADS, "head")
# These take the target's hidden states, to which MTP and EAGLE add the token's embedding.
INPUT_LEAVES = ("fc", "eh_proj", "pre_projection")
# The ranks split these as they do the layers on the right. Other drafters replicate their `fc`.
SPLIT_LIKE = {"mtp.fc": "fc1", "pre_projection": "fc1", "post_projection": "fc2"}


@dataclass(frozen=True)
class Drafter:
    method: str
    config: Config
    entries: Sequence[Entry]
    download_bytes: int = 0  # Beyond the target's files.
    cache_dtype: str | None = None  # If it is not the target's.

    @property
    def input_width(self) -> int:
        """The number of the target's values that it reads for each token, and vLLM buffers."""
        inputs = (entry for entry in self.entries if entry.leaf in INPUT_LEAVES)
        matrices = (module.stored for entry in inputs for module in entry.layer.parts)
        return max((matrix.columns for matrix in matrices if matrix), default=0)

    def weigh(
        self, target: Config, arch: catalog.Architecture, settings: Settings, rank: int
    ) -> RankWeights:
        config = self.config
        card = kernels_for(arch, target, settings)
        is_parallel = settings.is_on("enable-expert-parallel")
        share = Rank(rank, settings.tensor_ranks, config.kv_heads, is_parallel)
        is_tied = not any(entry.leaf in names.HEADS for entry in self.entries)
        footprint = Footprint(config, arch, card, share, settings.float_bytes, is_tied)
        groups = []
        for entry in self.entries:
            planned = list(footprint.plan(entry))
            if self.method == "dflash" and arch.target != "cpu":
                copied = _key_value_values(entry, share) * settings.float_bytes
                device = layer_plans.device_of(card)
                planned.append(LayerPlan(entry.name, Auxiliary(), None, device, copied, 0))
            groups.append(([entry], planned))
        return RankWeights(groups, self._rotary_values(target, settings) * settings.float_bytes)

    def cached_layers(self, settings: Settings, value_bytes: int) -> Counter[LayerCache]:
        """Gemma 4's assistants have no keys of their own, and read their target's cache."""
        config = self.config
        if self.cache_dtype:
            value_bytes = 1 if self.cache_dtype in kv_cache.ONE_BYTE else settings.float_bytes
        size = kv_cache.token_values(config, 0, settings) * value_bytes
        count = sum(any(m.leaf in KEY_LEAVES for m in e.layer.parts) for e in self.entries)
        kinds: Counter[LayerCache] = Counter()
        for number in range(count):
            window = self._window(number, settings)
            tail = 0
            if window and self.method == "dflash":
                tail = window + settings.draft_tokens * (settings.steps_in_flight + 1) + 1
            kinds[LayerCache(size, window, is_draft_window=bool(window), tail=tail)] += 1
        return kinds

    def _window(self, number: int, settings: Settings) -> int:
        if self.method == "mtp" or settings.is_on("disable-hybrid-kv-cache-manager"):
            return 0
        own = section(self.config.text, "dflash_config")
        size = own.get("swa_window_size")
        size = size if type(size) is int and size > 0 else self.config.number("sliding_window")
        if self.method == "dflash":
            types = {self.config.layer_type(layer) for layer in range(self.config.layers)}
            is_all = own.get("use_swa") and "sliding_attention" not in types
            return size if is_all or self.config.layer_type(number) == "sliding_attention" else 0
        return self.config.window(number)

    def _rotary_values(self, target: Config, settings: Settings) -> int:
        """vLLM shares a table that is the same as the target's, and lengthens a head's own."""
        own, length = self.config, self.config.longest
        if self.method != "draft_model":
            length = max(length, settings.length or target.longest)

        def key(config: Config) -> object:
            return config.head_size, config.ropes, config.text.get("rope_theta")

        is_same = length == target.longest and key(own) == key(target)
        if self.method == "mtp" or (is_same and weights.rotary_values(target)):
            return 0
        if self.method == "draft_model":
            return weights.rotary_values(own)
        return weights.own_rotary_values(own) * length // own.longest


def mtp_entries(inventory: LayerIndex) -> list[Entry]:
    """The MTP layers that a checkpoint stores beside the model that they draft for."""
    own = (entry for entry in inventory.entries if entry.place == "draft")
    return [_as_drafters(entry) for entry in own if entry.leaf not in BORROWED_BY_MTP]


def own_entries(inventory: LayerIndex) -> list[Entry]:
    """The layers of a checkpoint that is only a drafter. If it lacks a head, it borrows one."""
    return list(map(_as_drafters, _loaded(inventory)))


def _loaded(inventory: LayerIndex) -> Iterator[Entry]:
    has_embedding = inventory.top(*names.EMBEDDINGS) is not None
    for entry in inventory.entries:
        is_tied_head = entry.leaf in names.HEADS and inventory.tied and has_embedding
        if entry.place != "draft" and not is_tied_head:
            yield entry


def _as_drafters(entry: Entry) -> Entry:
    layer = entry.layer
    for ending, leaf in SPLIT_LIKE.items():
        if entry.name.endswith(ending):
            layer = Layer(tuple(replace(module, leaf=leaf) for module in layer.parts))
    return Entry(entry.name, layer, "draft")


def _key_value_values(entry: Entry, share: Rank) -> int:
    """DFlash keeps a second copy of its 16-bit key and value matrices, stacked."""
    if model.is_lowered(entry.layer):
        return 0
    matrices = (m.stored for m in entry.layer.parts if m.leaf in ("k_proj", "v_proj"))
    return sum(one.rows * one.columns for one in matrices if one) // share.ways("heads")
