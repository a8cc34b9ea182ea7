"""How a card's memory is spent, by the rules with which vLLM sizes its KV cache."""

from dataclasses import dataclass

from anycard.check import images
from anycard.check.settings import Settings, this_host_bytes
from anycard.checkpoint.config import Config
from anycard.hardware import catalog
from anycard.plan import host_experts

GIB = 1 << 30
DEFAULT_UTILIZATION = 0.92
# The share of the advertised memory that the driver reports: 23.56 of 24 GiB and 31.4 of 32 on
# NVIDIA's cards, 31.9 of 32 on AMD's, and 30.3 of 32 on Intel's.
VISIBLE = {"cuda": 0.981, "rocm": 0.995, "xpu": 0.947, "cpu": 1.0}
AFTER_ECC = 15 / 16
# vLLM's extensible KV cache, the default on these, leaves this much free and takes the rest.
MARGIN = {"cuda": GIB, "rocm": 3 * GIB}
MARGIN_OF_ACTIVATIONS = 0.75
# These are round estimates, not measurements.
CONTEXT = GIB // 2  # The driver's context, which --gpu-memory-utilization does not count.
WORKSPACES = GIB // 4
GRAPHS = GIB // 2  # With every batch size up to LARGEST_GRAPH.
CPU_PROCESS = 3 * GIB // 2
# These follow logs of two cards with two requests. Their graphs took 0.09 and 0.14 GiB, and all that
# was neither weights nor a drafter's buffers took at most 0.41 GiB, WORKSPACES included.
FEW_GRAPHS = GIB // 8
COLLECTIVES = 3 * GIB // 16
LARGEST_GRAPH = 512
# A step holds logits in 16 bits, in 32, and one more copy for sampling.
LOGIT_BYTES = 10
VERIFIED_CHUNK = GIB  # Drafted tokens' logits are widened to 32 bits in chunks of this size.
MLA_PREFILL_TOKENS = 65536


@dataclass(frozen=True)
class Memory:
    card: catalog.Gpu
    total: int
    weights: int
    activations: int
    overhead: int
    spare: int  # What is left for the KV cache; negative if the rest does not fit.
    kv_cache: int


def capacity(card: catalog.Gpu, ranks: int, host_bytes: int | None = None) -> int:
    """The bytes that one rank can use. Ranks on a CPU share the machine's memory."""
    if card.memory is None:
        return (host_bytes or this_host_bytes()) // ranks
    if card.memory % 1:  # An advertised size is a whole number, so this one was detected.
        return int(card.memory * GIB)
    return int(card.memory * GIB * VISIBLE[card.arch.target] * (AFTER_ECC if card.ecc else 1))


def spend(
    card: catalog.Gpu,
    weights: int,
    request: int,
    config: Config,
    settings: Settings,
    buffers: int = 0,
) -> Memory:
    """`request` is the cache that one request of full length needs.

    `buffers` are a drafter's, and those through which experts are streamed from the host.
    """
    ranks = settings.tensor_ranks * settings.stages
    target = card.arch.target
    total = capacity(card, ranks * settings.replicas, settings.host_bytes)
    activations = _activations(config, settings)
    if target == "cpu":
        context, runtime = 0, CPU_PROCESS
    else:
        context, runtime = CONTEXT, WORKSPACES
        if target in MARGIN and not settings.is_on("enforce-eager"):
            runtime += _graphs(settings)
        if ranks > 1:
            runtime += COLLECTIVES
    runtime += buffers
    budget = total - context
    if settings.cache_bytes is None:
        grows = target in MARGIN and settings.args.get("enable-extensible-kv-cache") is not False
        if grows:
            budget -= max(MARGIN[target], int(MARGIN_OF_ACTIVATIONS * activations))
        share = settings.utilization or (1.0 if grows else DEFAULT_UTILIZATION)
        budget = min(budget, int(total * share))
    spare = budget - runtime - weights - activations
    wanted = spare
    if target == "cpu" and settings.utilization is None:  # Our patch's default on a CPU.
        wanted = max(total // 8, 2 * request)
    kv_cache = max(0, min(spare, settings.cache_bytes or wanted))
    return Memory(
        card=card,
        total=total,
        weights=weights,
        activations=activations,
        overhead=total - budget + runtime,
        spare=spare,
        kv_cache=kv_cache,
    )


def _graphs(settings: Settings) -> int:
    """vLLM captures a graph for every eighth batch size, up to twice a step of decoding."""
    decoded = settings.batch_requests * (1 + settings.draft_tokens)
    largest = min(2 * decoded, settings.batch_tokens, LARGEST_GRAPH)
    if settings.host_experts:
        largest = min(largest, host_experts.MOST_TOKENS_IN_A_GRAPH)
    size = FEW_GRAPHS + (GRAPHS - FEW_GRAPHS) * largest // LARGEST_GRAPH
    return 2 * size if settings.is_on("enable-lora") else size  # With adapters, and without.


def _logits(config: Config, settings: Settings) -> int:
    sampled = min(settings.batch_requests, settings.batch_tokens) * config.vocabulary
    rows = min(settings.batch_requests * (1 + settings.draft_tokens), settings.batch_tokens)
    verified = rows * config.vocabulary
    return max(sampled * LOGIT_BYTES, 2 * verified + min(4 * verified, VERIFIED_CHUNK))


def _activations(config: Config, settings: Settings) -> int:
    """The peak of one full step: vLLM runs the tower, the decoder and the sampler in turn."""
    number, ranks = config.number, settings.tensor_ranks
    top_k = number("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk")
    dense = number("intermediate_size") or 4 * config.hidden
    routed = top_k * (3 * (number("moe_intermediate_size") or dense) // ranks + config.hidden)
    values = settings.batch_tokens * (max(3 * dense // ranks, routed) + 4 * config.hidden)
    if config.latent:  # MLA's prefill expands a chunk of latents into full keys and values.
        width = number("qk_nope_head_dim") + number("v_head_dim")
        tokens = min(MLA_PREFILL_TOKENS, 8 * (settings.length or config.longest))
        values += tokens * config.heads // ranks * width
    logits = _logits(config, settings)
    vision, width = images.peak(config, settings), settings.float_bytes
    return max(vision.tower * width, vision.cached * width + max(values * width, logits))
