"""What a sound server does. The questions are ones that a 360M model gets right at 4 bits.

A check is a function of the client, registered with `@check`. It fails by raising CheckFailed.
"""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import SkipTest

import httpx2

from anycard.serve.smoke import judge, samples, vectors
from anycard.serve.smoke.client import CheckFailed, Client
from anycard.serve.smoke.judge import logprob_fault, text_fault
from anycard.serve.smoke.samples import CAPITALS, CHAT_TOKENS, PROMPT, QUESTION

# Most answers are this short, and most reasoning names the answer this early.
BRIEF_TOKENS = 48
TOO_LONG = re.compile(r"context (length|size|window)|maximum model length")

Check = Callable[[Client], str | None]  # One that passes may return a note on what it tried.
CHECKS: dict[Check, str | None] = {}  # Each check and its task, in the order in which they run.


def check(task: str | None) -> Callable[[Check], Check]:
    """Register a check. With a `task`, it runs only on a server that does that task."""

    def register(function: Check) -> Check:
        CHECKS[function] = task
        return function

    return register


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise CheckFailed(fault)


def _reject(fault: str | None) -> None:
    if fault:
        raise CheckFailed(fault)


def _thought(message: dict[str, Any]) -> str:
    return str(message.get("reasoning") or message.get("reasoning_content") or "")


def _said(message: dict[str, Any]) -> str:
    return _thought(message) + (message.get("content") or "")


def _chat(client: Client, expected: str, messages: list[dict[str, Any]]) -> Any:
    """Asks for a long answer only if a brief one ends before it gets to `expected`."""
    choice = client.choice("chat/completions", messages=messages, max_tokens=BRIEF_TOKENS)
    if choice.get("finish_reason") == "length" and expected not in _said(choice["message"]):
        return client.choice("chat/completions", messages=messages, max_tokens=CHAT_TOKENS)
    return choice


def _judge_thought(client: Client, parts: list[dict[str, Any]], finish_reason: object) -> None:
    """`parts` is one message, or the deltas of a stream."""
    content = "".join(part.get("content") or "" for part in parts)
    _reject(judge.misfiled_fault(content, finish_reason, "".join(map(_thought, parts))))
    if client.keeps_thoughts_apart:
        _reject(judge.thought_fault(content))


def _skip_if_too_long(reply: httpx2.Response) -> None:
    if reply.status_code == 400 and TOO_LONG.search(reply.text):
        raise SkipTest("the request does not fit the server's context")


def _in_order(answer: dict[str, Any]) -> list[Any]:
    return sorted(answer["data"], key=lambda item: item["index"])


@check(None)
def test_models_are_listed(client: Client) -> None:
    models = client.models()
    _require(models, "the server lists no model")
    _require(client.model in (None, *models), f"{client.model} is not among {models}")


@check("completions")
def test_completion(client: Client) -> None:
    _reject(text_fault(client.choice("completions", prompt=PROMPT)["text"], "Paris"))


@check("chat")
def test_chat(client: Client) -> None:
    choice = _chat(client, "Paris", QUESTION)
    _reject(text_fault(_said(choice["message"]), "Paris"))
    _judge_thought(client, [choice["message"]], choice.get("finish_reason"))


@check("chat")
def test_streaming(client: Client) -> None:
    for length in (BRIEF_TOKENS, CHAT_TOKENS):
        events = client.events("chat/completions", messages=QUESTION, max_tokens=length)
        _require(events[-1:] == ["[DONE]"], "the stream does not end with [DONE]")
        choices = [choice for event in events[:-1] for choice in json.loads(event)["choices"]]
        said = "".join(_said(choice["delta"]) for choice in choices)
        reasons = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
        if "Paris" in said or reasons != ["length"]:
            break
    _reject(text_fault(said, "Paris"))
    _require(reasons, "no event says why it ended")
    _judge_thought(client, [choice["delta"] for choice in choices], reasons[-1])


@check("completions")
def test_stop_string(client: Client) -> None:
    choice = client.choice("completions", prompt=PROMPT, stop=["Paris"])
    _require("Paris" not in choice["text"], f"the answer ran past its stop: {choice['text']!r}")
    _require(choice["finish_reason"] == "stop", f"it ended by {choice['finish_reason']}, not stop")


@check("completions")
def test_log_probabilities(client: Client) -> None:
    logprobs = client.choice("completions", prompt=PROMPT, max_tokens=4, logprobs=2)["logprobs"]
    _require(logprobs, "the answer has no log-probabilities")
    # llama.cpp answers in the chat route's shape.
    chat_shaped = [token["logprob"] for token in logprobs.get("content") or []]
    _reject(logprob_fault(logprobs.get("token_logprobs") or chat_shaped))


@check("completions")
def test_concurrent_requests_get_their_own_answers(client: Client) -> None:
    def ask(country: str) -> str | None:
        choice = client.choice("completions", prompt=f"The capital of {country} is")
        return text_fault(choice["text"], CAPITALS[country])

    pool = ThreadPoolExecutor(2 * len(CAPITALS))
    faults = pool.map(ask, 2 * list(CAPITALS))
    pool.shutdown(wait=False)  # After Ctrl-C, `up` must not wait for a hung server to answer.
    for fault in list(faults):
        _reject(fault)


@check("chat")
def test_bad_request_is_refused(client: Client) -> None:
    status = client.send("chat/completions", client.request(messages=42)).status_code
    _require(400 <= status < 500, f"a malformed request got {status}, not a 4xx")


@check("tools")
def test_tool_call(client: Client) -> None:
    asked = {"messages": samples.TOOL_QUESTION, "tools": samples.TOOLS, "max_tokens": CHAT_TOKENS}
    reply = client.send("chat/completions", client.request(**asked))
    _skip_if_too_long(reply)
    choice = json.loads(client.accepted(reply))["choices"][0]
    message = choice["message"]
    if choice.get("finish_reason") != "length":  # A call that is cut off cannot be parsed.
        _reject(judge.tool_fault(message, samples.TOOL_NAME, samples.TOOL_ARGUMENT))
    if not message.get("tool_calls") or choice.get("finish_reason") == "length":
        _reject(text_fault(_said(message), ""))
        raise SkipTest("the model made no tool call, so the parser is not proved")


@check("images")
def test_image(client: Client) -> None:
    shown = client.request(messages=samples.colour_question("red"), max_tokens=1)
    reply = client.send("chat/completions", shown)
    _skip_if_too_long(reply)
    client.accepted(reply)
    for colour in samples.COLOURS:
        choice = _chat(client, colour, samples.colour_question(colour))
        _reject(judge.colour_fault(_said(choice["message"]), colour))


@check("embeddings")
def test_embeddings(client: Client) -> None:
    texts = [text for pair in samples.PARAPHRASES for text in pair]
    together = [item["embedding"] for item in _in_order(client.answer("embeddings", input=texts))]
    alone = client.answer("embeddings", input=texts[0])["data"][0]["embedding"]
    _reject(vectors.embedding_fault(texts, together, alone))


@check("reranking")
def test_reranking(client: Client) -> None:
    for query, relevant in samples.QUERIES.items():
        results = client.answer("rerank", query=query, documents=samples.PASSAGES)["results"]
        _reject(vectors.ranking_fault(samples.PASSAGES, results, relevant))


@check("classification")
def test_classification(client: Client) -> None:
    texts = list(samples.REVIEWS.values())
    together = _in_order(client.answer("/classify", input=texts))
    alone = client.answer("/classify", input=texts[0])["data"][0]
    _reject(vectors.classification_fault(list(samples.REVIEWS), together, alone))


@check("pooling")
def test_pooling(client: Client) -> None:
    # The texts have the same number of words, so that only their values can tell them apart.
    texts = ["Anna lives in Paris.", "Dogs sleep at night."]
    outputs = [item["data"] for item in _in_order(client.answer("/pooling", input=texts))]
    _reject(vectors.outputs_fault(outputs, len(texts)))


@check("transcription")
def test_transcription(client: Client) -> None:
    answer = json.loads(client.accepted(client.upload("audio/transcriptions", samples.CLIP)))
    _reject(judge.transcript_fault(answer.get("text"), samples.SPOKEN))
