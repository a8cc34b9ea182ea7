"""What `check` says of attention backends, against vLLM's own selection under each stand-in."""

import json
import os
import random
import re
from functools import cache
from itertools import product
from unittest import mock

import pytest

from anycard.check import attention_backends
from anycard.check.attention_backends import Layer
from rehearsal import attention, rehearse
from support import attention_cases, attention_table, hollow, jobs
from support.checkpoints import Case

THOROUGH = os.environ.get("THOROUGH") == "1"
CARDS = attention_table.FAMILIES if THOROUGH else ("sm_86", "gfx1201", "bmg")
SAMPLES = 3000 if THOROUGH else 300
REFUSAL = re.compile(r"(Value|Validation|NotImplemented)Error.*(backend|kv.cache)", re.I | re.S)


def start(folder, name):
    """Builds the whole model with the backends that vLLM chooses, and gives each layer's cache."""
    launch = attention_cases.ALL[name]
    attention.use_real_selection()
    options = {"dtype": "bfloat16", "load_format": "dummy", **launch.options}
    config = rehearse.configure(hollow.save(folder, *launch.checkpoint()), Case("plain"), **options)
    return {"caches": attention.caches_of_model(config)}


def _sampled(card):
    """Any head size and block size, and not only those that the table was recorded with."""
    generator = random.Random(card)
    for _ in range(SAMPLES):
        mla = generator.random() < 0.2
        sizes = attention_table.LATENT_SIZES if mla else attention_table.HEAD_SIZES
        heads = generator.choice([sizes, (576,) if mla else (64, 128, 256, 512)])
        axes = attention_table.axes(mla, heads) | {"block": (0, 0, 0, *range(8, 257, 8))}
        usual = Layer(0)._asdict()
        # Most layers with several unusual traits are refused, so half of the choices are usual.
        yield Layer(
            **{
                name: generator.choice(values)
                if name in ("head", "mla", "cache") or generator.random() < 0.5
                else usual[name]
                for name, values in axes.items()
            }
        )


def build_layers(folder, card):
    selector = attention.Selector(folder)
    return {"built": [selector.builds(layer) for layer in _sampled(card)]}


@cache
def engine_says(card):
    own = [name for name, launch in attention_cases.ALL.items() if launch.card == card]
    work = {name: (start, (name,)) for name in own} | {"layers": (build_layers, (card,))}
    return dict(zip(work, jobs.run(list(work.values()), card), strict=True))


@pytest.mark.parametrize("name", attention_cases.ALL)
def test_the_engine_refuses_the_launches_that_check_does(name):
    """tests/host/test_check_attention.py holds `check` to the same cases."""
    launch = attention_cases.ALL[name]
    real = engine_says(launch.card)[name]
    assert ("failed" in real) == bool(launch.code), real.get("traceback")
    if launch.code:
        assert REFUSAL.match(real["failed"]), real["traceback"]
    else:  # A checkpoint's own wish is either overruled or refused in these cases.
        wanted = "uint8" if "fp8" in launch.options.get("kv_cache_dtype", "") else "bfloat16"
        assert real["caches"] == {f"torch.{wanted}"}


@pytest.mark.parametrize("card", CARDS)
def test_the_table_agrees_with_vllms_layers(card):
    real = engine_says(card)["layers"]
    assert "failed" not in real, real["traceback"]
    built = dict(zip(_sampled(card), real["built"], strict=True))
    assert 0.1 < sum(built.values()) / len(built) < 0.9
    assert built == {layer: attention_backends.refusal(card, layer) is None for layer in built}


def serve_with_cache_scales(folder):
    """From prompts to tokens in the interpreter, with scales that would ruin a 16-bit cache."""
    import torch
    from runner import engine, models, runs

    def generate(case, real=models.generate):
        config, stored, dense = real(case)
        config["quantization_config"]["kv_cache_scheme"] = attention_cases.KV_SCHEME
        for number, leaf in product(range(config["num_hidden_layers"]), ("k_scale", "v_scale")):
            stored[f"model.layers.{number}.self_attn.{leaf}"] = torch.tensor([37.0])
        return config, stored, dense

    options = runs.ON_TRITON | {"dtype": "bfloat16"} | attention_cases.BF16
    run = runs.Run("sm_86", "", Case("compressed-tensors"), set(), options, tolerance=0.08)
    with mock.patch.object(models, "generate", generate):
        return engine.serve(folder, run)


@pytest.mark.skipif(not THOROUGH, reason="it starts a whole engine: set THOROUGH=1")
def test_a_16_bit_cache_ignores_the_checkpoints_scales():
    (real,) = jobs.run([(serve_with_cache_scales, ())], "sm_86")
    assert "failed" not in real, real["traceback"]
    assert real["tokens"] == real["right_tokens"]
    assert real["error"] < 0.08


@pytest.mark.skipif(not THOROUGH, reason="each family takes half a minute: set THOROUGH=1")
@pytest.mark.parametrize("card", attention_table.FAMILIES)
def test_the_table_is_current(card):
    written = json.loads(attention_backends.FILE.read_text())[card]
    assert written == attention_table.recorded(card), "run `make generate`"
