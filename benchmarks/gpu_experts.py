"""Times whole layers of experts on a GPU: our Triton kernels beside vLLM's and the vendor's.

It runs in the engine's Python. The router's top-k is the same for every kernel, and is left out.
"""

import os
from contextlib import suppress
from functools import partial

import torch
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.plugins import load_general_plugins

from anycard.plan import card_kernels
from anycard.plan.kernel_timings import Shape
from anycard_engine.autotune import candidates, stopwatch
from anycard_engine.lowering import kernel_choice
from anycard_engine.selftest import fingerprint
from anycard_engine.verify import measure

OURS, VLLMS = "PortableTritonExperts", "TritonExperts"
# Experts, choices, hidden size and intermediate size.
MODELS = {"Qwen3-30B-A3B": (128, 8, 2048, 768), "Mixtral": (8, 2, 4096, 14336)}
LAYOUTS = {"4-bit g128 sym": True, "4-bit g128 asym": False}  # Whether it is symmetric.
TOKENS = (1, 4, 16, 64, 2048)
DISTINCT_EXPERTS = 3  # Enough for a wrong route to show. Each still has memory of its own.
TOLERANCE = 0.02
READ_BYTES = 1 << 30


def layers_on_each_kernel(shape, choices, dtype, device):
    """The same weights on ours, on vLLM's Triton kernel and on each other that takes them."""
    sizes = {"w1": (shape.columns, shape.rows), "w2": (shape.rows, shape.columns)}
    sizes["w3"] = sizes["w1"]
    distinct = [
        {name: candidates.random_matrix(*size, shape, dtype) for name, size in sizes.items()}
        for _ in range(DISTINCT_EXPERTS)
    ]
    experts = [distinct[number % DISTINCT_EXPERTS] for number in range(shape.experts)]
    listed = [kernel.name for kernel in kernel_choice.card().experts if "int" in kernel.encodings]
    settings, layers = get_current_vllm_config().kernel_config, {}
    for name in dict.fromkeys([OURS, VLLMS, *listed]):
        # NVIDIA's lists lack vLLM's Triton kernel, so each is asked for as a user would.
        settings.moe_backend = card_kernels.named(name).moe_backend or "auto"
        with suppress(measure.NotChosen):
            layer = measure.loaded_experts(experts, choices, name, dtype, device).routed_experts
            layer.quant_method.process_weights_after_loading(layer)
            layers[name] = layer
    if absent := {OURS, VLLMS} - layers.keys():
        raise SystemExit(f"{', '.join(sorted(absent))} did not take {shape}")
    return layers


def time_layers(layers, tokens, device):
    """Each kernel's seconds for a call, and the number of experts that a call reads."""
    moe = layers[OURS].moe_config
    count, choices = moe.num_experts, moe.experts_per_token
    # The calls of a round take the experts in turn, so that none finds its weights in the cache.
    first = torch.rand(tokens, count).topk(choices).indices
    order = torch.randperm(count)
    first[0] = torch.arange(choices)
    routes = [order[(first + step) % count] for step in range(0, count, choices)]
    routes = [ids.to(device, torch.int32) for ids in routes[: 2 if tokens > 64 else None]]
    x = torch.randn(tokens, moe.hidden_dim).to(device, moe.in_dtype)
    shares = torch.rand(tokens, choices).softmax(1).to(device)
    with set_forward_context(None, get_current_vllm_config(), num_tokens=tokens):
        outputs = {
            name: layer.forward_modular(x.clone(), shares, routes[0]).float()
            for name, layer in layers.items()
        }
        for name, output in outputs.items():
            if not (output - outputs[VLLMS]).norm() <= TOLERANCE * outputs[VLLMS].norm():
                raise SystemExit(f"{name} and {VLLMS} disagree at {tokens} tokens")
        calls = {
            name: [partial(layer.forward_modular, x.clone(), shares, ids) for ids in routes]
            for name, layer in layers.items()
        }
        return stopwatch.seconds(calls, device), len(first.unique())


def bytes_per_second(device):
    data = torch.ones(READ_BYTES // 4, device=device)
    return READ_BYTES / stopwatch.seconds({"read": [data.sum] * 4}, device)["read"]


def print_table(model, layout, limit, device):
    count, choices, hidden, inner = MODELS[model]
    shape = Shape(hidden, inner, 4, 128, LAYOUTS[layout], experts=count)
    layers = layers_on_each_kernel(shape, choices, torch.float16, device)
    expert_bytes = sum(gemm.bytes for gemm in layers[OURS].quant_method.plan.gemms.values())
    print(f"\n| {model}, {layout} |", " | ".join(layers), "|")
    print("|---" * (1 + len(layers)) + "|")
    for tokens in TOKENS:
        times, read = time_layers(layers, tokens, device)
        cells = (f"{t * 1e6:.1f} ({read * expert_bytes / t / limit:.0%})" for t in times.values())
        print(f"| {tokens} tokens |", " | ".join(cells), "|", flush=True)


def main():
    os.environ["ANYCARD_KERNEL_CHECK"] = "0"  # The kernels are compared with each other here.
    load_general_plugins()
    torch.manual_seed(0)
    device = torch.device(fingerprint.device())
    if device.type == "cpu":
        raise SystemExit("This needs a GPU.")
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        measure.join_alone(device)
        limit = bytes_per_second(device)
        print(f"{fingerprint.describe(str(device))['card']} reads {limit / 1e9:.0f} GB/s.")
        print("Times are microseconds for a layer in float16, with their share of that rate.")
        for model in MODELS:
            for layout in LAYOUTS:
                print_table(model, layout, limit, device)


if __name__ == "__main__":
    main()
