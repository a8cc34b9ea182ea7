"""The router's routes, behind the same admission as any server of ours."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from anycard.errors import AnycardError
from anycard.profile import exposure
from anycard_engine.middleware.admission import Admission, Refusal
from anycard_engine.middleware.in_flight import InFlight
from anycard_engine.router import failures, proxy
from anycard_engine.router.exchange import Endpoint, Exchange
from anycard_engine.router.failures import Failure
from anycard_engine.router.ollama.routes import CHANGING_ROUTES, Ollama
from anycard_engine.router.reports import Reports
from anycard_engine.router.upstream import Upstream

Handlers = dict[str, Callable[[Exchange], Awaitable[None]]]


def routes(upstream: Upstream) -> list[Route]:
    relay, reports, ollama = proxy.Proxy(upstream), Reports(upstream), Ollama(upstream)
    gets: Handlers = {
        "/v1/models": reports.models,
        "/v1/models/{name:path}": reports.model,
        "/router/status": reports.status,
        "/metrics": reports.metrics,
        "/": ollama.greet,
        "/api/version": ollama.version,
        "/api/tags": ollama.tags,
        "/api/ps": ollama.ps,
    }
    posts: Handlers = {
        **dict.fromkeys(proxy.JSON_ROUTES, relay.json),
        **dict.fromkeys(proxy.FORM_ROUTES, relay.form),
        "/api/show": ollama.show,
        "/api/chat": ollama.chat,
        "/api/generate": ollama.generate,
        "/api/embed": ollama.embed,
        "/api/embeddings": ollama.embed_one,
    }
    refusing = Endpoint(ollama.refuse)
    return [
        *(Route(path, Endpoint(handle), methods=["GET"]) for path, handle in gets.items()),
        *(Route(path, Endpoint(handle), methods=["POST"]) for path, handle in posts.items()),
        *(Route(path, refusing, methods=["POST", "DELETE"]) for path in CHANGING_ROUTES),
    ]


def build(
    upstream: Upstream,
    in_flight: InFlight,
    keys: Sequence[str],
    origins: Sequence[str],
    is_well: Callable[[], Awaitable[bool]],
) -> ASGIApp:
    app = Starlette(routes=routes(upstream), exception_handlers={HTTPException: _no_such_route})
    app.router.redirect_slashes = False
    with_cors = partial(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=("Retry-After", "WWW-Authenticate"),
    )
    return _Admission(
        with_cors(app if keys else _only_known_pages(app, origins)),
        in_flight,
        keys,
        is_well=is_well,
        takes_browsers=bool(origins),
        with_cors=with_cors,
    )


class _Admission(Admission):
    def answer(self, refusal: Refusal, scope: Scope) -> Response:
        return failures.response(refusal, scope["path"])


def _no_such_route(request: Request, error: HTTPException) -> Response:
    path = request.scope["path"]
    fix = "OpenAI's clients take a URL that ends in /v1; Anthropic's and Ollama's, one without."
    cause = f"the router has no route {request.method} {path[:200]}"
    return failures.response(Failure(HTTPStatus(error.status_code), AnycardError(cause, fix)), path)


def _only_known_pages(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """With no key, any page that the user opens could post to a port on loopback.

    A browser names the page in each such request. Desktop programs have schemes of their own.
    """

    def is_known(origin: str) -> bool:
        if "*" in origins or origin in origins:
            return True
        try:
            page = urlsplit(origin)
        except ValueError:
            return False
        if page.scheme in ("http", "https"):
            return exposure.is_loopback(page.hostname or "")
        return bool(page.scheme)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        origin = Headers(scope=scope).get("origin")
        if origin is not None and not is_known(origin):
            message = "Pages of that origin may not call this router. See --allowed-origins."
            raise Refusal(HTTPStatus.FORBIDDEN, message)
        await app(scope, receive, send)

    return guarded
