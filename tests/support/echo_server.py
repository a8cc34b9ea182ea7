"""A server in the shape of vLLM's or the router's, for testing our clients. A token is a word.

Its model says what follows "say " in the last message, or else counts the messages.
"""

import contextlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from anycard.serve.servers import native, records
from support.http import local_server

TOO_LONG = "This model's maximum context length is {} tokens. However, your prompt is longer."


@dataclass
class EchoServer:
    models: tuple = ("org/Tiny-Chat",)
    context: int = 4096
    tells_context: bool = True
    key: str = ""
    deltas: list | None = None  # In place of the model's own.
    ending: str = "data: [DONE]\n\n"
    pages: dict = field(
        default_factory=dict
    )  # More routes: a text, JSON, or a function for either.
    asked: list = field(default_factory=list)
    hung_up: threading.Event = field(default_factory=threading.Event)
    url: str = ""

    @property
    def last_messages(self):
        return [message["content"] for message in self.asked[-1]["messages"]]

    @contextlib.contextmanager
    def running(self):
        with local_server(type("Handler", (_Handler,), {"echo": self})) as self.url:
            yield self

    def record(self, name, **more):
        """Have it found as `up`'s servers are. The record names this process, so never stop it."""
        port, model = int(self.url.rpartition(":")[2]), self.models[0]
        fields = {"model": model, "served_as": model, "chats": True, "host": "127.0.0.1"}
        fields |= {"target": "cpu", "cards": [], "share": 1, "asked": "", "port": port}
        record = records.Record(name=name, folder=str(records.folder(name)), **fields | more)
        native.Native(record).adopt()


class _Handler(BaseHTTPRequestHandler):
    echo: EchoServer

    def do_GET(self):
        told = {"max_model_len": self.echo.context} if self.echo.tells_context else {}
        listed = {"data": [{"id": name, **told} for name in self.echo.models]}
        page = ({"/health": "", "/v1/models": listed} | self.echo.pages).get(self.path)
        if self.path == "/health" or self._has_key():
            self._reply(404 if page is None else 200, page() if callable(page) else page)

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._has_key():
            return
        if self.path != "/v1/chat/completions":
            self._reply(404, {"detail": "Not Found"})
            return
        self.echo.asked.append(asked)
        tokens = sum(len(message["content"].split()) + 4 for message in asked["messages"])
        if tokens >= self.echo.context:
            self._reply(400, {"error": {"message": TOO_LONG.format(self.echo.context)}})
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        try:
            self._stream(asked["messages"], tokens)
        except OSError:
            self.echo.hung_up.set()

    def _stream(self, messages, tokens):
        last = messages[-1]["content"]
        while last == "go on for ever":
            self._event({"choices": [{"delta": {"content": "and on "}}]})
            time.sleep(0.05)
        text = last[4:] if last.startswith("say ") else f"I have {len(messages)} messages."
        words = [{"content": word} for word in re.findall(r"\s*\S+", text)]
        for delta in self.echo.deltas or words:
            self._event({"choices": [{"delta": delta}]})
        if "[DONE]" in self.echo.ending:
            self._event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            usage = {"prompt_tokens": tokens, "completion_tokens": len(words)}
            self._event({"choices": [], "usage": usage})
        self.wfile.write(self.echo.ending.encode())

    def _event(self, data):
        self.wfile.write(f"data: {json.dumps(data)}\n\n".encode())

    def _has_key(self):
        if self.echo.key and self.headers["Authorization"] != f"Bearer {self.echo.key}":
            self._reply(401, {"error": "Unauthorized"})
            return False
        return True

    def _reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())


def own_places(monkeypatch, folder):
    """Variables under which a command finds no server, model or key but the test's."""
    env = {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/none", "HF_HUB_OFFLINE": "1"}
    env |= {"XDG_STATE_HOME": str(folder / "state"), "OLLAMA_MODELS": str(folder / "ollama")}
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    for name in ("VLLM_API_KEY", "VLLM_API_KEY_FILE", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    return env
