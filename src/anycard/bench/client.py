"""Asks an OpenAI-compatible server for completions, and notes when each token arrives."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2

from anycard import http_client
from anycard.checkpoint.headers import MALFORMED
from anycard.errors import AnycardError, suggest
from anycard.secrets import credentials

SEE_LOG = "See the server's log; `anycard explain` can read it."
WRONG_SERVER = "Check that the URL is that of an OpenAI-compatible server."
LONGEST_REASON = 200
LONGEST_METRICS = 8 << 20  # Bytes. vLLM's take about 60 kB for each engine.
DEFAULT_PORTS = {"http": 80, "https": 443}


class Rejected(AnycardError):
    """The server read the request and found fault with it."""


class Arrival(NamedTuple):
    time: float
    tokens: float  # So far. A busy server puts several in one event.


@dataclass(frozen=True)
class Reply:
    sent: float
    arrivals: Sequence[Arrival]
    prompt_tokens: int | None  # None if the server counts no tokens.


@dataclass(frozen=True)
class Model:
    name: str
    checkpoint: str | None  # The folder or hub name that vLLM was given.
    longest: int | None


class Client:
    """It uses no proxy, whose delay would be timed too, and follows no redirect."""

    def __init__(self, url: str, key: str = "", timeout_s: float = 600) -> None:
        credentials.require_sendable(key)
        self._key, self._timeout_s = key, timeout_s
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            default_port = DEFAULT_PORTS[parts.scheme]
            self.host, self.port = parts.hostname or "", parts.port or default_port
            has_extras = "@" in parts.netloc or parts.query or parts.fragment
            if has_extras or not self.host.encode("idna") or " " in url or not url.isprintable():
                raise ValueError
            httpx2.URL(parts.geturl())
        except (ValueError, KeyError, httpx2.InvalidURL):
            fix = "Write http://HOST:PORT, and put any key in VLLM_API_KEY."
            raise AnycardError("that is not a server's URL", fix) from None
        prefix = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{prefix}"

    def model(self, name: str | None = None) -> Model:
        """The model called `name`, or else the first."""
        with self._request("models") as response:
            listed = {str(entry["id"]): entry for entry in json.loads(response.read())["data"]}
        if not listed:
            raise AnycardError(f"{self.url} serves no model", "Load one, and try again.")
        name = name or next(iter(listed))
        if name not in listed:
            fix = suggest(name, listed, f"It has {self._quoted(', '.join(listed))}.")
            raise AnycardError(f"{self.url} has no model '{name}'", fix)
        # A LoRA adapter runs on its parent's weights.
        entry = listed.get(str(listed[name].get("parent")), listed[name])
        root, longest = entry.get("root"), entry.get("max_model_len")
        return Model(
            name, root if type(root) is str else None, longest if type(longest) is int else None
        )

    def metrics(self) -> str:
        """The text at /metrics. It is empty on any failure, since many servers have none."""
        body = b""
        with (
            suppress(httpx2.HTTPError),
            http_client.direct(self._key, min(self._timeout_s, 20)) as http,
            http.stream("GET", f"{self.url}/metrics") as response,
        ):
            for chunk in response.iter_bytes(1 << 16):
                body += chunk
                if len(body) > LONGEST_METRICS:
                    return ""
            return body.decode(errors="replace") if response.status_code == 200 else ""
        return ""

    def complete(self, model: str, prompt: str | Sequence[int], tokens: int) -> Reply:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        sent = time.perf_counter()
        with self._request("completions", body) as response:
            # Parsing waits until the end, as the server may be using every core.
            lines = list(_timed_lines(response))
            events = [(at, line[5:].strip()) for at, line in lines if line.startswith(b"data:")]
            return self._reply(sent, events)

    def _reply(self, sent: float, events: Sequence[tuple[float, bytes]]) -> Reply:
        times: list[float] = []
        counts: list[Any] = []
        usage: dict[str, Any] = {}
        finished = False
        for at, text in events:
            if text == b"[DONE]":
                continue
            event = json.loads(text)
            if error := event.get("error"):
                # vLLM checks token ids against the vocabulary only once the stream has begun.
                is_rejected = isinstance(error, dict) and error.get("code") == 400
                kind = Rejected if is_rejected else AnycardError
                raise kind(f"a request failed: {self._reason(text)}", SEE_LOG)
            usage = event.get("usage") or usage
            if choices := event.get("choices"):
                count = (event.get("usage") or {}).get("completion_tokens")
                finished = choices[0].get("finish_reason") in ("length", "stop")
                # Some servers close with an event that holds no token.
                if choices[0].get("text") or not (finished and times and None in counts):
                    times.append(at)
                    counts.append(count)
        if not events:
            raise AnycardError(f"{self.url} does not stream its completions", WRONG_SERVER)
        if not finished:
            raise AnycardError(f"{self.url} broke off a reply", SEE_LOG)
        if None in counts:
            each = (usage.get("completion_tokens") or len(times)) / len(times)
            counts = [each * number for number in range(1, len(times) + 1)]
        first_seen = dict(zip(map(float, reversed(counts)), reversed(times), strict=True))
        arrivals = sorted(Arrival(at, count) for count, at in first_seen.items() if count > 0)
        if not arrivals:
            raise AnycardError(f"{self.url} gave a reply with no tokens", SEE_LOG)
        return Reply(sent, arrivals, int(usage.get("prompt_tokens") or 0) or None)

    @contextmanager
    def _request(self, route: str, body: object = None) -> Iterator[httpx2.Response]:
        method = "POST" if body else "GET"
        timeout_s = self._timeout_s if body else min(self._timeout_s, 20)
        try:
            # Each request has a client of its own, so that none waits for a pooled connection.
            with (
                http_client.direct(self._key, timeout_s) as http,
                http.stream(method, f"{self.url}/v1/{route}", json=body) as response,
            ):
                if response.status_code != 200:
                    raise self._refusal(route, response)
                yield response
        except httpx2.TimeoutException:
            fix = "Raise --timeout, or lower --concurrency." if body else "Check the URL."
            raise AnycardError(f"{self.url} was silent for {timeout_s:g} s", fix) from None
        except httpx2.HTTPError as error:
            reason = http_client.reason(error)
            if body:
                raise AnycardError(f"{self.url} dropped a request: {reason}", SEE_LOG) from None
            fix = "Start the server and wait until it is ready, or give its URL."
            raise AnycardError(f"cannot reach {self.url}: {reason}", fix) from None
        except MALFORMED:
            cause = f"{self.url}/v1/{route} gave a reply that is not the API's"
            raise AnycardError(cause, WRONG_SERVER) from None

    def _refusal(self, route: str, response: httpx2.Response) -> AnycardError:
        status = response.status_code
        if status in (401, 403):
            cause = "refuses the key" if self._key else "wants a key"
            return AnycardError(f"{self.url} {cause}", "Set VLLM_API_KEY to the server's.")
        cause = f"{self.url}/v1/{route} gave {status}"
        if route == "models" and status < 500:
            return AnycardError(cause, WRONG_SERVER)
        start = next(response.iter_bytes(1 << 16), b"")
        cause += f": {self._reason(start) or 'no reason'}"
        if status in (400, 413, 422):
            return Rejected(cause, "If that is too long, lower --prompt-tokens or --output-tokens.")
        fixes = {404: "Name a model that completes text.", 429: "Lower --concurrency."}
        return AnycardError(cause, fixes.get(status, SEE_LOG))

    def _reason(self, body: bytes) -> str:
        try:
            return self._quoted(str(json.loads(body)["error"]["message"]))
        except MALFORMED:
            return self._quoted(body.decode(errors="replace"))

    def _quoted(self, text: str) -> str:
        """A server's words may hold the key that it was sent."""
        return printable(text.replace(self._key, "***") if self._key else text)[:LONGEST_REASON]


def _timed_lines(response: httpx2.Response) -> Iterator[tuple[float, bytes]]:
    """Each line and when it arrived. `iter_lines` would also split at a U+2028 inside a token."""
    unfinished = b""
    for chunk in response.iter_bytes():
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for line in lines:
            yield time.perf_counter(), line
    yield time.perf_counter(), unfinished


def printable(text: str) -> str:
    """`text` on one line, without the control codes that a terminal or XML would act on."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
