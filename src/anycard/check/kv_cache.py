"""What one request keeps on one rank: keys and values, MLA's latents, and recurrent state."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from anycard.check.layer_index import Block, LayerIndex
from anycard.check.settings import Settings, whole
from anycard.checkpoint.config import Config
from anycard.checkpoint.weight_layout import ceil_div, round_up

BLOCK_TOKENS = 64  # Backends choose 16 to 128, which hardly changes the sum.
ONE_BYTE = ("fp8", "fp8_e4m3", "fp8_e5m2")
COUNTED_DTYPES = ("auto", "float16", "bfloat16", *ONE_BYTE)


@dataclass(frozen=True)
class LayerCache:
    """What one layer caches. It is the key by which layers that cost the same are counted."""

    token_bytes: int = 0
    window: int = 0
    state_bytes: int = 0
    source_tokens: int = 0  # Cross-attention holds the encoder's output, whatever the context.
    is_draft_window: bool = False  # Such layers have no say in the size of vLLM's groups.
    tail: int = 0  # DFlash holds only this many tokens of a window for each step in flight.


@dataclass(frozen=True)
class Cache:
    layers: Counter[LayerCache]
    in_flight: int  # Scheduled tokens, which a sliding-window layer holds on top of its window.
    states: int  # The copies of a recurrent state that a request holds.
    least_block: int = BLOCK_TOKENS
    steps: int = 1  # In flight.

    def with_layers(self, more: Counter[LayerCache]) -> "Cache":
        return replace(self, layers=self.layers + more)

    @property
    def token_bytes(self) -> int:
        return sum(kind.token_bytes * count for kind, count in self.layers.items())

    @property
    def state_bytes(self) -> int:
        return sum(kind.state_bytes * count for kind, count in self.layers.items())

    @property
    def _group_size(self) -> int:
        """vLLM pools layers in groups of one size, and pads each kind to whole groups."""
        sizing = [count for kind, count in self.layers.items() if not kind.is_draft_window]
        if not any(kind.window or kind.state_bytes or kind.source_tokens for kind in self.layers):
            return 1  # Layers of full attention make one group, whatever their sizes.
        fewest, most = min(sizing, default=1), max(sizing, default=1)
        return most if most < 1.5 * fewest else fewest

    @property
    def _block(self) -> tuple[int, int]:
        """A block's tokens, and a state's padded bytes. vLLM makes all layers' blocks one size."""
        token = max(kind.token_bytes for kind in self.layers)
        state = max(kind.state_bytes for kind in self.layers)
        if not token or not state:
            return self.least_block, state
        tokens = round_up(ceil_div(state, token), self.least_block)
        return tokens, tokens * token

    def request_bytes(self, length: int) -> int:
        if not self.layers:
            return 0
        (block, state), size, total = self._block, self._group_size, 0
        page = block * max(kind.token_bytes for kind in self.layers)
        for kind, count in self.layers.items():
            if kind.state_bytes:
                each = self.states * state
            elif state and kind.token_bytes:
                # A drafter's smaller layers get longer blocks if those fill the page, or padding.
                own = block if page % (block * kind.token_bytes) else page // kind.token_bytes
                each = self._blocks(kind, length, own) * page
            else:
                each = self._blocks(kind, length, block) * block * kind.token_bytes
            total += round_up(count, size) * each
        return total

    def _blocks(self, kind: LayerCache, length: int, block: int) -> int:
        if not kind.window:
            return ceil_div(kind.source_tokens or length, block)
        # A window need not start where a block does.
        blocks = ceil_div(min(length, kind.window - 1 + self.in_flight), block) + 1
        if kind.tail:
            return min(blocks, (self.steps + 1) * (ceil_div(kind.tail, block) + 1))
        return blocks

    def longest(self, available: int, limit: int) -> int:
        """The longest request, up to `limit` tokens, that fits in `available` bytes."""
        low, high = 0, limit
        while low < high:
            middle = (low + high + 1) // 2
            if self.request_bytes(middle) <= available:
                low = middle
            else:
                high = middle - 1
        return low

    def state_blocks(self, available: int) -> int | None:
        return available // (self._group_size * self._block[1]) if self.state_bytes else None


def of_stage(
    inventory: LayerIndex, config: Config, settings: Settings, layers: range, value_bytes: int
) -> Cache:
    kinds = Counter(
        kind
        for number in layers
        for block in inventory.blocks.get(number, {}).values()
        for kind in _kinds(block, number, config, settings, value_bytes)
    )
    if config.is_encoder_decoder and config.heads:
        kinds = _decoder_kinds(config, settings, value_bytes)
    steps = settings.steps_in_flight
    states = 1 if settings.args.get("enable-prefix-caching") is False else 3
    if not settings.is_on("use-replayssm"):  # A state is kept for each token that may be rejected.
        states += settings.draft_tokens
    block = whole(settings.args, "block-size") or BLOCK_TOKENS
    return Cache(kinds, steps * settings.batch_tokens, states, block, steps)


def _decoder_kinds(config: Config, settings: Settings, value_bytes: int) -> Counter[LayerCache]:
    """Each decoder layer has self-attention and cross-attention. The encoder caches nothing."""
    size = 2 * max(1, config.kv_heads // settings.tensor_ranks) * config.head_size * value_bytes
    source = config.number("max_source_positions") or config.longest
    layers = config.number("decoder_layers") or config.layers or 1
    return Counter({LayerCache(size): layers, LayerCache(size, source_tokens=source): layers})


def _kinds(
    block: Block, number: int, config: Config, settings: Settings, value_bytes: int
) -> Iterator[LayerCache]:
    if block.is_recurrent:
        yield LayerCache(state_bytes=state_bytes(block, config, settings) or 0)
    elif block.is_attention and config.latent:
        yield LayerCache(token_values(config, number, settings) * value_bytes)
    elif block.is_attention and number < config.layers - config.number("num_kv_shared_layers"):
        window = config.window(number)
        if settings.is_on("disable-hybrid-kv-cache-manager"):
            window = 0
        yield LayerCache(token_values(config, number, settings) * value_bytes, window)


def token_values(config: Config, layer: int, settings: Settings) -> int:
    """What an attention layer caches of one token, on one rank."""
    if config.latent:  # Every rank holds the whole latent.
        return config.latent + config.number("qk_rope_head_dim")
    heads, size = config.attention(layer)
    return 2 * max(1, heads // settings.tensor_ranks) * size


def state_bytes(block: Block, config: Config, settings: Settings) -> int | None:
    """None for a kind of recurrent layer that we do not know."""
    number, ranks = config.number, settings.tensor_ranks
    shapes = [m.tensors["weight"].shape for m in block.modules.values() if "weight" in m.tensors]
    filters = [shape for shape in shapes if len(shape) == 3]
    conv_state = sum(shape[0] * (shape[2] - 1 + settings.draft_tokens) for shape in filters)
    dtype = settings.text("mamba-ssm-cache-dtype")
    if dtype == "auto":
        dtype = str(config.text.get("mamba_ssm_dtype") or config.text.get("mamba_ssm_cache_dtype"))
    if number("linear_num_value_heads"):  # Gated delta net.
        state = number("linear_num_value_heads") * number("linear_value_head_dim")
        state *= number("linear_key_head_dim")
    elif size := number("ssm_state_size", "mamba_d_state", "state_size"):  # Mamba 1 and 2.
        inner = number("mamba_num_heads", "mamba_n_heads") * number("mamba_head_dim")
        inner = inner or number("mamba_d_ssm") or number("mamba_expand", "expand") * config.hidden
        state = inner * size
        dtype = "float32" if (config.text_type, dtype) == ("nemotron_h", "None") else dtype
    elif number("conv_L_cache"):  # A short convolution alone.
        state = 0
    else:
        return None
    return (conv_state * settings.float_bytes + state * (4 if dtype == "float32" else 2)) // ranks
