"""How `check` follows the options that set the budget for images and videos."""

import json

import pytest

from anycard.check import images, memory, settings
from anycard.checkpoint.config import Config
from anycard.errors import AnycardError
from anycard.hardware import catalog

CARD = catalog.gpu_named("rtx-3090")
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
TEXT = {"hidden_size": 5120, "vocab_size": 248320, "max_position_embeddings": 262144}
PATCH_VALUES = 2 * 4304 + images.HIDDEN_COPIES * 1152


def config(model_type, text=None, **tower):
    sections = {"text_config": TEXT | (text or {}), "vision_config": TOWER | tower}
    return Config({"model_type": model_type, "mm_tokens_per_image": 256, **sections})


QWEN3, QWEN2 = config("qwen3_5"), config("qwen2_5_vl", patch_size=14)
GEMMA3 = config("gemma3", image_size=896, patch_size=14)
GEMMA4 = config("gemma4", {"use_bidirectional_attention": "vision"}, pooling_kernel_size=3)


def given(args):
    typed = {name: value if value is True else json.dumps(value) for name, value in args.items()}
    return settings.read(typed, [CARD])


def pixels(**kwargs):
    return {"mm-processor-kwargs": kwargs}


def limits(**counts):
    return {"limit-mm-per-prompt": counts}


@pytest.mark.parametrize(
    ("model", "args", "patches", "cached_tokens"),
    [
        (QWEN3, {}, 65536, 16384),
        (QWEN3, pixels(max_pixels=4 << 20), 16384, 4096),
        (QWEN3, pixels(size={"longest_edge": 4 << 20}), 16384, 4096),
        (QWEN3, {"mm-processor-kwargs.max_pixels": 4 << 20}, 16384, 4096),
        (QWEN3, pixels(images_kwargs={"max_pixels": 1 << 20}), 49152, 12288),  # A video is larger.
        (QWEN3, pixels(max_pixels=1 << 20), 8192, 2048),  # Two fit in the batch.
        (QWEN3, pixels(max_pixels=1 << 20) | {"encoder-cache-size": 9000}, 8192, 9000),
        (QWEN3, pixels(max_pixels=1 << 20) | limits(image=1) | {"max-num-seqs": 1}, 4096, 2048),
        (QWEN3, limits(image=0), 49152, 12288),
        (QWEN3, limits(image={"count": 1, "width": 512, "height": 512}), 1024, 16384),
        (QWEN3, limits(image=0, video=0), 0, 0),
        (QWEN3, {"language-model-only": True}, 0, 0),
        (QWEN2, {}, 4 * 114688, 114688),
        (QWEN2, {"max-model-len": 32768}, 4 * 32768, 32768),
        (QWEN2, limits(video=0), 65536, 16384),
        (GEMMA3, {}, 8 * 4096, 2048),
        (GEMMA3, {"max-num-batched-tokens": 512}, 2 * 4096, 512),
        (GEMMA4, {}, 32 * 630, 2496),
        (GEMMA4, limits(video=0) | pixels(max_soft_tokens=1120), 10080, 2048),
    ],
)
def test_the_profiled_batch(model, args, patches, cached_tokens):
    expected = images.Peak(patches * PATCH_VALUES, cached_tokens * TEXT["hidden_size"])
    assert images.peak(model, given(args)) == expected


@pytest.mark.parametrize("model", [QWEN2, QWEN3])
def test_no_smaller_budget_costs_more(model):
    choices = [{}, *(options for options, _ in images.smaller_budgets(model))]
    peaks = [images.peak(model, settings.read(args, [CARD])).tower for args in choices]
    assert peaks == sorted(peaks, reverse=True)
    assert peaks[-1] <= peaks[0] / 8
    assert images.smaller_budgets(GEMMA4) == []


@pytest.mark.parametrize(
    ("model", "tower", "args", "is_loaded"),
    [
        (QWEN3, "visual.merger", limits(image=0), True),
        (QWEN3, "visual.merger", limits(image=0, video={"count": 0}), False),
        (GEMMA3, "vision_tower.head", limits(image=0), False),
        (GEMMA4, "audio_tower.out", limits(image=0, video=0), True),
        (GEMMA4, "audio_tower.out", limits(audio=0), False),
    ],
)
def test_a_tower_with_no_modality_is_not_loaded(model, tower, args, is_loaded):
    assert images.is_loaded(tower, model, given(args)) == is_loaded


def test_a_gemma_video_must_fit_in_one_step():
    small = {"max-num-batched-tokens": 1024}
    assert images.with_default_batch(GEMMA4, given({})).batch_tokens == 2496
    assert [one.code for one in images.findings(GEMMA4, given(small))] == ["bad-option"]
    assert not list(images.findings(GEMMA4, given(small | limits(video=0))))
    assert not list(images.findings(QWEN3, given(small)))


def test_fewer_requests_need_fewer_graphs_and_logits():
    text_only = {"language-model-only": True, "max-num-batched-tokens": 512}
    many, few = (
        memory.spend(CARD, 0, 0, QWEN3, given(text_only | {"max-num-seqs": n})) for n in (256, 4)
    )
    assert few.overhead < many.overhead
    assert few.activations < many.activations


@pytest.mark.parametrize(
    "args",
    [pixels(max_pixels="many"), pixels(max_pixels=0), limits(image=-1), {images.LIMITS: [1]}],
)
def test_a_bad_budget_is_one_clear_error(args):
    with pytest.raises(AnycardError, match=next(iter(args))):
        images.peak(QWEN3, given(args))
