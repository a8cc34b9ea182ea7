"""Lists a server's models, and streams its chat completions."""

import json
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

import httpx2

from anycard import http_client, terminal
from anycard.checkpoint.headers import MALFORMED
from anycard.errors import AnycardError
from anycard.profile.exposure import is_loopback
from anycard.secrets import credentials
from anycard.serve.servers.endpoints import Endpoint

TIMEOUT_S = 20
LONGEST_REASON = 2000  # A router's reason for a failed load takes several lines.
WRONG_SERVER = "Check that the URL is that of an OpenAI-compatible server."
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)


class Failed(AnycardError):
    """The server was reached, and gave no whole answer."""


class TooLong(Failed):
    """The messages do not fit in the model's context."""


class WrongKey(AnycardError):
    """The server wants a key, or another one."""


@dataclass(frozen=True)
class Model:
    name: str
    context: int | None = None


@dataclass(frozen=True)
class Delta:
    content: str = ""
    reasoning: str = ""
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Client:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def models(self) -> list[Model]:
        with self._request("GET", "/v1/models") as response:
            return [_model(entry) for entry in json.loads(response.read())["data"]]

    def model(self, name: str) -> Model | None:
        """A router also knows its models by names that it does not list."""
        with suppress(Failed), self._request("GET", f"/v1/models/{quote(name, safe='')}") as reply:
            return _model(json.loads(reply.read()))
        return None

    def preload(self, model: str) -> None:
        """Ask a router to load `model`, as Ollama's API does it. A question reports any failure."""
        body = {"model": model, "messages": [], "stream": False}
        with suppress(AnycardError), self._request("POST", "/api/chat", body):
            pass

    def stream(
        self, model: str, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]
    ) -> Generator[Delta, None, None]:
        """Closing the iterator closes the connection, upon which the server stops generating."""
        body = {"model": model, "messages": messages, **options}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        is_finished = False
        with self._request("POST", "/v1/chat/completions", body) as response:
            for event in httpx2.EventSource(response):
                if event.data.strip() == "[DONE]":
                    return
                if event.data.strip():
                    delta = self._delta(event.data)
                    is_finished |= bool(delta.finish_reason)
                    yield delta
        if not is_finished:
            raise Failed(f"{self.endpoint.url} broke off its answer", self._see_log())

    def _delta(self, data: str) -> Delta:
        event = json.loads(data)
        if event.get("error"):
            raise self._refusal(None, data)
        choice = (event.get("choices") or [{}])[0]
        delta, usage = choice.get("delta") or {}, event.get("usage") or {}
        return Delta(
            content=str(delta.get("content") or ""),
            # The second is its name in older versions of vLLM, and in llama.cpp.
            reasoning=str(delta.get("reasoning") or delta.get("reasoning_content") or ""),
            finish_reason=choice.get("finish_reason"),
            prompt_tokens=_count(usage.get("prompt_tokens")),
            completion_tokens=_count(usage.get("completion_tokens")),
        )

    @contextmanager
    def _request(self, method: str, path: str, body: object = None) -> Iterator[httpx2.Response]:
        url = self.endpoint.url
        is_near = self.endpoint.server or is_loopback(urlsplit(url).hostname or "")
        connect = http_client.direct if is_near else http_client.proxied
        # A load, or a long prompt on a CPU, can take many minutes. The user has Ctrl-C.
        timeout = httpx2.Timeout(TIMEOUT_S, read=None if body else TIMEOUT_S)
        has_answered = False
        try:
            with (
                connect(self.endpoint.key) as http,
                http.stream(method, url + path, json=body, timeout=timeout) as response,
            ):
                has_answered = True
                if response.status_code != HTTPStatus.OK:
                    start = next(response.iter_bytes(1 << 16), b"").decode(errors="replace")
                    raise self._refusal(response.status_code, start, path)
                yield response
        except (*MALFORMED, httpx2.SSEError):
            raise Failed(f"{url}{path} gave a reply that is not the API's", WRONG_SERVER) from None
        except httpx2.HTTPError as error:
            if has_answered:
                raise Failed(f"{url} broke off its answer", self._see_log()) from None
            cause = f"cannot reach {url}: {http_client.reason(error)}"
            raise AnycardError(cause, "`anycard status` lists this machine's servers.") from None

    def _refusal(self, status: int | None, body: str, path: str = "") -> AnycardError:
        url, key = self.endpoint.url, self.endpoint.key
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            cause = "refuses the key" if key else "wants a key"
            return WrongKey(f"{url} {cause}", f"Set {credentials.KEY} to the server's.")
        reason = _message(body)
        reason = terminal.one_line(reason.replace(key, "***") if key else reason)[:LONGEST_REASON]
        if path == "/v1/models":
            return AnycardError(f"{url}{path} gave {status}", WRONG_SERVER)
        if status in (None, HTTPStatus.BAD_REQUEST) and _TOO_LONG.search(reason):
            return TooLong(
                "that does not fit in the model's context",
                "Shorten it, or start the server with a larger --max-model-len.",
            )
        if status == HTTPStatus.NOT_FOUND and reason == "Not Found":
            return Failed(f"the model at {url} does not chat", "Name one that writes text.")
        is_ours = status is not None and status < HTTPStatus.INTERNAL_SERVER_ERROR
        cause = f"the server {'refused' if is_ours else 'failed'}: {reason or status}"
        return Failed(cause, "" if is_ours else self._see_log())

    def _see_log(self) -> str:
        if self.endpoint.server:
            return f"`anycard logs {self.endpoint.name}` shows its log."
        return "See the server's log."


def _model(entry: Any) -> Model:
    return Model(str(entry["id"]), _count(entry.get("max_model_len")))


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def _message(body: str) -> str:
    """The words of an error in OpenAI's shape, Ollama's or FastAPI's, or else the whole body."""
    with suppress(*MALFORMED):
        data = json.loads(body)
        error = data.get("error") or data.get("detail") or data
        return str(error["message"] if isinstance(error, dict) else error)
    return body
