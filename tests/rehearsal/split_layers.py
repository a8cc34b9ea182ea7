"""Rehearses layers whose experts are split between the card and the host."""

from unittest import mock

import torch

from rehearsal import meta_card, reference_experts


def is_split(layer):
    return hasattr(layer, "host_expert_map")


def connect(model, config):
    """As vLLM's worker does after a load. There is no driver to pin memory, or to make streams."""
    # Stock vLLM is rehearsed too, and it has neither this option nor the plugin.
    if not getattr(config.offload_config, "host_experts", 0):
        return
    from vllm.config import set_current_vllm_config
    from vllm.utils import torch_utils

    from anycard_engine.lowering.experts.host import start

    with (
        set_current_vllm_config(config),
        mock.patch.object(torch_utils, "PIN_MEMORY", False),
        mock.patch.object(torch, "get_device_module", return_value=torch.cpu),
    ):
        start.connect(model, config)


def outputs(layer, x, weights, ids):
    """The layer's output with the CPU computing the host's experts, above that with them streamed."""
    method, hidden = layer.quant_method, x.shape[1]
    x = torch.nn.functional.pad(x, (0, layer.moe_config.hidden_dim - hidden))  # As vLLM's runner.

    def by_reference(layer, x, topk_weights, topk_ids, **_):
        with mock.patch.object(layer, "quant_method", method.card):
            out = reference_experts.output(layer, x[:, :hidden], topk_weights, topk_ids)
        return torch.nn.functional.pad(out, (0, x.shape[1] - hidden)).to(x.dtype)

    if method.card and method.card.moe_kernel:
        method.card.apply = by_reference
    both = []
    for method.streams_from in (len(x) + 1, len(x)):
        both.append(layer.forward_modular(x, weights, ids.int())[:, :hidden])
    return torch.cat(both)


def held_by(layers):
    """The bytes of the host's pool, and of the card's buffers for streaming it."""
    methods = [layer.quant_method for layer in layers if is_split(layer)]
    streamer = methods and getattr(methods[0], "streamer", None)
    return {
        "host_bytes": sum(method.host.block.data.nbytes for method in methods),
        "staging_bytes": streamer.landing.nbytes + streamer.working.nbytes if streamer else 0,
    }


def steps_on_two_devices(folder, case, tokens, **options):
    """For each number of `tokens`, the bytes that one step sends to a card on the meta device.

    That card refuses any operator that mixes its tensors with the host's, and so does Triton here.
    """
    from triton.runtime.interpreter import GridExecutor

    from anycard_engine.lowering.experts.host import split
    from rehearsal import rehearse
    from support import checkpoints

    def launch(_executor, *arguments, **_):
        if any(torch.is_tensor(one) and not one.is_meta for one in arguments):
            raise meta_card.MixedDevices("a Triton kernel got a tensor on the host")

    checkpoints.save(folder, *checkpoints.generate(case)[:2])
    config, card = rehearse.configure(folder, case, **options), meta_card.MetaCard()
    model = rehearse.load_onto(card, config)
    connect(model, config)
    layers, sent = split.layers_of(model), {}
    for count in tokens:
        moe, card.sent_bytes = layers[0].moe_config, 0
        with meta_card.META:
            x = torch.empty(count, moe.hidden_dim, dtype=layers[0].params_dtype)
            weights = torch.empty(count, moe.experts_per_token)
        with card, mock.patch.object(GridExecutor, "__call__", launch), torch.inference_mode():
            assert all(one.forward_modular(x, weights, weights.int()).is_meta for one in layers)
        sent[count] = card.sent_bytes
    devices = {tensor.device.type for tensor in (*model.parameters(), *model.buffers())}
    return {"sent": sent, "devices": devices, **held_by(layers)}
