"""Ollama's routes."""

import asyncio
import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from http import HTTPStatus

import aiohttp
from starlette.responses import JSONResponse, PlainTextResponse

from anycard.errors import AnycardError
from anycard_engine.router.engine import Engine
from anycard_engine.router.exchange import Exchange
from anycard_engine.router.failures import Failure, bad_request
from anycard_engine.router.ollama import descriptions, requests
from anycard_engine.router.ollama.answers import NANOSECONDS, Answer, Piece
from anycard_engine.router.ollama.requests import Json
from anycard_engine.router.proxy import JSON
from anycard_engine.router.slot import Slot, State
from anycard_engine.router.upstream import Upstream, fitted, lost

# Clients turn features on by the server's version. This one's API has all that we translate.
VERSION = "0.12.11"
CHANGING_ROUTES = ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Ollama:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self._pool = upstream, upstream.pool

    async def greet(self, exchange: Exchange) -> None:
        """Ollama's own command line asks for this first, and some clients look for these words."""
        await exchange.answer(PlainTextResponse("Ollama is running"))

    async def version(self, exchange: Exchange) -> None:
        await exchange.answer(JSONResponse({"version": VERSION}))

    async def refuse(self, _exchange: Exchange) -> None:
        cause = "a request cannot add, change or remove the router's models"
        fix = "Run `anycard pull MODEL` or `anycard rm MODEL` on its machine."
        raise Failure(HTTPStatus.FORBIDDEN, AnycardError(cause, fix))

    async def tags(self, exchange: Exchange) -> None:
        models = [
            descriptions.listed(slot, name)
            for slot in await self._upstream.slots()
            for name in (slot.model.name, *slot.model.adapters)
        ]
        await exchange.answer(JSONResponse({"models": models}))

    async def ps(self, exchange: Exchange) -> None:
        is_on_a_card = self._pool.machine.platform != "cpu"
        loaded = [slot for slot in self._pool.slots.values() if slot.state == State.LOADED]
        models = [descriptions.running(slot, is_on_a_card) for slot in loaded]
        await exchange.answer(JSONResponse({"models": models}))

    async def show(self, exchange: Exchange) -> None:
        request = requests.read(requests.Show, exchange.json())
        slot = await self._upstream.find(request.model or request.name)
        await exchange.answer(JSONResponse(descriptions.shown(slot, await self._pool.plan(slot))))

    async def chat(self, exchange: Exchange) -> None:
        request = requests.read(requests.Chat, exchange.json())
        slot = await self._upstream.find(request.model)
        answer = Answer(request.model or slot.model.name, is_chat=True)
        if not request.messages:
            await self._load_or_unload(exchange, slot, request, answer)
            return
        await self._require(slot, "chat", *(["tools"] if request.tools else []))
        await self._generate(exchange, slot, request, answer, CHAT, request.as_openai())

    async def generate(self, exchange: Exchange) -> None:
        request = requests.read(requests.Generate, exchange.json())
        request.require_supported()
        slot = await self._upstream.find(request.model)
        answer = Answer(request.model or slot.model.name, is_chat=False)
        if not (request.prompt or request.images):
            await self._load_or_unload(exchange, slot, request, answer)
            return
        await self._require(slot, "completions")
        if request.raw or "chat" not in (await self._pool.plan(slot)).tasks:
            path, body = COMPLETIONS, request.as_openai_completion()
        else:
            path, body = CHAT, request.as_openai_chat()
        await self._generate(exchange, slot, request, answer, path, body)

    async def _require(self, slot: Slot, *tasks: str) -> None:
        """Clients look for Ollama's own words here, and then try without the feature."""
        plan = await self._pool.plan(slot)
        for task in tasks:
            if task not in plan.tasks:
                cause = (
                    f"{slot.model.name} does not support {task.replace('completions', 'generate')}"
                )
                raise bad_request(cause, "/api/show lists what a model can do.")

    async def _load_or_unload(
        self, exchange: Exchange, slot: Slot, request: requests.Request, answer: Answer
    ) -> None:
        """A request with nothing to answer loads the model, or with a keep_alive of 0 unloads it."""
        if request.keep_s != 0:
            async with self._pool.using(slot, request.keep_s):
                pass
        elif slot.state in (State.LOADED, State.ASLEEP, State.UNLOADING):
            await asyncio.shield(self._pool.unload(slot, "as a client asked"))
        done = {"done": True, "done_reason": "unload" if request.keep_s == 0 else "load"}
        await exchange.answer(JSONResponse(answer.chunk(Piece()) | done))

    async def _generate(
        self,
        exchange: Exchange,
        slot: Slot,
        request: requests.Generation,
        answer: Answer,
        path: str,
        body: Json,
    ) -> None:
        is_streamed = request.stream is not False
        # Only a stream shows when the first token came, but whole tool calls are parsed best.
        if is_streamed or "tools" not in body:
            body = body | STREAMED

        async def write(chunk: Json, is_last: bool = False) -> None:
            if not exchange.has_begun:
                await exchange.begin({"content-type": "application/x-ndjson"})
            await exchange.write(json.dumps(chunk).encode() + b"\n", is_last=is_last)

        posted = self._post(slot, request, path, body, answer.note_sent)
        async with posted as reply, aclosing(_chunks(reply)) as chunks:
            async for chunk in chunks:
                if (piece := answer.add(chunk)) and is_streamed:
                    await write(answer.chunk(piece))
        if answer.finish_reason in (None, "abort"):
            raise lost(slot.model)
        if not is_streamed:
            await exchange.answer(JSONResponse(answer.last_chunk(answer.whole())))
            return
        if calls := answer.calls():
            await write(answer.chunk(calls))
        await write(answer.last_chunk(Piece()), is_last=True)

    async def embed(self, exchange: Exchange) -> None:
        request = requests.read(requests.Embed, exchange.json())
        await exchange.answer(JSONResponse(await self._embed(request, request.input)))

    async def embed_one(self, exchange: Exchange) -> None:
        request = requests.read(requests.Embed, exchange.json())
        vectors = (await self._embed(request, request.prompt))["embeddings"]
        await exchange.answer(JSONResponse({"embedding": vectors[0] if vectors else []}))

    async def _embed(self, request: requests.Embed, texts: str | list[str] | None) -> Json:
        slot = await self._upstream.find(request.model)
        if (await self._pool.plan(slot)).tasks:
            cause = f"{slot.model.name} does not support embeddings"
            raise bad_request(cause, "Use an embedding model.")
        times = [time.monotonic()]
        if texts:
            body: Json = {"input": texts, "encoding_format": "float"}
            if request.truncate is not False:
                body["truncate_prompt_tokens"] = -1
            posted = self._post(
                slot, request, "/v1/embeddings", body, lambda: times.append(time.monotonic())
            )
            async with posted as reply:
                found = await reply.json()
        else:
            async with self._pool.using(slot, request.keep_s):
                found = {"data": [], "usage": {"prompt_tokens": 0}}
        vectors = [one["embedding"][: request.dimensions or None] for one in found["data"]]
        return {
            "model": request.model or slot.model.name,
            "embeddings": [_of_unit_length(vector) for vector in vectors],
            "total_duration": int((time.monotonic() - times[0]) * NANOSECONDS),
            "load_duration": int((times[-1] - times[0]) * NANOSECONDS),
            "prompt_eval_count": found["usage"]["prompt_tokens"],
        }

    @asynccontextmanager
    async def _post(
        self,
        slot: Slot,
        request: requests.Request,
        path: str,
        body: Json,
        on_sent: Callable[[], None],
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        def encoded(engine: Engine) -> bytes:
            on_sent()
            named = body | {"model": request.model}
            return json.dumps(fitted(named, slot.model, engine.context)).encode()

        async with self._upstream.post(slot, path, encoded, JSON, request.keep_s) as reply:
            if not reply.ok:
                is_json = reply.content_type == JSON["content-type"]
                raise _failure(await reply.json() if is_json else {}, reply.status)
            yield reply


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncGenerator[Json, None]:
    """The events of a stream, or the whole answer as the only one."""
    if reply.content_type != "text/event-stream":
        yield await reply.json()
        return
    rest = b""
    async for data in reply.content.iter_any():
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise _failure(chunk, HTTPStatus.BAD_GATEWAY)
                yield chunk


def _failure(body: Json, status: int) -> Failure:
    """The engine's own error. One that comes in a stream has its status inside."""
    error = body["error"] if isinstance(body.get("error"), dict) else {}
    known = HTTPStatus(error["code"] if error.get("code") in list(HTTPStatus) else status)
    return Failure(known, AnycardError(str(error.get("message") or known.phrase), ""))


def _of_unit_length(vector: list[float]) -> list[float]:
    """As all of Ollama's are, whatever the model's own settings."""
    length = math.hypot(*vector) or 1
    return [value / length for value in vector]
