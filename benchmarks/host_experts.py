"""Times the host's half of a split layer against the memory's bandwidth: `make bench-host-experts`.

The layers are the engine's own, at Qwen3.6-35B-A3B's shapes, with every expert on the host. The
host's half is the copy of the request, the wait for it, the experts and the copy of the answer.
A whole call adds the card's own part: mapping the ids, packing the request and taking the answer.
Without a GPU, the card's buffers are in RAM too, and the CPU does that part.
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


class HostsHalf:
    """Adds up the time in the two breaks of the graph, which are all that the host runs."""

    def __init__(self, exchange):
        self.seconds = 0.0
        exchange._start, exchange._finish = map(self._timed, (exchange._start, exchange._finish))

    def _timed(self, function):
        def timed(*arguments):
            started = time.perf_counter()
            function(*arguments)
            self.seconds += time.perf_counter() - started

        return timed


def read_gb_per_s(layers, half, tokens, steps):
    """The chosen experts' bytes over the time of the host's half, and over that of whole calls."""
    device = layers[0].quant_method.host.card
    x = torch.randn(tokens, HIDDEN, dtype=DTYPE, device=device)
    weights = torch.full((tokens, ROUTED), 1 / ROUTED, device=device)
    routes = torch.rand(steps * len(layers), tokens, EXPERTS).topk(ROUTED).indices.int()
    expert_bytes = len(layers[0].quant_method.host.block.data) / EXPERTS
    gigabytes = sum(len(ids.unique()) for ids in routes) * expert_bytes / 1e9
    calls = list(zip(layers * steps, routes.to(device), strict=True))
    half.seconds, started = 0.0, time.perf_counter()
    for layer, ids in calls:
        out = layer.forward_modular(x, weights, ids)
    assert 0 < out.float().norm() < torch.inf  # It also waits for the card.
    return gigabytes / half.seconds, gigabytes / (time.perf_counter() - started)


def share(reads, memory):
    shares = sorted(read / most for read, most in zip(reads, memory, strict=True))
    return f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=6, help="each takes 0.42 GB (default: 6)")
    parser.add_argument("--rounds", type=int, default=15)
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
    half, rows = HostsHalf(layers[0].quant_method.exchange), []
    for tokens in TOKENS:
        read_gb_per_s(layers, half, tokens, steps=10)
        # A shared machine's bandwidth drifts, so each round measures its own.
        rounds = [
            (bandwidth.read_gb_per_s(), *read_gb_per_s(layers, half, tokens, args.steps))
            for _ in range(args.rounds)
        ]
        memory, of_half, of_whole = zip(*rounds, strict=True)
        rates = (f"{statistics.median(rates):.1f}" for rates in (memory, of_half))
        rows.append((str(tokens), *rates, share(of_half, memory), share(of_whole, memory)))
    heads = ("tokens", "memory's GB/s", "host's half", "its share", "share of a whole call")
    print(tables.columns(heads, rows))


if __name__ == "__main__":
    main()
