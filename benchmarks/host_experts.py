"""Times the host's half of a split layer against the memory's bandwidth: `make bench-host-experts`.

The layers are the engine's own, at Qwen3.6-35B-A3B's shapes, with every expert on the host. Each
call is a whole `forward_modular`, so the hand-off is in the time. On a GPU that crosses the bus.
Without one, the card's buffers are in RAM too, and the CPU also does the card's part of it.
"""

import argparse
import os
import statistics
import time

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.platforms import current_platform

from anycard import tables
from anycard.bench import bandwidth
from anycard_engine.kernels import packed
from anycard_engine.lowering.experts.host import settings, split, start
from anycard_engine.lowering.sym_int4 import SymInt4Config
from anycard_engine.verify import measure

EXPERTS, ROUTED, HIDDEN, INNER = 256, 8, 2048, 512
DTYPE = torch.bfloat16
TOKENS = (1, 4)


def build(count, device):
    """Layers of 4-bit experts in groups of 128, with random codes."""
    os.environ["ANYCARD_KERNEL_CHECK"] = (
        "0"  # It would try the card's kernels, which do not run here.
    )
    config = VllmConfig()
    config.load_config.load_format = "dummy"
    config.offload_config.host_experts, config.offload_config.stream_experts_from = EXPERTS, 0
    with set_current_vllm_config(config):
        measure.join_alone(device)
        with device:
            model = torch.nn.ModuleList(
                FusedMoEFactory(
                    *(EXPERTS, ROUTED, HIDDEN, INNER),
                    params_dtype=DTYPE,
                    quant_config=SymInt4Config(),
                    prefix=f"layers.{number}.experts",
                )
                for number in range(count)
            )
        for layer in split.layers_of(model):
            for stack in layer.quant_method.host.layer.stacks:
                stack.words.data.random_(-(2**31), 2**31)
                stack.scales.data.fill_(0.01)
            layer.quant_method.process_weights_after_loading(layer)
        start.connect(model, config)
    return split.layers_of(model)


def read_gb_per_s(layers, tokens, steps, device):
    """The bytes of the experts that the steps are routed to, over the time that they take."""
    x = torch.randn(tokens, HIDDEN, dtype=DTYPE, device=device)
    weights = torch.full((tokens, ROUTED), 1 / ROUTED, device=device)
    routes = torch.rand(steps * len(layers), tokens, EXPERTS).topk(ROUTED).indices.int()
    experts_read = sum(len(ids.unique()) for ids in routes)
    calls = list(zip(layers * steps, routes.to(device), strict=True))
    started = time.perf_counter()
    for layer, ids in calls:
        out = layer.forward_modular(x, weights, ids)
    assert 0 < out.float().norm() < torch.inf  # It also waits for the card.
    seconds = time.perf_counter() - started
    expert_bytes = len(layers[0].quant_method.host.block.data) / EXPERTS
    return experts_read * expert_bytes / seconds / 1e9, seconds / len(calls)


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 0.42 GB (default: 6)")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=200, help="in each round (default: 200)")
    args = parser.parse_args()
    device = torch.device(current_platform.device_type, None if current_platform.is_cpu() else 0)
    layers = build(args.layers, device)
    torch.set_num_threads(1)  # As vLLM does on a GPU once the model has loaded.
    size = sum(len(layer.quant_method.host.block.data) for layer in layers)
    print(
        f"{size / 1e9:.2f} GB of experts, {settings.threads(1)} threads on "
        f"{packed.chosen_path()}, the card's buffers on {device}"
    )
    rows = []
    for tokens in TOKENS:
        read_gb_per_s(layers, tokens, 10, device)
        # A shared machine's bandwidth drifts, so each round measures its own.
        rounds = [
            (bandwidth.read_gb_per_s(), *read_gb_per_s(layers, tokens, args.steps, device))
            for _ in range(args.rounds)
        ]
        memory, read, seconds = map(statistics.median, zip(*rounds, strict=True))
        shares = sorted(ours / most for most, ours, _ in rounds)
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        rows.append((str(tokens), f"{seconds * 1e6:.0f}", f"{read:.1f}", f"{memory:.1f}", share))
    print(tables.columns(("tokens", "µs a layer", "GB/s", "memory's GB/s", "share"), rows))


if __name__ == "__main__":
    main()
