"""`anycard check` against the real engine: other architectures, caches, and what is refused."""

from functools import cache

import pytest
from safetensors.torch import _TYPES as TORCH_DTYPES

from anycard.checkpoint import pinned
from anycard_engine.generate import architectures
from rehearsal import rehearse
from support import checkpoints, faults, foresight, hollow, jobs, models
from support.checkpoints import Case
from support.evidence import STAND_IN_GAP

CARD, LENGTH = "gfx1201", 32768
SERVER = {"dtype": "bfloat16", "max_model_len": LENGTH, "max_num_batched_tokens": 2048}


def load_hollow(folder, config, tensors, case, options):
    """The last rank's bytes, and those of the cache that vLLM wants for one longest request."""
    hollow.save(folder, config, tensors)
    typed = {name: (TORCH_DTYPES[dtype], shape) for name, (dtype, shape) in tensors.items()}
    model, engine = rehearse.load(folder, case, case.tp - 1, case.pp - 1, typed, **SERVER | options)
    return {**rehearse.held_by(model), "request": rehearse.request_bytes(engine)}


def load_small(folder, config, tensors, case, options):
    """On real zeros, since the engine's audit of its weights needs values."""
    rehearse.load(hollow.save(folder, config, tensors), case, **options)
    return {}


def _kinds():
    for name, config in models.KINDS.items():
        tensors = hollow.pack(config, checkpoints.tensor_shapes(config))
        yield name, (*tensors, Case("plain", tp=2), {})
        if name in ("qwen3", "deepseek_v3"):
            yield f"{name}, FP8 cache", (*tensors, Case("plain", tp=8), {"kv_cache_dtype": "fp8"})
        if name in ("llama, tied", "qwen3_5"):
            yield f"{name}, in stages", (*tensors, Case("sym_int4", pp=2), {})


def _floats():
    config = models.KINDS["qwen3"] | models.QWEN3_MOE | {"num_hidden_layers": 1, "num_experts": 4}
    config |= {"num_experts_per_tok": 2, "moe_intermediate_size": 512, "vocab_size": 1024}
    for name in ("fp8", "fp8-block"):
        yield name, (*hollow.pack(config, hollow.shapes(config), name), Case("plain", tp=2), {})


def _faults():
    for name, fault in faults.ALL.items():
        yield name, (*fault.checkpoint(), Case("plain", tp=fault.ranks), fault.options)


KINDS, FLOATS, FAULTS = dict(_kinds()), dict(_floats()), dict(_faults())


@cache
def engine_says(card):
    work = {name: (load_hollow, job) for name, job in FLOATS.items()}
    if card == CARD:
        work |= {name: (load_hollow, job) for name, job in KINDS.items()}
        work |= {name: (load_small, job) for name, job in FAULTS.items()}
    # The engine would otherwise ask `check`, and so agree with it whatever it said.
    env = {"ANYCARD_CHECKPOINT_CHECK": "0"}
    return dict(zip(work, jobs.run(list(work.values()), card, **env), strict=True))


def check_says(folder, card, config, tensors, case, options):
    return foresight.judge(hollow.save(folder, config, tensors), case, card, **options)


@pytest.mark.parametrize("name", KINDS)
def test_weights_and_cache(name, tmp_path):
    *checkpoint, options = KINDS[name]
    real, verdict = (
        engine_says(CARD)[name],
        check_says(tmp_path, CARD, *checkpoint, SERVER | options),
    )
    assert real.get("traceback") is None
    assert verdict.ok, verdict.findings[0]
    assert verdict.memory[-1].weights == pytest.approx(real["bytes"], rel=0.01)
    assert verdict.kv_bytes_per_request_per_gpu == pytest.approx(real["request"], rel=0.01)


@pytest.mark.parametrize("name", FAULTS)
def test_what_check_refuses_the_engine_refuses(name, tmp_path):
    real, verdict = engine_says(CARD)[name], check_says(tmp_path, CARD, *FAULTS[name])
    assert not STAND_IN_GAP.search(real.get("failed", "")), real["traceback"]
    assert verdict.answer == ("no" if "failed" in real else "yes"), real
    assert ("failed" in real) == bool(faults.ALL[name].code)


@pytest.mark.parametrize("card", ["gfx1201", "bmg", "sm_86"])
@pytest.mark.parametrize("name", FLOATS)
def test_fp8_reaches_the_kernels_that_check_names(card, name, tmp_path):
    real, verdict = engine_says(card)[name], check_says(tmp_path, card, *FLOATS[name][:3], SERVER)
    assert real.get("traceback") is None
    assert verdict.ok, verdict.findings[0]
    named = {kind.kernel for kind in verdict.layers} - {"matmul", "lookup"}
    assert named == {kernel for _, _, kernel in real["plans"]}
    assert verdict.memory[-1].weights == pytest.approx(real["bytes"], rel=0.01)


def test_the_table_of_architectures_is_current():
    assert pinned.FILE.read_text() == architectures.render(), "run `make generate`"
