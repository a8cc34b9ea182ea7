"""One request and its answer, which may be a stream."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from anycard_engine.middleware.admission import Refusal
from anycard_engine.router import failures


class Exchange:
    def __init__(self, request: Request, body: bytes, send: Send) -> None:
        self.request, self.body, self._send = request, body, send
        self.path: str = request.scope["path"]
        self.has_begun = False

    def json(self) -> dict[str, Any]:
        """Whatever the content type, since Ollama's own examples send none."""
        try:
            found = json.loads(self.body)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            fix = 'Send one such as {"model": "NAME", ...}.'
            raise failures.bad_request("the body is not a JSON object", fix)
        return found

    async def answer(self, response: Response) -> None:
        self.has_begun = True
        await response(self.request.scope, self.request.receive, self._send)

    async def begin(self, headers: Mapping[str, str], status: int = HTTPStatus.OK) -> None:
        self.has_begun = True
        raw = [(name.encode("latin-1"), text.encode("latin-1")) for name, text in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, data: bytes, *, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})


class Endpoint:
    """An ASGI application that stops `handle` when its client leaves, and answers its failures.

    Stopping it closes the connection to the engine, which then aborts the request.
    """

    def __init__(self, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:  # The admission limits no GET's body, so that one is never kept.
            body = await request.body() if request.method == "POST" else b""
            exchange = Exchange(request, body, send)
        except ClientDisconnect:
            return
        work = asyncio.create_task(self._answer(exchange))
        departure = asyncio.create_task(_until_gone(receive))
        try:
            await asyncio.wait([work, departure], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            departure.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self._handle(exchange)
        except Refusal as refusal:
            if exchange.has_begun:
                await exchange.write(failures.last_event(refusal, exchange.path), is_last=True)
            else:
                await exchange.answer(failures.response(refusal, exchange.path))


async def _until_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
