"""Builds a drafter's embedding and head with no weights, where it will use its target's.

vLLM builds and loads both, and only then replaces them. For a vocabulary of 250,000 that takes
5 GB more for a moment, which a card that the target nearly fills does not have.
"""

import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NoReturn

from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from anycard.errors import AnycardError

Kind = Literal["embedding", "head"]
# The last part of a module's name, in vLLM or in a checkpoint. `head` is `shared_head.head`.
KINDS: dict[str, Kind] = {"embed_tokens": "embedding", "lm_head": "head", "head": "head"}


def kind_of(module: str) -> Kind | None:
    return KINDS.get(module.rpartition(".")[2])


class BorrowedMethod(QuantizeMethodBase):  # type: ignore[misc]
    """Holds a layer's place until vLLM puts the target's layer there."""

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        pass

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        return layer

    def apply(self, layer: Any, *_: Any, **__: Any) -> NoReturn:
        raise AnycardError(
            f"the drafter has no {layer.prefix or 'embedding'}, and cannot use its target's",
            "Use a drafter that was trained for this model.",
        )

    def embedding(self, layer: Any, *_: Any, **__: Any) -> NoReturn:
        self.apply(layer)


@contextmanager
def weightless(kinds: Collection[Kind]) -> Iterator[None]:
    """Layers of these kinds that are built inside get no weights.

    It wraps the constructor, since a drafter in 16 bits has no quantization config to ask.
    """
    build = VocabParallelEmbedding.__init__
    signature = inspect.signature(build)

    def build_weightless(*arguments: Any, **options: Any) -> None:
        given = signature.bind(*arguments, **options).arguments
        # Qwen's MTP layers give their embedding no prefix.
        if kind_of(given.get("prefix") or "embed_tokens") in kinds:
            options["quant_method"] = BorrowedMethod()
        build(*arguments, **options)

    VocabParallelEmbedding.__init__ = build_weightless
    try:
        yield
    finally:
        VocabParallelEmbedding.__init__ = build
