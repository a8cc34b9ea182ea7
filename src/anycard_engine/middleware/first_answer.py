"""Runs one real request before the server opens, so that a model that gives NaN is never healthy.

vLLM would sample token 0 from such logits, and answer "!!!!" with status 200.
"""

import math
import uuid
from collections.abc import Iterator
from typing import Any

from vllm import PoolingParams, SamplingParams
from vllm.logger import init_logger

from anycard.errors import AnycardError
from anycard_engine import refusal

logger = init_logger("vllm.anycard")
PROMPT_TOKENS = 8
# The second token comes from the kernels that decode, which differ from those that read a prompt.
SAMPLING = {"max_tokens": 2, "ignore_eos": True, "temperature": 0, "logprobs": 0}
POOLING_TASKS = ("embed", "classify", "token_embed", "token_classify")


async def require_numbers(engine: Any) -> None:
    if await gives_numbers(engine):
        return
    dtype = str(engine.model_config.dtype).removeprefix("torch.")
    fix = "Run `anycard verify` to try the card's kernels, or use another checkpoint."
    if dtype == "float16":
        fix = "It may overflow float16: try --dtype bfloat16, or else another checkpoint."
    with refusal.reported():
        raise AnycardError(f"the model's output is NaN in {dtype}, so it cannot be served", fix)


async def gives_numbers(engine: Any) -> bool:
    try:
        return all(map(math.isfinite, await answer(engine)))
    except Exception as error:  # Some models take no such request. The forward pass judges them.
        if engine.errored:  # On a CPU, this may have been the model's first run.
            raise
        logger.warning_once("The model's output was not checked for NaN: %s", str(error))
        return True


async def answer(engine: Any) -> list[float]:
    """The model's numbers for a fixed prompt. Empty for one that needs audio to start from."""
    config, tasks = engine.model_config, await engine.get_supported_tasks()
    length = max(min(PROMPT_TOKENS, config.max_model_len - 2), 1)
    # Special tokens lie at either end of a vocabulary, and some need an image beside them.
    middle = config.get_vocab_size() // 4
    prompt = {"prompt_token_ids": list(range(middle, middle + length))}
    name = f"first-answer-{uuid.uuid4().hex}"
    if "generate" in tasks and not config.is_encoder_decoder:
        outputs = engine.generate(prompt, SamplingParams(detokenize=False, **SAMPLING), name)
        return [value async for output in outputs for value in _log_probabilities(output)]
    task = next((task for task in POOLING_TASKS if task in tasks), None)
    if task is None:
        return []
    outputs = engine.encode(prompt, PoolingParams(task=task), name)
    return [float(output.outputs.data.float().sum()) async for output in outputs]


def _log_probabilities(output: Any) -> Iterator[float]:
    for position in output.outputs[0].logprobs or ():
        yield from (candidate.logprob for candidate in position.values())
