"""Samples from a head of which most rows are read only in 8 bits, and gets the same token.

The screened head gives the true logit for its highest rows, and an upper bound for every other.
Penalties, biases, masks and temperature never lower a bound beneath the logit that it stands for.
So if the rows that a request samples from are then all true ones, they are the rows that the whole
head would have given. If they are not, the step samples again from the whole head.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from vllm.logger import init_logger
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.v1.worker.cpu.sampler import CPUSampler

from anycard_engine.kernels import packed
from anycard_engine.lowering import cpu_step

logger = init_logger("vllm.anycard")

SMALLEST_HEAD = 1 << 23  # In weights. A smaller one is read too quickly to gain anything.
LARGEST_TOP_K = 128
SPARE_ROWS = 16  # For the leading rows that a penalty or a bias pushes down.
REST_STEPS = 8  # A miss reads the head one and a half times, and another is then likely.
Result = TypeVar("Result")


class Screen:
    def __init__(self, model: Any, sampler: Any, spare_bytes: Callable[[], int]) -> None:
        self._model, self._sampler, self._spare_bytes = model, sampler, spare_bytes
        self._is_usable = type(sampler) is CPUSampler and not (
            sampler.compute_nans or sampler.return_sampling_mask
        )
        self._head: tuple[Any, packed.ScreenedHead] | None = None
        self._resting = 0
        self.hits = self.misses = 0

    def sample(self, sample: Callable[[], Result], hidden_states: Tensor, batch: Any) -> Result:
        """Returns what `sample` does, which computes the logits and hands them to the sampler."""
        needed = self._needed(batch)
        if needed is None or not self._prepare(hidden_states):
            return sample()
        if self._resting:
            self._resting -= 1
            return sample()
        is_processed = self._sampler.needs_logits_processing[batch.idx_mapping_np].any()
        process, verdicts = self._sampler.apply_sampling_params, []

        def judge(*given: Any, **options: Any) -> Tensor:
            scores: Tensor = process(*given, **options)
            verdicts.append(packed.exact_rows_lead(scores, exact[0], needed))
            return scores

        with (
            self._screening(max(needed) + (SPARE_ROWS if is_processed else 0)) as exact,
            _replaced(self._sampler, "apply_sampling_params", judge),
        ):
            result = sample()
        if verdicts == [True]:
            self.hits += 1
            return result
        self.misses, self._resting = self.misses + 1, REST_STEPS
        return sample()

    def _needed(self, batch: Any) -> list[int] | None:
        """For each row of logits, how many of the highest can matter. None if all of them do."""
        if not self._is_usable or self._sampler.get_logprobs_dims(batch.idx_mapping_np):
            return None
        states, requests = self._sampler.sampling_states, batch.expanded_idx_mapping.numpy()
        is_greedy = states.temperature_np[requests] == 0
        needed: list[int] = np.where(is_greedy, 1, states.top_k_np[requests]).tolist()
        return needed if needed and max(needed) <= LARGEST_TOP_K else None

    @contextmanager
    def _screening(self, keep: int) -> Iterator[list[Tensor]]:
        """Yields a list, which gets the mask of true rows as the head is used."""
        assert self._head
        layer, head = self._head
        masks: list[Tensor] = []

        def matmul(x: Tensor, *_: Any) -> Tensor:
            logits, exact = head(x, layer.org_vocab_size, keep)
            masks.append(exact)
            return logits

        with _replaced(layer, "cpu_linear", matmul):
            yield masks

    def _prepare(self, hidden_states: Tensor) -> bool:
        """Makes the copy at the first step that can use it, and tries it on the model's own code."""
        if self._head:
            return True
        self._is_usable = False
        logits_of = partial(self._model.compute_logits, hidden_states[:1])
        whole, layer = _find_head(self._model, logits_of)
        if layer is None or layer.weight.numel() < SMALLEST_HEAD:
            return False
        if 2 * layer.weight.numel() > self._spare_bytes():
            logger.info("The head is not screened, since memory is short.")
            return False
        self._head = layer, packed.ScreenedHead(layer.cpu_linear.matrix)
        with self._screening(keep=1) as masks:
            bounds = logits_of()
        # This fails if the model mixes the head's rows, as by a softmax, or reverses their order.
        exact = masks[0][: whole.shape[-1]]
        if not (torch.equal(bounds[:, exact], whole[:, exact]) and (bounds >= whole).all()):
            logger.info("The head is not screened, since the model reworks its logits.")
            self._head = None
            return False
        self._is_usable = True
        return True


def _find_head(model: nn.Module, logits_of: Callable[[], Tensor]) -> tuple[Tensor, Any]:
    """The logits, and the one layer that gave them, if it is on our kernel and has no bias."""
    calls = []

    def noting(layer: Any, matmul: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        calls.append(layer if bias is None and x.dim() == 2 and layer.tp_size == 1 else None)
        return matmul(x, weight, bias)

    with ExitStack() as watching:
        for layer in model.modules():
            matmul = vars(layer).get("cpu_linear")
            if isinstance(layer, VocabParallelEmbedding) and isinstance(matmul, cpu_step.Matmul):
                watching.enter_context(
                    _replaced(layer, "cpu_linear", partial(noting, layer, matmul))
                )
        logits = logits_of()
    is_one_head = len(calls) == 1 and calls[0] and logits.shape[-1] <= len(calls[0].weight)
    return logits, calls[0] if is_one_head else None


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    members = vars(owner)
    previous, members[name] = members.get(name), value
    try:
        yield
    finally:
        if previous is None:
            del members[name]
        else:
            members[name] = previous
