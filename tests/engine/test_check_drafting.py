"""`check`'s count of drafters and of LoRA's slots, against what the real engine builds."""

import contextlib
import json
import os
from functools import cache
from unittest import mock

import pytest
import torch
from safetensors.torch import _TYPES as TORCH_DTYPES

from anycard.check import speculation
from rehearsal import rehearse
from support import checkpoints, drafters, foresight, hollow, jobs, models
from support.checkpoints import Case

CARD = "gfx1201"
SERVER = {"dtype": "bfloat16", "max_model_len": 32768, "max_num_batched_tokens": 2048}
QUICK = ("mtp, hybrid", "eagle3", "lora")
DENSE = models.KINDS["qwen3"]
HYBRID = models.KINDS["qwen3_5"] | {"mtp_num_hidden_layers": 1}
SLIDING = {"layer_types": ["sliding_attention"] * 3, "sliding_window": 2048}
SLIDING |= {"use_sliding_window": True}
LORA = {"enable_lora": True, "max_loras": 4, "max_lora_rank": 64}


def typed(tensors):
    return {name: (TORCH_DTYPES[dtype], shape) for name, (dtype, shape) in tensors.items()}


def save(folder, target, drafter, options):
    """The options, with the folder in which the drafter now is."""
    hollow.save(folder / "target", *target)
    if drafter is None:
        return options
    own = {"model": str(hollow.save(folder / "drafter", *drafter))}
    return options | {"speculative_config": options["speculative_config"] | own}


def load_all(folder, target, drafter, case, options):
    """The last rank's bytes, with and without its drafter or slots, and one request's cache."""
    from vllm.config import set_current_vllm_config
    from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager

    options = SERVER | save(folder, target, drafter, options)
    model, engine = rehearse.load(
        folder / "target", case, case.tp - 1, case.pp - 1, typed(target[1]), **options
    )
    parts = torch.nn.ModuleList([model])
    alone = rehearse.held_by(parts)["bytes"]
    slots = 0
    with set_current_vllm_config(engine):
        if engine.lora_config:
            manager = LRUCacheWorkerLoRAManager(
                engine, torch.device("meta"), model.embedding_modules
            )
            slots = _slot_bytes(manager.create_lora_manager(model, engine))
        elif engine.speculative_config.method != "ngram":
            parts.append(_load_drafter(model, engine, (drafter or target)[1]))
        held = alone + slots if slots else rehearse.held_by(parts)["bytes"]
        return {"alone": alone, "bytes": held, "request": rehearse.request_bytes(engine)}


def _slot_bytes(model):
    stacks = (one for m in model.modules() for key, one in vars(m).items() if "_stacked" in key)
    tensors = (t for one in stacks for t in (one if isinstance(one, tuple | list) else [one]))
    return sum({t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}.values())


def _load_drafter(model, engine, tensors):
    """By the speculator's own method. Its constructor needs a card, for the buffers of a step."""
    from vllm.distributed.parallel_state import single_pp_stage
    from vllm.utils.import_utils import resolve_obj_by_qualname

    asked = engine.speculative_config
    speculator = object.__new__(resolve_obj_by_qualname(asked.speculator_config.speculator_class))
    speculator.vllm_config, speculator.speculative_config = engine, asked
    speculator.draft_model_config = asked.draft_model_config
    layers = engine.compilation_config.static_forward_context
    targets = set(layers)
    is_piped = engine.parallel_config.pipeline_parallel_size > 1
    with (
        rehearse.hollow_files(typed(tensors)),
        single_pp_stage() if is_piped else contextlib.nullcontext(),
        mock.patch.object(torch, "equal", return_value=False),  # A head of its own is no copy.
    ):
        found = speculator.load_draft_model(model, targets)
    for name in layers.keys() - targets:
        layers[name].is_draft_layer = True
    return found


def _packed(config, format=None, more=None):
    return hollow.pack(config, checkpoints.tensor_shapes(config) | (more or {}), format)


def _drafting(method, tokens=3):
    return {"speculative_config": {"method": method, "num_speculative_tokens": tokens}}


def _cases():
    two, stages = Case("plain", tp=2), Case("plain", pp=2)
    hybrid = _packed(HYBRID, more=drafters.qwen_mtp(HYBRID))
    yield "mtp, hybrid", (hybrid, None, two, _drafting("qwen3_5_mtp"))
    yield "mtp, in stages", (hybrid, None, stages, _drafting("mtp", 1))
    yield (
        "mtp, 4 bits",
        (_packed(HYBRID, "w4a16", drafters.qwen_mtp(HYBRID)), None, two, _drafting("mtp")),
    )
    for name in ("deepseek_v3", "glm4_moe"):
        config = models.KINDS[name] | {"num_nextn_predict_layers": 1}
        extra = drafters.deepseek_mtp(config, checkpoints.tensor_shapes(config))
        yield f"mtp, {name}", (_packed(config, more=extra), None, two, _drafting("mtp", 2))
    for name in ("qwen3_5", "granite hybrid"):
        yield f"ngram, {name}", (_packed(models.KINDS[name]), None, two, _drafting("ngram", 5))
    long = {"max_position_embeddings": 32768}
    for name, target, drafter, format in (
        ("eagle", DENSE, drafters.eagle(DENSE), None),
        ("eagle3", DENSE, drafters.eagle3(DENSE), None),
        ("eagle, 4 bits", DENSE, drafters.eagle(DENSE), "w4a16"),
        ("dflash, 4 bits", DENSE, drafters.dflash(DENSE), "gptq"),
        ("eagle3, hybrid", HYBRID, drafters.eagle3(HYBRID), None),
        ("dflash", DENSE, drafters.dflash(DENSE), None),
        ("dflash, windowed", HYBRID, drafters.dflash(HYBRID, **SLIDING), None),
        ("draft_model", DENSE, drafters.small_model(DENSE, **long), "w4a16"),
    ):
        method = name.partition(",")[0]
        yield name, (_packed(target), hollow.pack(*drafter, format), two, _drafting(method))
    gemma = models.KINDS["gemma4"]
    assistant = _packed(drafters.gemma_assistant(gemma))
    yield "mtp, gemma4", (_packed(gemma), assistant, two, _drafting("mtp"))
    yield "lora", (_packed(DENSE, "w4a16"), None, two, LORA)
    everywhere = LORA | {"fully_sharded_loras": True, "enable_lora_embedding_modules": True}
    yield "lora, sharded", (_packed(DENSE), None, two, everywhere)
    yield "lora, hybrid", (_packed(HYBRID), None, two, LORA)
    experts = LORA | {"max_expert_lora_rank": 32}
    yield "lora, experts", (_packed(models.KINDS["qwen3_next"]), None, two, experts)


CASES = {name: job for name, job in _cases() if name in QUICK or os.environ.get("THOROUGH") == "1"}


@cache
def engine_says():
    work = [(load_all, job) for job in CASES.values()]
    return dict(zip(CASES, jobs.run(work, CARD, ANYCARD_CHECKPOINT_CHECK="0"), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_weights_and_cache(name, tmp_path):
    target, drafter, case, options = CASES[name]
    options = save(tmp_path, target, drafter, options)
    texts = {key: json.dumps(one) if isinstance(one, dict) else one for key, one in options.items()}
    verdict = foresight.judge(tmp_path / "target", case, CARD, **SERVER | texts)
    real = engine_says()[name]
    assert real.get("traceback") is None, real["traceback"]
    assert verdict.ok, verdict.findings[0]
    assert verdict.memory[-1].weights == pytest.approx(real["bytes"], rel=0.01)
    assert verdict.kv_bytes_per_request_per_gpu == pytest.approx(real["request"], rel=0.01)
    if case.pp == 1:  # The target's own size must not hide an error in what is added to it.
        alone = foresight.judge(tmp_path / "target", case, CARD, **SERVER).memory[-1].weights
        added = verdict.memory[-1].weights - alone
        assert added == pytest.approx(real["bytes"] - real["alone"], rel=0.01)


@pytest.mark.parametrize("model_type", speculation.MTP_TYPES)
def test_vllm_has_an_mtp_class_for_each_type_that_we_count(model_type):
    from transformers import PreTrainedConfig
    from vllm.config import SpeculativeConfig

    classes = {"glm4_moe": "Glm4MoeForCausalLM", "glm4_moe_lite": "Glm4MoeLiteForCausalLM"}
    config = PreTrainedConfig(architectures=[classes.get(model_type, "Any")])
    config.update({"model_type": model_type, "num_nextn_predict_layers": 1})
    assert "MTP" in SpeculativeConfig.hf_config_override(config).architectures[0]
