"""Turns the chunks of an OpenAI answer into Ollama's."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from anycard.errors import AnycardError
from anycard_engine.router.failures import Failure
from anycard_engine.router.ollama.requests import Json
from anycard_engine.router.reports import timestamp

NANOSECONDS = 10**9


@dataclass
class Piece:
    content: str = ""
    thinking: str = ""
    logprobs: list[Json] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.content or self.thinking or self.logprobs or self.calls)


class Answer:
    def __init__(self, model: str, *, is_chat: bool) -> None:
        """Ollama's chat route wraps the text in a message, and its generate route does not."""
        self._model, self._is_chat = model, is_chat
        self._asked_at = self._sent_at = time.monotonic()
        self._first_at: float | None = None
        self._pieces: list[Piece] = []
        self._calls: dict[int, dict[str, str]] = {}
        self._usage: Mapping[str, int] = {}
        self.finish_reason: str | None = None

    def note_sent(self) -> None:
        """The model is loaded, and the request goes to it now."""
        self._sent_at = time.monotonic()

    def add(self, chunk: Mapping[str, Any]) -> Piece:
        """Takes a stream's chunk or a whole answer, and returns the text that it adds."""
        self._usage = chunk.get("usage") or self._usage
        if not chunk.get("choices"):
            return Piece()
        choice = chunk["choices"][0]
        # A whole answer does not show when its first token came, so all its time counts as decoding.
        self._first_at = self._first_at or (
            self._sent_at if "message" in choice else time.monotonic()
        )
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        said = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
        for at, call in enumerate(said.get("tool_calls") or ()):
            kept = self._calls.setdefault(call.get("index", at), {"name": "", "arguments": ""})
            kept["id"] = call.get("id") or kept.get("id", "")
            function = call.get("function") or {}
            kept["name"] = function.get("name") or kept["name"]
            kept["arguments"] += function.get("arguments") or ""
        logprobs = _logprobs(choice.get("logprobs") or {})
        piece = Piece(said.get("content") or "", said.get("reasoning") or "", logprobs)
        self._pieces.append(piece)
        return piece

    def calls(self) -> Piece:
        """Ollama sends each call whole, with its arguments as an object."""
        calls = []
        for index, call in self._calls.items():
            arguments = _object(call["arguments"] or "{}")
            if arguments is None and self.finish_reason == "length":
                continue  # The limit cut it short, and the last chunk says so.
            if arguments is None:
                cause = f"the model called {call['name']} with arguments that are no JSON object"
                raise Failure(HTTPStatus.BAD_GATEWAY, AnycardError(cause, "Ask again."))
            function = {"index": index, "name": call["name"], "arguments": arguments}
            calls.append({"id": call["id"], "function": function})
        return Piece(calls=calls)

    def whole(self) -> Piece:
        return Piece(
            content="".join(piece.content for piece in self._pieces),
            thinking="".join(piece.thinking for piece in self._pieces),
            logprobs=[one for piece in self._pieces for one in piece.logprobs],
            calls=self.calls().calls,
        )

    def chunk(self, piece: Piece) -> Json:
        thinking = {"thinking": piece.thinking} if piece.thinking else {}
        calls = {"tool_calls": piece.calls} if piece.calls else {}
        message = {"role": "assistant", "content": piece.content, **thinking, **calls}
        said = {"message": message} if self._is_chat else {"response": piece.content, **thinking}
        logprobs = {"logprobs": piece.logprobs} if piece.logprobs else {}
        now = timestamp(time.time())
        return {"model": self._model, "created_at": now, **said, **logprobs, "done": False}

    def last_chunk(self, piece: Piece) -> Json:
        now = time.monotonic()
        first_at = self._first_at or now
        seconds = {
            "total_duration": now - self._asked_at,
            "load_duration": self._sent_at - self._asked_at,
            "prompt_eval_duration": first_at - self._sent_at,
            "eval_duration": now - first_at,
        }
        return self.chunk(piece) | {
            "done": True,
            "done_reason": "length" if self.finish_reason == "length" else "stop",
            "prompt_eval_count": self._usage.get("prompt_tokens", 0),
            "eval_count": self._usage.get("completion_tokens", 0),
            **{name: int(value * NANOSECONDS) for name, value in seconds.items()},
        }


def _object(text: str) -> Json | None:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _logprobs(given: Mapping[str, Any]) -> list[Json]:
    """A chat's have Ollama's shape already. A completion's are parallel lists."""
    if "tokens" not in given:
        return list(given.get("content") or ())
    return [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
        }
        for token, logprob, top in zip(
            given["tokens"], given["token_logprobs"], given["top_logprobs"], strict=True
        )
    ]
