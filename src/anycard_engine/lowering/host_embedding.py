"""Moves embedding tables to the host's RAM, for `--cpu-offload-params embed_tokens`.

vLLM offers only decoder layers and towers to its offloader. A table is the cheapest thing to move,
because the card reads just one row of it over the bus for each token.
"""

from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.offloader import UVAOffloader, get_offloader

from anycard.plan import names

logger = init_logger("vllm.anycard")


def offload(model: nn.Module) -> None:
    """Call this once the model has loaded, since only then are its heads tied for good."""
    offloader = get_offloader()
    is_asked = (
        isinstance(offloader, UVAOffloader)
        and names.OFFLOADED_TABLES in offloader.cpu_offload_params
    )
    if not is_asked:
        return
    if not offloader.uva_offloading:
        # vLLM's other way would copy the whole table to the card at every step.
        logger.warning_once(
            "The embedding table stays on the card, which cannot read the host's RAM here. "
            "Under WSL2, set VLLM_WSL2_ENABLE_PIN_MEMORY=1."
        )
        return
    tables = sorted(_looked_up(model), key=_bytes, reverse=True)
    if not tables:
        logger.info_once("The embedding table stays on the card, since it is also the head.")
    offloader.wrap_modules((table for table in tables), prefix=names.OFFLOADED_TABLES)


def _looked_up(model: nn.Module) -> list[nn.Module]:
    """The tables that no head multiplies by."""
    heads = [
        module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, ParallelLMHead) or _leaf(name) in names.HEADS
    ]
    of_heads = {id(param) for head in heads for param in head.parameters()}
    tables = []
    for name, module in model.named_modules():
        if not isinstance(module, VocabParallelEmbedding):
            continue
        is_head = (
            not of_heads.isdisjoint(map(id, module.parameters()))
            or getattr(module.quant_method, "is_head", False)
            # Gemma 2 and Command R have no head, and multiply by the table itself.
            or (not heads and _leaf(name) in names.EMBEDDINGS)
        )
        if not is_head:
            tables.append(module)
    return tables


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _bytes(module: nn.Module) -> int:
    return sum(param.nbytes for param in module.parameters())
