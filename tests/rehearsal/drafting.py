"""Loads a target and then its drafter as vLLM's speculators do, and runs the drafter's layers."""

import logging
from unittest import mock

import torch

from rehearsal import reference_kernels, rehearse
from support import checkpoints, draft_pairs


def _load_drafter(target, config):
    from vllm.config import replace
    from vllm.model_executor.model_loader import get_model
    from vllm.v1.worker.gpu.spec_decode.dflash.utils import load_dflash_model
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    speculative = config.speculative_config
    if speculative.method == "draft_model":
        own = replace(config, model_config=speculative.draft_model_config, quant_config=None)
        return get_model(vllm_config=own, prefix="draft_model")
    return (load_dflash_model if speculative.method == "dflash" else load_eagle_model)(
        target, config
    )


def _vocabulary_layers(model):
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    return [layer for layer in model.modules() if isinstance(layer, VocabParallelEmbedding)]


def _errors(layers, dense):
    errors = {}
    for layer in layers:
        is_experts = hasattr(layer, "global_num_experts")
        name = (layer.layer_name if is_experts else layer.prefix).removeprefix("draft_model.")
        got, right, _ = (rehearse._experts if is_experts else rehearse._linear)(name, layer, dense)
        errors[name] = ((got - right).norm() / right.norm()).nan_to_num(9).item()
    return errors


def load(folder, pair, damage=None):
    """`damage` changes the drafter's stored tensors, in place, before they are saved."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    target, drafter = draft_pairs.generate(pair)
    if damage:
        damage(drafter[1])
    path, drafting = draft_pairs.save(folder, pair, target, drafter)
    model, config = rehearse.load(path, pair.target, speculative_config=drafting)
    allocated = []

    def note_table(layer, name, param):
        if isinstance(layer, VocabParallelEmbedding) and param is not None:
            allocated.append(layer.prefix)

    with set_current_vllm_config(config), reference_kernels.dispatchers():
        with (
            torch.nn.modules.module.register_module_parameter_registration_hook(note_table),
            mock.patch.object(logging.getLogger("vllm.anycard"), "info_once") as logged,
        ):
            loaded = _load_drafter(model, config)
        shared = set(model.modules())
        own = [one for one in rehearse.quantized_layers(loaded).values() if one not in shared]
        with torch.inference_mode():
            errors = _errors(own, drafter[2])
    tables = _vocabulary_layers(loaded)
    return {
        "errors": errors,
        "left to vLLM": [layer.prefix for layer in own if not rehearse.plans_of(layer)],
        "tables built": {prefix.rpartition(".")[2] for prefix in allocated},
        "tables kept": {one.prefix.rpartition(".")[2] for one in tables if one not in shared},
        "log": "\n".join(call.args[0] % call.args[1:] for call in logged.call_args_list),
        "key": config.compile_factors().get("additional", {}).get("anycard_draft_plan"),
    }


def load_with_ngrams(folder, case, damage):
    """vLLM then calls the target's config the draft's too."""
    config, stored, _ = checkpoints.generate(case)
    damage(stored)
    drafting = {"method": "ngram", "num_speculative_tokens": 2}
    rehearse.load(checkpoints.save(folder, config, stored), case, speculative_config=drafting)
    return {}


def negate_some_scales(stored):
    stored["mtp.layers.0.mlp.down_proj.scales"][0].neg_()


def drop_the_layer(stored):
    for name in [name for name in stored if name.startswith("mtp.")]:
        del stored[name]


def drop_a_plain_matrix(stored):
    del stored["midlayer.self_attn.k_proj.weight"]


def drop_a_bias(stored):
    del stored["model.layers.0.self_attn.k_proj.bias"]
