"""Talks to the server under test."""

import json
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from anycard import http_client
from anycard.errors import AnycardError
from anycard.process import say
from anycard.profile.exposure import is_loopback

TIMEOUT_S = 300
TOKEN_S = 2  # More for each token asked for, since a CPU may write one a second.
IMAGE_S = 900  # More for an image, which a CPU may take minutes to encode.
STILL_STARTING = (502, 503, 504)


class CheckFailed(AssertionError):
    """The server's answer is wrong. The message says how."""


def base_url(typed: str) -> str:
    """The server's root, from `host:port`, or a URL with or without `/v1`."""
    try:
        url = urlsplit(typed.strip() if "://" in typed else f"http://{typed.strip()}")
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        httpx2.URL(url.geturl())
    except (ValueError, httpx2.InvalidURL):
        usable = False
    if not usable or url.username is not None:
        raise AnycardError(
            "that is not a server's URL", "Write http://HOST:PORT, and put any key in VLLM_API_KEY."
        )
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


class Client:
    """Sends requests. `body` adds the model's name to one, and `request` greedy sampling too."""

    def __init__(self, url: str, key: str, model: str | None, use_proxy: bool = True) -> None:
        """A server on a loopback address is never reached through a proxy."""
        use_proxy = use_proxy and not is_loopback(urlsplit(url).hostname or "")
        self._http = http_client.proxied(key) if use_proxy else http_client.direct(key)
        self._http.follow_redirects = True
        # A connection that the server closes while it is idle must not fail the next check.
        self._http.headers["Connection"] = "close"
        self.url = url
        self.model = model
        self.problem: str | None = None
        self.keeps_thoughts_apart = False  # Whether reasoning in an answer's text is a fault.
        self.tasks: list[str] = []  # Those that the server does or is expected to do.
        self._key = key

    def wait(self, seconds: float) -> None:
        """Wait for the list of models; leave the reason in `problem` if none comes."""
        deadline = time.monotonic() + seconds
        announced = False
        while (status := self._probe()) in (None, *STILL_STARTING):
            if time.monotonic() >= deadline:
                self.problem = f"{self.url} was not up in {seconds:g} s. Start it, or raise --wait."
                return
            if not announced:
                say(f"waiting up to {seconds:g} s for {self.url}")
                announced = True
            time.sleep(0.5)
        if status in (401, 403):
            self.problem = f"{self.url} refuses the key. Set VLLM_API_KEY to the server's."

    def _probe(self) -> int | None:
        try:
            return self._http.get(f"{self.url}/v1/models").status_code
        except httpx2.HTTPError:
            return None

    def send(
        self, route: str, body: dict[str, Any] | None = None, extra_s: float = 0
    ) -> httpx2.Response:
        """`route` is under /v1, unless it starts with a slash. `extra_s` adds to the timeout."""
        timeout = TIMEOUT_S + extra_s + TOKEN_S * (body or {}).get("max_tokens", 0)
        if "image_url" in json.dumps(body):
            timeout += IMAGE_S
        return self._send("POST" if body else "GET", route, json=body, timeout=timeout)

    def upload(self, route: str, file: Path) -> httpx2.Response:
        files = {"file": (file.name, file.read_bytes(), "audio/wav")}
        fields = self.body(language="en", temperature=0)
        return self._send("POST", route, data=fields, files=files, timeout=TIMEOUT_S)

    def _send(self, method: str, route: str, **options: Any) -> httpx2.Response:
        if self.problem:
            raise CheckFailed(self.problem)
        path = route if route.startswith("/") else f"/v1/{route}"
        return self._http.request(method, self.url + path, **options)

    def shown(self, reply: httpx2.Response) -> str:
        """The start of a reply, without the key, which some servers repeat."""
        return self.without_key(reply.content.decode(errors="replace"))[:200]

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "***") if self._key else text

    def accepted(self, reply: httpx2.Response) -> str:
        """The text of a reply. Any status but 200 fails the check."""
        if reply.status_code != 200:
            raise CheckFailed(f"{reply.url.path} gave {reply.status_code}: {self.shown(reply)}")
        return reply.content.decode(errors="replace")

    def text(self, route: str, body: dict[str, Any] | None = None) -> str:
        return self.accepted(self.send(route, body))

    def models(self) -> list[str]:
        return [model["id"] for model in json.loads(self.text("models"))["data"]]

    def context(self) -> int | None:
        """The model's longest context, if the server tells it."""
        listed = json.loads(self.text("models"))["data"]
        name = self.body()["model"]
        return next((model.get("max_model_len") for model in listed if model["id"] == name), None)

    def body(self, **fields: Any) -> dict[str, Any]:
        self.model = self.model or self.models()[0]
        return {"model": self.model, **fields}

    def request(self, **fields: Any) -> dict[str, Any]:
        return self.body(**{"temperature": 0, "max_tokens": 24, **fields})

    def answer(self, route: str, **fields: Any) -> Any:
        return json.loads(self.text(route, self.body(**fields)))

    def choice(self, route: str, **fields: Any) -> Any:
        return json.loads(self.text(route, self.request(**fields)))["choices"][0]

    def events(self, route: str, **fields: Any) -> list[str]:
        lines = self.text(route, self.request(stream=True, **fields)).split("\n")
        return [line.removeprefix("data:").strip() for line in lines if line.startswith("data:")]
