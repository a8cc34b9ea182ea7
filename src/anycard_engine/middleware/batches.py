"""Finds requests that are larger than the whole queue. They get 400, since no retry would help."""

import json
from contextlib import suppress
from typing import Any

PAIRS = ("text_1", "text_2", "data_1", "data_2", "queries", "documents", "items")
# The fields that can list several prompts, by the end of the route's path.
FIELDS = {
    "/chat/completions/batch": ("messages",),
    "/completions": ("prompt", "prompt_embeds"),
    "/embeddings": ("input",),
    "/embed": ("texts", "images", "inputs"),
    "/pooling": ("input",),
    "/classify": ("input",),
    "/score": PAIRS,
    "/rerank": PAIRS,
    "/invocations": ("prompt", "prompt_embeds", "input", *PAIRS),
}


def sequence_count(path: str, body: bytes) -> int:
    """The fewest sequences that the request puts in the queue. vLLM refuses a malformed one."""
    fields = next((names for end, names in FIELDS.items() if path.endswith(end)), ())
    with suppress(ValueError, TypeError, RecursionError, OverflowError):
        if fields and isinstance(request := json.loads(body), dict):
            prompts = max(_prompts(request.get(name)) for name in fields)
            # Only the routes that generate know `n`.
            is_generating = "completions" in path or (
                path == "/invocations" and "prompt" in request
            )
            return prompts * int(request.get("n") or 1) if is_generating else prompts
    return 1


def _prompts(value: object) -> int:
    """A list of numbers is the tokens of one prompt."""
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return len(value)
    return 1


def too_many(asked: int, most: int) -> str:
    return (
        f"This request asks for {asked} sequences (its prompts times n), and the server takes "
        f"{most} at once. Split it, or raise max-num-queued-reqs on the server."
    )


def guard_admission(engine: Any, most: int) -> None:
    """Limit the routes that FIELDS leaves out too. They tell the engine their own count."""
    from vllm.exceptions import VLLMValidationError  # The router needs the rest, without vLLM.

    stock = engine.check_admission

    def check_admission(n: int = 1, request_id: str | None = None) -> None:
        if n > most:
            raise VLLMValidationError(too_many(n, most))
        stock(n, request_id)

    engine.check_admission = check_admission
