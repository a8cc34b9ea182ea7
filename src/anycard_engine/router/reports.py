"""The routes that describe the router and its models. None of them loads one."""

import asyncio
import math
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.responses import JSONResponse, Response

from anycard_engine.router import metrics
from anycard_engine.router.engine import BROKEN, Engine
from anycard_engine.router.exchange import Exchange
from anycard_engine.router.slot import Slot, State
from anycard_engine.router.upstream import Upstream

SCRAPE_S = 3


class Reports:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream, self._machine = upstream, upstream.pool.machine

    async def models(self, exchange: Exchange) -> None:
        """One list serves OpenAI's clients and Anthropic's, since each ignores the other's keys."""
        cards = [
            _card(slot, name)
            for slot in await self._upstream.slots()
            for name in (slot.model.name, *slot.model.adapters)
        ]
        first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        await exchange.answer(JSONResponse({"object": "list", "data": cards, **page}))

    async def model(self, exchange: Exchange) -> None:
        asked = exchange.request.path_params["name"]
        slot = await self._upstream.find(asked)
        await exchange.answer(JSONResponse(_card(slot, slot.model.served_as(asked))))

    async def status(self, exchange: Exchange) -> None:
        slots = await self._upstream.slots()
        residents = list(filter(None, (slot.as_resident() for slot in slots)))
        devices = [
            {
                "name": device.product.name,
                "index": self._machine.number(place),
                "total_bytes": self._machine.capacities[place],
                "reserved_bytes": sum(r.bytes for r in residents if place in r.layout.devices),
            }
            for place, device in enumerate(self._machine.devices)
        ]
        models = [self._status(slot) for slot in slots]
        await exchange.answer(JSONResponse({"models": models, "devices": devices}))

    def _status(self, slot: Slot) -> dict[str, Any]:
        places = slot.engine.layout.devices if slot.engine else ()
        return {
            "name": slot.model.name,
            "state": slot.state,
            "path": slot.model.profile.model,
            "pid": slot.engine and slot.engine.pid,
            "cards": [n for n in map(self._machine.number, places) if n is not None],
            "memory_bytes": memory_bytes(slot),
            "context": context(slot),
            "requests": slot.requests,
            "waiting": len(slot.waiters),
            "idle_s": slot.idle_s,
            "unloads_in_s": unloads_in_s(slot),
            "last_error": slot.failure and slot.failure.message,
        }

    async def metrics(self, exchange: Exchange) -> None:
        slots = self._upstream.pool.slots
        for name, slot in slots.items():
            metrics.LOADED.labels(name).set(slot.state == State.LOADED)
            metrics.WAITING.labels(name).set(len(slot.waiters))
        engines = {
            name: slot.engine
            for name, slot in slots.items()
            if slot.engine and (slot.state == State.LOADED or slot.requests)
        }
        pages = dict(
            zip(engines, await asyncio.gather(*map(_scrape, engines.values())), strict=True)
        )
        page = await asyncio.to_thread(metrics.page, pages)
        await exchange.answer(Response(page, media_type=CONTENT_TYPE_LATEST))


async def _scrape(engine: Engine) -> str:
    with suppress(*BROKEN):
        async with asyncio.timeout(SCRAPE_S), engine.request("GET", "/metrics") as reply:
            return str(await reply.text()) if reply.ok else ""
    return ""


def _card(slot: Slot, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": int(slot.model.modified),
        "owned_by": "anycard",
        "max_model_len": context(slot),
        "type": "model",
        "display_name": name,
        "created_at": timestamp(slot.model.modified),
    }


def context(slot: Slot) -> int | None:
    """The engine's own once it is loaded, and before that the plan's, if there is one yet."""
    if slot.engine and slot.engine.context:
        return slot.engine.context
    return (slot.plan.layouts[0].context or None) if slot.plan else None


def memory_bytes(slot: Slot) -> int:
    resident = slot.as_resident()
    return resident.bytes * len(resident.layout.devices) if resident else 0


def unloads_in_s(slot: Slot) -> float | None:
    if slot.idle_s is None or math.isinf(slot.keep_s):
        return None
    return max(slot.keep_s - slot.idle_s, 0)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
