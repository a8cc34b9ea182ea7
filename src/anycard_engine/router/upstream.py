"""Finds the model that a request names, and sends the request to its engine."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any

import aiohttp

from anycard.errors import AnycardError
from anycard.serve.router.offer import NOT_FOUND, Model, Offer
from anycard_engine.router.engine import BROKEN, Engine
from anycard_engine.router.failures import Failure, bad_request
from anycard_engine.router.pool import Pool
from anycard_engine.router.slot import Slot, State

# The fields that limit an answer's length, in each of the APIs.
LENGTH_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
TRIES = 2
Body = Callable[[Engine], object]  # What to send, once the engine's context is known.


class Upstream:
    def __init__(self, offer: Offer, pool: Pool) -> None:
        self._offer, self.pool = offer, pool

    async def slots(self) -> list[Slot]:
        """Every model on offer now, and any that was removed from the disk while it was loaded."""
        await asyncio.to_thread(self._offer.refresh)
        offered = {model.name: self.pool.slot(model) for model in self._offer.models}
        loaded = {name: slot for name, slot in self.pool.slots.items() if slot.engine}
        return list((offered | loaded).values())

    async def find(self, asked: object) -> Slot:
        if not (asked is None or isinstance(asked, str)):
            raise bad_request("`model` is not text", "Give it a name from /v1/models.")
        if slot := self._loaded(asked):
            return slot
        await asyncio.to_thread(self._offer.refresh)
        try:
            return self.pool.slot(self._offer.find(asked))
        except AnycardError as error:
            status = HTTPStatus.NOT_FOUND if error.code == NOT_FOUND else HTTPStatus.BAD_REQUEST
            raise Failure(status, error) from None

    def _loaded(self, asked: str | None) -> Slot | None:
        """A request for a loaded model does not wait for a look at the disk."""
        try:
            slot = self.pool.slots.get(asked or "") or self.pool.slot(self._offer.find(asked))
        except AnycardError:
            return None
        return slot if slot.state == State.LOADED else None

    @asynccontextmanager
    async def post(
        self,
        slot: Slot,
        path: str,
        body: Body,
        headers: Mapping[str, str],
        keep_s: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The engine's reply, with its body still to be read. It raises Failure.

        An engine can be dead for a moment before we know. So a request that it has not begun to
        answer is sent once more, to a new one.
        """
        for _ in range(TRIES):
            async with self.pool.using(slot, keep_s) as engine, AsyncExitStack() as stack:
                try:
                    reply = await stack.enter_async_context(
                        engine.request("POST", path, data=body(engine), headers=headers)
                    )
                except BROKEN:
                    reply = None
                has_failed = reply is None or reply.status >= HTTPStatus.INTERNAL_SERVER_ERROR
                if has_failed and not await engine.is_well():
                    self.pool.lose(slot, engine)
                elif reply is not None:  # A healthy engine's error is the request's own.
                    with suppress(*BROKEN):
                        if await _has_no_such_route(reply):
                            raise unsupported(slot.model, path)
                        yield reply
                        return
                    break
        raise lost(slot.model)


async def _has_no_such_route(reply: aiohttp.ClientResponse) -> bool:
    """An engine has only its model's routes. Its other 404s explain themselves, under `error`."""
    return reply.status == HTTPStatus.NOT_FOUND and b'"error"' not in await reply.read()


def fitted(request: Mapping[str, Any], model: Model, context: int | None) -> dict[str, Any]:
    """The request, with the engine's name for the model and no length limit beyond the context.

    vLLM refuses such a limit. It cuts a smaller one to the room that the prompt leaves.
    """
    changed = {**request, "model": model.served_as(request.get("model"))}
    for name in LENGTH_FIELDS:
        if context and isinstance(length := request.get(name), int | float) and length > context:
            changed[name] = context
    return changed


def unsupported(model: Model, path: str) -> Failure:
    return bad_request(f"{model.name} does not support {path}", "Name a model of that kind.")


def lost(model: Model) -> Failure:
    cause = f"the engine of {model.name} ended during this request"
    error = AnycardError(cause, "Try again, which loads it anew. The router's log has the cause.")
    return Failure(HTTPStatus.BAD_GATEWAY, error)
