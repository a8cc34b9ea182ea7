"""Errors for clients, each in the shape that the client's own API gives them."""

import json
from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse, Response

from anycard.errors import AnycardError
from anycard.secrets import redaction
from anycard_engine.middleware.admission import Refusal

OLLAMA, ANTHROPIC, RESPONSES = "/api/", "/v1/messages", "/v1/responses"
ANTHROPIC_TYPES = {
    HTTPStatus.BAD_REQUEST: "invalid_request_error",
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.FORBIDDEN: "permission_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


class Failure(Refusal):
    """A request that was admitted, and cannot be answered."""

    def __init__(self, status: HTTPStatus, error: AnycardError) -> None:
        message = redaction.without_secrets(str(error).strip())
        # A client's own text may hold half of a surrogate pair, which UTF-8 cannot encode.
        super().__init__(status, message.encode(errors="replace").decode())
        self.error = error

    def body(self) -> dict[str, Any]:
        body = super().body()
        if self.error.code:
            body["error"]["finding"] = self.error.code
        return body

    def response(self, body: object = None) -> Response:
        # OpenAI's and Anthropic's SDKs would ask twice more after a 500, and get the same answer.
        is_final = self.status == HTTPStatus.INTERNAL_SERVER_ERROR
        headers = {"x-should-retry": "false"} if is_final else None
        return JSONResponse(body or self.body(), self.status, headers)


def bad_request(cause: str, fix: str) -> Failure:
    return Failure(HTTPStatus.BAD_REQUEST, AnycardError(cause, fix))


def response(refusal: Refusal, path: str) -> Response:
    return refusal.response(_body(refusal, path))


def last_event(refusal: Refusal, path: str) -> bytes:
    """What ends a stream that has failed, so that its client raises an error."""
    if path.startswith(OLLAMA):
        return json.dumps(_body(refusal, path)).encode() + b"\n"
    body = _body(refusal, path)
    if path.startswith(RESPONSES):
        body |= {"type": "error", "message": refusal.message}
    name = "event: error\n" if path.startswith((ANTHROPIC, RESPONSES)) else ""
    # The blank line first ends an event that was cut short.
    return f"\n\n{name}data: {json.dumps(body)}\n\n".encode()


def _body(refusal: Refusal, path: str) -> dict[str, Any]:
    if path.startswith(OLLAMA):
        return {"error": refusal.message}
    if path.startswith(ANTHROPIC):
        kind = ANTHROPIC_TYPES.get(refusal.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}
    return refusal.body()
