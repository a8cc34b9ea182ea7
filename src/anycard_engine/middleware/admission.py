"""Passes a request on to the application, or refuses it at once.

The router uses this too, so nothing here imports vLLM.
"""

import asyncio
import hashlib
import json
import os
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from http import HTTPStatus
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from anycard.serve import limits
from anycard_engine import compat
from anycard_engine.middleware import access_log, batches, metrics
from anycard_engine.middleware.connections import SCOPE_KEY, Connection
from anycard_engine.middleware.in_flight import InFlight

UPLOAD_S = limits.REQUEST_TIMEOUT_S  # The longest pause in a body.
NO_KEY = "This server needs its key: send `Authorization: Bearer KEY` or `x-api-key: KEY`."
TOO_SLOW = f"The body stopped, or came at under {limits.SLOWEST_BODY} bytes a second."
STOPPING = "This server is stopping. Try again later, or on another."


class Refusal(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        self.status, self.message = status, message

    def body(self) -> dict[str, Any]:
        """In the shape of vLLM's own errors."""
        kind = self.status.phrase.replace(" ", "")
        error = {"message": self.message, "type": kind, "param": None, "code": self.status.value}
        return {"error": error}

    def response(self, body: object = None) -> Response:
        metrics.REFUSED.labels(self.status.value).inc()
        headers = {
            HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
            HTTPStatus.REQUEST_TIMEOUT: {"Connection": "close"},
            HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
            HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "5", "Connection": "close"},
        }.get(self.status)
        return Response(json.dumps(body or self.body()), self.status, headers, "application/json")


class Admission:
    def __init__(
        self,
        app: ASGIApp,
        in_flight: InFlight,
        keys: Sequence[str],
        *,
        is_well: Callable[[], Awaitable[bool]],
        takes_browsers: bool,
        with_cors: Callable[[ASGIApp], ASGIApp] = lambda answer: answer,
    ) -> None:
        """`takes_browsers` says that CORS is on, so that a preflight request needs no key.

        `with_cors` adds CORS headers to the gate's own answers, which bypass the application.
        """
        self._app, self._is_well, self._allows_cors = app, is_well, takes_browsers
        self._with_cors = with_cors
        self._keys = [_digest(key) for key in keys]
        self._in_flight = in_flight
        self._limits = limits.read(os.environ)
        # The only routes that need no key. The gate answers them itself, outside the queue.
        self._open_routes: dict[tuple[str, str], ASGIApp] = {
            ("GET", "/health"): self._answer_health,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _connection(scope)
        open_route = self._open_routes.get((scope.get("method", ""), compat.route_path(scope)))
        has_key = self._passes_key_check(scope)
        access_log.HAS_KEY.set(has_key)
        if connection and not has_key and connection.left_s < connection.pool.request_timeout_s / 2:
            send = _closing(send)  # Otherwise its time could run out in the middle of a request.
        with connection.serving() if connection and has_key else nullcontext():
            try:
                if open_route:
                    await open_route(scope, receive, send)
                else:
                    await self._admit(scope, has_key, receive, send)
            except Refusal as refusal:
                if scope["type"] == "websocket":
                    await send({"type": "websocket.close", "code": 1008})
                else:
                    await self._with_cors(self.answer(refusal, scope))(scope, receive, send)

    def answer(self, refusal: Refusal, scope: Scope) -> Response:
        return refusal.response()

    def _passes_key_check(self, scope: Scope) -> bool:
        """Anthropic's clients send `x-api-key`. vLLM checks again, so it is given its own form."""
        headers = Headers(scope=scope)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not self._keys or (scheme.lower() == "bearer" and self._is_a_key(token)):
            return True
        if not self._is_a_key(token := headers.get("x-api-key", "")):
            return False
        MutableHeaders(scope=scope)["authorization"] = f"Bearer {token}"
        return True

    def _is_a_key(self, token: str) -> bool:
        digest = _digest(token)
        return any(secrets.compare_digest(digest, key) for key in self._keys)

    async def _answer_health(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = _connection(scope)
        with connection.pool.protected(connection) if connection else nullcontext():
            status = 200 if await self._is_well() else 503
        await self._with_cors(Response(status_code=status))(scope, receive, send)

    async def _admit(self, scope: Scope, has_key: bool, receive: Receive, send: Send) -> None:
        headers, method = Headers(scope=scope), scope.get("method")
        # A browser sends no key with a CORS preflight, and no route ever sees one.
        is_preflight = (
            method == "OPTIONS"
            and "origin" in headers
            and "access-control-request-method" in headers
        )
        if not has_key and not (is_preflight and self._allows_cors):
            raise Refusal(HTTPStatus.UNAUTHORIZED, NO_KEY)
        if method in ("GET", "HEAD", "OPTIONS"):  # Metrics matter most when the queue is full.
            await self._app(scope, receive, send)
        else:
            await self._queue(scope, receive, send)

    async def _queue(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_flight.is_closed:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)
        if self._in_flight.is_full:
            message = f"{self._in_flight.most} requests are running or waiting. Try again soon."
            raise Refusal(HTTPStatus.TOO_MANY_REQUESTS, message)
        has_begun = False

        async def watched_send(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        async with self._in_flight.admitted() as deadline:
            if scope["type"] == "http":
                receive = await self._with_whole_body(scope, receive)
            await self._app(scope, receive, watched_send)
        if deadline.expired() and not has_begun:
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, STOPPING)

    async def _with_whole_body(self, scope: Scope, receive: Receive) -> Receive:
        message = await _whole_body(scope, receive, self._limits.request_bytes)
        asked = batches.sequence_count(compat.route_path(scope), message["body"])
        if asked > self._in_flight.most:
            raise Refusal(HTTPStatus.BAD_REQUEST, batches.too_many(asked, self._in_flight.most))
        held = [message]

        async def replay() -> Message:
            return held.pop() if held else await receive()

        return replay


def _digest(key: str) -> bytes:
    """Digests all have one length, so the time that a comparison takes does not show a key's."""
    return hashlib.sha256(key.encode()).digest()


async def _whole_body(scope: Scope, receive: Receive, most: int) -> dict[str, Any]:
    """Read the whole body. A chunked one states no length, so we count it as it arrives."""
    too_large = Refusal(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
        f"A request may have {most >> 20} MiB. ANYCARD_MAX_REQUEST_MB sets that on the server.",
    )
    if int(Headers(scope=scope).get("content-length", 0)) > most:
        raise too_large
    # The body starts with the time that the headers left over, and each byte received adds to it.
    connection = _connection(scope)
    longest_s = connection.pool.request_timeout_s if connection else UPLOAD_S
    left_s = min(connection.left_s, longest_s) if connection else longest_s
    body = bytearray()
    message: dict[str, Any] = {"more_body": True}
    while message.get("more_body"):
        started = time.monotonic()
        try:
            message = dict(await asyncio.wait_for(receive(), left_s))
        except TimeoutError:
            raise Refusal(HTTPStatus.REQUEST_TIMEOUT, TOO_SLOW) from None
        part = message.get("body", b"")
        earned_s = len(part) / limits.SLOWEST_BODY - (time.monotonic() - started)
        left_s = min(left_s + earned_s, longest_s)
        body += part
        if len(body) > most:
            raise too_large
    return message | {"body": bytes(body)}


def _connection(scope: Scope) -> Connection | None:
    """None where the application runs in another server than ours."""
    found: Connection | None = scope.get("state", {}).get(SCOPE_KEY)
    return found


def _closing(send: Send) -> Send:
    async def send_last(message: Message) -> None:
        if message["type"] == "http.response.start":
            MutableHeaders(scope=message)["connection"] = "close"
        await send(message)

    return send_last
