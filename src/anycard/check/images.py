"""What images and videos cost: the batch with which vLLM profiles a vision tower, and its peak."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from anycard.check.settings import Settings, whole
from anycard.checkpoint.config import Config, section
from anycard.errors import AnycardError
from anycard.findings import Finding

LIMITS, PROCESSOR = "limit-mm-per-prompt", "mm-processor-kwargs"
MEGAPIXEL = 1 << 20
USUAL_COUNT = 999  # vLLM's limit for a modality that --limit-mm-per-prompt does not name.
MOST_PATCHES = 65536  # Of a batch, for a tower whose processor we do not know.
# A tower's peak is its MLP's two wide tensors, and some as wide as its hidden size. This is the
# smallest number of those that covers the peaks logged for Qwen3.5's tower, on one card and on two.
HIDDEN_COPIES = 7
TAKES_NO_VIDEO = ("gemma3", "gemma3n", "idefics3", "llama4", "llava", "mistral3", "smolvlm")
# In these an image's tokens attend to each other both ways. Gemma 4 says so in its config.
TWO_WAY = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2")
UNSPLIT_TOWERS = ("gemma4", "gemma3n")  # vLLM runs transformers' own modules for these.

# The pixel budgets are those in the processor configs of Qwen's own releases. Qwen2-VL's applies to
# each frame of a video, and Qwen3-VL has a second one for all the frames together.
QWEN2_VL, QWEN2_PIXELS, QWEN2_FRAMES = ("qwen2_vl", "qwen2_5_vl"), 12845056, 14
QWEN3_VL = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
QWEN3_PIXELS, QWEN3_VIDEO_PIXELS = 16 * MEGAPIXEL, 24 * MEGAPIXEL
FRAMES_PER_PATCH = 2

GEMMA4_IMAGE_TOKENS = (70, 140, 280, 560, 1120)
GEMMA4_FRAMES, GEMMA4_FRAME_TOKENS, GEMMA4_TIMESTAMP_TOKENS = 32, 70, 8


@dataclass(frozen=True)
class Item:
    """The largest image or video."""

    tokens: int  # What the scheduler budgets for it.
    patches: int  # What the tower is profiled with.


@dataclass(frozen=True)
class Peak:
    """Numbers of values, each of the model's type."""

    tower: int = 0  # While the tower runs.
    cached: int = 0  # The encoder cache, which stays while the decoder runs.


def smaller_budgets(config: Config) -> list[tuple[dict[str, str], str]]:
    """Options that lower the tower's peak, the mildest first, each with what it costs."""
    if config.model_type in QWEN3_VL:
        scaled = "images, and all the frames of a video together,"
    elif config.model_type in QWEN2_VL:
        scaled = "images and video frames"
    else:
        return []
    budgets = []
    for count in (8, 4, 2, 1):
        size = "1 megapixel" if count == 1 else f"{count} megapixels"
        options = {PROCESSOR: json.dumps({"max_pixels": count * MEGAPIXEL})}
        budgets.append((options, f"{scaled} are scaled down to {size}"))
    return budgets


def is_loaded(tower: str, config: Config, settings: Settings) -> bool:
    """vLLM skips a tower if each of its modalities has a limit of 0. `tower` is a layer's name."""
    modalities = ("audio",) if "audio" in tower else _modalities(config)
    return any(_count(settings, modality) for modality in modalities)


def splits_tower(config: Config, settings: Settings) -> bool:
    sizes = _sizes(config)
    heads = sizes.get("num_attention_heads") or sizes.get("num_heads") or 16
    return (
        config.model_type not in UNSPLIT_TOWERS
        and settings.text("mm-encoder-tp-mode") != "data"
        and heads % settings.tensor_ranks == 0
    )


def peak(config: Config, settings: Settings) -> Peak:
    """vLLM runs as many of the largest item as the encoder's budget holds, and at least one."""
    items = _items(config, settings)
    if not items or settings.is_on("skip-mm-profiling"):
        return Peak()
    modality = max(items, key=lambda name: (items[name].tokens, name))
    item = items[modality]
    cached = max(whole(settings.args, "encoder-cache-size") or settings.batch_tokens, item.tokens)
    in_prompt = min(_count(settings, modality), (settings.length or config.longest) // item.tokens)
    in_budget = min(settings.batch_tokens, cached) // item.tokens
    count = max(1, min(in_budget, settings.batch_requests * max(1, in_prompt)))

    sizes = _sizes(config)
    hidden = sizes.get("embed_dim") or sizes.get("hidden_size") or sizes.get("vt_hidden_size", 0)
    inner = sizes.get("intermediate_size", 4 * hidden)
    if splits_tower(config, settings):
        inner //= settings.tensor_ranks
    # Qwen3-VL's tower also hands over the features of some of its inner layers.
    levels = section(config.whole, "vision_config").get("deepstack_visual_indexes")
    width = config.hidden * (1 + (len(levels) if isinstance(levels, list) else 0))
    return Peak(count * item.patches * (2 * inner + HIDDEN_COPIES * hidden), cached * width)


def with_default_batch(config: Config, settings: Settings) -> Settings:
    """Where an item must fit in one step, vLLM raises its default batch to the largest item."""
    if "max-num-batched-tokens" in settings.args or not attends_both_ways(config):
        return settings
    if not _items(config, settings):
        return settings
    largest = max(_item(name, config, settings).tokens for name in _modalities(config))
    return replace(settings, batch_tokens=max(settings.batch_tokens, largest))


def findings(config: Config, settings: Settings) -> Iterator[Finding]:
    if not (attends_both_ways(config) or settings.is_on("disable-chunked-mm-input")):
        return
    for modality, item in _items(config, settings).items():
        if item.tokens > settings.batch_tokens:
            message = (
                f"one {modality} takes {item.tokens:,} tokens, which must fit in one step, "
                f"and --max-num-batched-tokens is {settings.batch_tokens:,}"
            )
            limit = json.dumps({modality: 0})
            fix = f"Raise it to {item.tokens}, or add --{LIMITS} '{limit}'."
            yield Finding("bad-option", message, fix)


def attends_both_ways(config: Config) -> bool:
    is_asked = config.text.get("use_bidirectional_attention") == "vision"
    return is_asked or bool(config.whole.get("is_mm_prefix_lm", config.model_type in TWO_WAY))


def _modalities(config: Config) -> tuple[str, ...]:
    return ("image",) if config.model_type in TAKES_NO_VIDEO else ("image", "video")


def _items(config: Config, settings: Settings) -> dict[str, Item]:
    if not _sizes(config):
        return {}
    allowed = (name for name in _modalities(config) if _count(settings, name))
    return {name: _item(name, config, settings) for name in allowed}


def _item(modality: str, config: Config, settings: Settings) -> Item:
    if config.model_type in QWEN2_VL + QWEN3_VL:
        return _qwen_item(modality, config, settings)
    sizes = _sizes(config)
    if "pooling_kernel_size" in sizes:
        return _gemma4_item(modality, sizes, settings)
    patches = (sizes.get("image_size", 0) // sizes.get("patch_size", 14)) ** 2
    patches = min(patches or MOST_PATCHES, MOST_PATCHES)
    given = _positive(config.whole) | sizes
    merged = given.get("spatial_merge_size") or given.get("scale_factor", 1)
    return Item(given.get("mm_tokens_per_image") or max(1, patches // merged**2), patches)


def _qwen_item(modality: str, config: Config, settings: Settings) -> Item:
    sizes, is_qwen3 = _sizes(config), config.model_type in QWEN3_VL
    merged = sizes.get("spatial_merge_size", 2) ** 2
    token_pixels = sizes.get("patch_size", 16 if is_qwen3 else 14) ** 2 * merged
    if modality == "video" and is_qwen3:
        pixels = (_max_pixels(settings, "videos_kwargs") or QWEN3_VIDEO_PIXELS) // FRAMES_PER_PATCH
    else:
        usual = QWEN3_PIXELS if is_qwen3 else QWEN2_PIXELS
        pixels = _max_pixels(settings, "images_kwargs") or usual
    # A size in --limit-mm-per-prompt shrinks the profiled item, but not the scheduler's budget.
    limit, side = _limit(settings, modality), math.isqrt(pixels)
    dummy = min(limit.get("width") or side, side) * min(limit.get("height") or side, side)
    tokens = max(1, pixels // token_pixels)
    profiled = tokens if dummy == side * side else max(1, dummy // token_pixels)
    if modality == "video" and not is_qwen3:
        steps = QWEN2_FRAMES // FRAMES_PER_PATCH
        frames = limit.get("num_frames") or QWEN2_FRAMES
        tokens = max(tokens, min(tokens * steps, settings.length or config.longest))
        profiled = min(tokens, profiled * math.ceil(frames / FRAMES_PER_PATCH))
    return Item(tokens, profiled * merged)


def _gemma4_item(modality: str, sizes: Mapping[str, int], settings: Settings) -> Item:
    """Gemma 4 pools the patches of any image into a fixed number of tokens."""
    pooled = sizes["pooling_kernel_size"] ** 2
    if modality == "video":
        frames = min(_limit(settings, "video").get("num_frames") or GEMMA4_FRAMES, GEMMA4_FRAMES)
        tokens = frames * (GEMMA4_FRAME_TOKENS + GEMMA4_TIMESTAMP_TOKENS)
        return Item(tokens, frames * GEMMA4_FRAME_TOKENS * pooled)
    tokens = _processor_options(settings, "images_kwargs").get("max_soft_tokens", 0)
    if tokens not in GEMMA4_IMAGE_TOKENS:
        tokens = sizes.get("default_output_length", 280)
    return Item(tokens, tokens * pooled)


def _max_pixels(settings: Settings, scope: str) -> int | None:
    given = _processor_options(settings, scope)
    size = given.get("size")
    pixels = given.get("max_pixels")
    if pixels is None and isinstance(size, dict):
        pixels = size.get("longest_edge")
    if pixels is not None and not (type(pixels) is int and 0 < pixels < 1 << 40):
        cause = f"--{PROCESSOR} cannot limit images to {json.dumps(pixels)[:40]} pixels"
        raise AnycardError(cause, "Give it a whole number, such as 1048576.")
    return pixels


def _processor_options(settings: Settings, scope: str) -> dict[str, Any]:
    """What is given for one modality overrules what is given for all."""
    given = settings.document(PROCESSOR)
    own = given.get(scope)
    return given | own if isinstance(own, dict) else given


def _count(settings: Settings, modality: str) -> int:
    if settings.is_on("language-model-only"):
        return 0
    return _limit(settings, modality).get("count", USUAL_COUNT)


def _limit(settings: Settings, modality: str) -> dict[str, int]:
    """A modality's limit is a count, or an object with a count and the sizes to profile with."""
    given = settings.document(LIMITS).get(modality, {})
    limit = given if isinstance(given, dict) else {"count": given}
    texts = {key: str(value) for key, value in limit.items() if value is not None}
    if not all(text.isdecimal() and len(text) < 19 for text in texts.values()):
        cause = f"--{LIMITS} cannot give '{modality}' as {json.dumps(given)[:60]}"
        raise AnycardError(cause, "Give it a whole number from 0 up.")
    return {key: int(text) for key, text in texts.items()}


def _sizes(config: Config) -> dict[str, int]:
    return _positive(section(config.whole, "vision_config"))


def _positive(given: Mapping[str, Any]) -> dict[str, int]:
    return {key: value for key, value in given.items() if type(value) is int and value > 0}
