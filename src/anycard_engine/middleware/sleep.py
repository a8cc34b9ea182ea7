"""Lets the router put its engine to sleep, which moves the weights from the card to the host's RAM.

vLLM's own routes for that need its development mode, which also lets clients call any method of a
worker. These two exist only on a router's private socket, and the router passes no request to them.
"""

import math
import os
from argparse import Namespace
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from starlette.responses import Response

from anycard.serve.router.layouts import ROUTED, SLEEP_ROUTE, WAKE_ROUTE
from anycard_engine.middleware import first_answer

# The same prompt runs on the same kernels, but some of those add in no fixed order.
TOLERANCE = 0.05


def is_wanted(args: Namespace) -> bool:
    return bool(args.uds and os.environ.get(ROUTED))


def add_routes(app: Any) -> None:
    before: list[float] = []

    async def sleep() -> Response:
        before[:] = await first_answer.answer(app.state.engine_client)
        if not before:  # We could not tell whether it wakes up right.
            return Response(status_code=HTTPStatus.NOT_IMPLEMENTED)
        await app.state.engine_client.sleep(level=1)
        return Response()

    async def wake() -> Response:
        """A tensor that sleep had lost would give wrong output and no error, so we compare."""
        await app.state.engine_client.wake_up()
        if not agree(before, await first_answer.answer(app.state.engine_client)):
            return Response(status_code=HTTPStatus.INTERNAL_SERVER_ERROR)
        return Response()

    app.add_api_route(SLEEP_ROUTE, sleep, methods=["POST"])
    app.add_api_route(WAKE_ROUTE, wake, methods=["POST"])


def agree(before: Sequence[float], after: Sequence[float]) -> bool:
    return len(before) == len(after) and all(
        math.isclose(one, other, abs_tol=TOLERANCE)
        for one, other in zip(before, after, strict=True)
    )
