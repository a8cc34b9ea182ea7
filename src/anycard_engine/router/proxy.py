"""The routes that vLLM serves itself: OpenAI's, Anthropic's, and its own for pooling models."""

import json
from collections.abc import Mapping

import aiohttp
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException

from anycard.serve.router.layouts import Plan
from anycard_engine.router.exchange import Exchange
from anycard_engine.router.failures import bad_request
from anycard_engine.router.slot import Slot
from anycard_engine.router.upstream import Body, Upstream, fitted, unsupported

# No other route of an engine can be reached, so a later vLLM opens nothing by itself.
TEXT_ROUTES = (
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
)
POOLING_ROUTES = (
    "/v1/embeddings",
    "/v2/embed",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
    "/score",
    "/v1/score",
    "/classify",
    "/pooling",
)
JSON_ROUTES = (*TEXT_ROUTES, *POOLING_ROUTES, "/tokenize", "/detokenize")
FORM_ROUTES = ("/v1/audio/transcriptions", "/v1/audio/translations")
JSON = {"content-type": "application/json"}
# The headers that pass, by how their names start. The key is not among them.
SENT_ON = ("anthropic-", "x-request-id", "traceparent", "tracestate")
SENT_BACK = ("content-type", "cache-control", "retry-after", "x-request-id")


class Proxy:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def json(self, exchange: Exchange) -> None:
        request = exchange.json()
        slot = await self._upstream.find(request.get("model"))
        await self._relay(
            exchange,
            slot,
            lambda engine: json.dumps(fitted(request, slot.model, engine.context)).encode(),
            JSON,
        )

    async def form(self, exchange: Exchange) -> None:
        try:
            async with exchange.request.form() as form:
                texts = [(n, value) for n, value in form.multi_items() if isinstance(value, str)]
                files = [
                    (name, value.filename or name, await value.read())
                    for name, value in form.multi_items()
                    if isinstance(value, UploadFile)
                ]
        except (HTTPException, MultiPartException, ValueError):
            fix = "Send multipart/form-data, with `file` and `model`."
            raise bad_request("the form cannot be read", fix) from None
        slot = await self._upstream.find(dict(texts).get("model"))
        model = fitted(dict(texts), slot.model, None)["model"]

        def body(_engine: object) -> aiohttp.FormData:
            data = aiohttp.FormData(
                [pair for pair in texts if pair[0] != "model"], quote_fields=False
            )
            data.add_field("model", model)
            for name, filename, content in files:
                data.add_field(name, content, filename=filename)
            return data

        await self._relay(exchange, slot, body, {})

    async def _relay(
        self, exchange: Exchange, slot: Slot, body: Body, headers: Mapping[str, str]
    ) -> None:
        # An engine would refuse it too, but its load could evict another model first.
        if not _may_serve(await self._upstream.pool.plan(slot), exchange.path):
            raise unsupported(slot.model, exchange.path)
        sent = {**_only(exchange.request.headers, SENT_ON), **headers}
        async with self._upstream.post(slot, exchange.path, body, sent) as reply:
            answered = _only(reply.headers, SENT_BACK)
            if reply.content_type == "text/event-stream":
                await exchange.begin(answered, reply.status)
                async for chunk in reply.content.iter_any():
                    await exchange.write(chunk)
                rest = b""
            else:
                rest = await reply.read()
                await exchange.begin(answered | {"content-length": str(len(rest))}, reply.status)
        await exchange.write(rest, is_last=True)


def _may_serve(plan: Plan, path: str) -> bool:
    if path in TEXT_ROUTES:
        return "completions" in plan.tasks
    if path in POOLING_ROUTES:
        return not plan.tasks
    # Some models that chat can also transcribe, and only their engine knows that.
    return bool(plan.tasks) or path not in FORM_ROUTES


def _only(headers: Mapping[str, str], starts: tuple[str, ...]) -> dict[str, str]:
    named = {name.lower(): text for name, text in headers.items()}
    return {n: text for n, text in named.items() if n.startswith(starts) and text.isascii()}
