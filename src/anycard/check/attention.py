"""Whether each card has an attention backend for the model's layers, with these options."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anycard.check import attention_backends as backends
from anycard.check import cache_type, images
from anycard.check.attention_backends import FP8_CACHES, Layer
from anycard.check.layer_index import Block, LayerIndex
from anycard.check.settings import Settings, whole
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.method import Method
from anycard.findings import Finding
from anycard.hardware import catalog

SINKS = ("sinks", "attention_sink_bias")
LATENT_KEYS = ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
# Keys of --attention-config that change vLLM's choice in ways that we have not recorded.
UNRECORDED = ("backend_per_kind", "flash_attn_version", "mla_prefill_backend", "use_non_causal")
TITLES = {"TRITON_ATTN": "Triton attention", "TRITON_MLA": "Triton MLA"}


def findings(
    inventory: LayerIndex,
    config: Config,
    method: Method,
    cards: Sequence[catalog.Gpu],
    settings: Settings,
) -> Iterator[Finding]:
    if refused := list(cache_type.findings(config, method, settings, cards[0].arch.target)):
        yield from refused
        return
    layers = list(dict.fromkeys(_layers(inventory, config, method, settings)))
    # `rules.of_cache` has the CPU's head sizes.
    gpus = {card.arch.kernels: card for card in reversed(cards) if card.arch.target != "cpu"}
    if not (layers and gpus):
        return
    if key := next(filter(settings.document("attention-config").get, UNRECORDED), None):
        yield not_checked(f"what {key} in --attention-config changes", "Check again without it.")
        return
    # FlashInfer's masks for images have no soft cap, so vLLM may choose another backend.
    is_capped = layers[0].images and config.text.get("attn_logit_softcapping")
    if is_capped and (layers[0].cache in FP8_CACHES or layers[0].backend == "FLASHINFER"):
        yield not_checked(
            "which attention backend takes images with a soft cap", "Drop the option."
        )
    for card in gpus.values():
        yield from _Choice(card, config, layers).findings(settings)


def _layers(
    inventory: LayerIndex, config: Config, method: Method, settings: Settings
) -> Iterator[Layer]:
    named = settings.args.get("attention-backend")
    named = named or settings.document("attention-config").get("backend") or "auto"
    cache = cache_type.of(config, method, settings)
    usual = Layer(
        head=config.latent + config.number("qk_rope_head_dim"),
        mla=bool(config.latent),
        backend="auto" if str(named).lower() in ("auto", "none") else str(named).upper(),
        dtype=config.dtype(settings.text("dtype")),
        cache="explicit" if cache in cache_type.SIXTEEN_BITS else cache,
        block=whole(settings.args, "block-size") or 0,
    )
    is_two_way = images.attends_both_ways(config) and images.is_loaded("vision", config, settings)
    for number, blocks in inventory.blocks.items():
        for block in (block for block in blocks.values() if block.is_attention):
            if usual.mla:
                yield usual
            elif size := config.attention(number)[1]:
                yield usual._replace(
                    head=size,
                    window=bool(config.window(number)),
                    sinks=_has_sinks(block),
                    images=is_two_way,
                    head_scales=cache_type.has_head_scales(method),
                )


def _has_sinks(block: Block) -> bool:
    return any(name in module.tensors for module in block.modules.values() for name in SINKS)


@dataclass(frozen=True)
class _Choice:
    """vLLM's choice of backends for a model on one card."""

    card: catalog.Gpu
    config: Config
    layers: Sequence[Layer]

    def findings(self, settings: Settings) -> Iterator[Finding]:
        family, first = self.card.arch.kernels, self.layers[0]
        if first.cache not in backends.CACHES:
            return  # Its size is not checked either, and a finding already says so.
        if first.backend not in backends.BACKENDS:
            what = f"whether --attention-backend {first.backend} takes this model"
            yield not_checked(what, "Check again without it.")
        elif odd := next((x for x in self.layers if not backends.is_recorded(family, x)), None):
            yield not_checked(f"whether an attention kernel takes heads of size {odd.head}")
        elif refused := self._refused():
            yield self._explained(*refused, settings)
        elif first.mla:
            sizes = tuple(map(self.config.number, LATENT_KEYS))
            if not backends.prefills_latent(family, sizes):
                said = ", ".join(f"{k} {size}" for k, size in zip(LATENT_KEYS, sizes, strict=True))
                message = f"on {self.card.name}, vLLM has no MLA prefill kernel for {said}"
                yield Finding("wrong-kernel-for-card", message, "Use another model.")

    def _refused(self, **changes: object) -> tuple[Layer, str] | None:
        """The first layer that vLLM refuses after `changes`, and the backend that it had chosen."""
        family = self.card.arch.kernels
        heads_differ = len({layer.head for layer in self.layers}) > 1
        for given in self.layers:
            layer = given._replace(**changes)  # type: ignore[arg-type]
            if layer.backend == "auto" and heads_differ:
                layer = layer._replace(
                    backend=backends.forced_backend(family, self.config.text_type)
                )
            if (backend := backends.refusal(family, layer)) is not None:
                return layer, backend
        return None

    def _explained(self, layer: Layer, backend: str, settings: Settings) -> Finding:
        """Names the option whose change would make vLLM accept every layer."""
        where, named = f"on {self.card.name}", self.layers[0].backend
        if layer.cache in FP8_CACHES and not self._refused(cache="explicit"):
            return self._of_fp8_cache(layer, backend, settings)
        if named != "auto" and not self._refused(backend="auto"):
            message = f"{where}, the {named} attention backend does not take {_described(layer)}"
            return Finding("wrong-kernel-for-card", message, "Drop --attention-backend.")
        if layer.block and not self._refused(block=0):
            message = f"{where}, no attention backend takes blocks of {layer.block} tokens"
            return Finding("wrong-kernel-for-card", message, "Drop --block-size.")
        if layer.dtype != "bfloat16" and not self._refused(dtype="bfloat16"):
            message = f"{where}, no attention backend takes this model in {layer.dtype}"
            return Finding("dtype-unsupported", message, "Use --dtype bfloat16.")
        message = f"{where}, no attention backend takes {_described(layer)}"
        if not self._refused(backend="auto", block=0, dtype="bfloat16", cache="explicit"):
            fix = (
                "Use --dtype bfloat16 --kv-cache-dtype bfloat16, and name no backend or block size."
            )
        elif layer.head_scales:
            fix = "Use a release with one cache scale for each layer, or with none."
        else:
            fix = "Use another card, or another model."
        return Finding("wrong-kernel-for-card", message, fix)

    def _of_fp8_cache(self, layer: Layer, backend: str, settings: Settings) -> Finding:
        kind = "an FP8" if self._refused(cache="fp8") else f"an {layer.cache}"
        if backend:
            who = f"vLLM runs this model with {TITLES.get(backend, backend)}, which refuses"
        else:
            who = "vLLM has no attention backend for this model with"
        message = f"on {self.card.name}, {who} {kind} KV cache"
        if kind != "an FP8":
            return Finding("dtype-unsupported", message, "Use --kv-cache-dtype fp8.")
        return cache_type.refused_fp8(message, layer.dtype, settings)


def _described(layer: Layer) -> str:
    traits = {
        "MLA": layer.mla,
        f"heads of size {layer.head}": not layer.mla,
        "attention sinks": layer.sinks,
        "two-way attention over images": layer.images,
        "a cache scale for each head": layer.head_scales,
        f"an {layer.cache} KV cache": layer.cache in FP8_CACHES,
        f"blocks of {layer.block} tokens": layer.block,
        "float32": layer.dtype == "float32",
    }
    first, *rest = (words for words, has in traits.items() if has)
    return f"{first} with {' and '.join(rest)}" if rest else first
