"""Turns every failure into an error in OpenAI's shape, or on its routes in Anthropic's."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from playhead.errors import (
    ContextLengthError,
    EngineClosedError,
    EngineError,
    GrammarError,
    OverloadedError,
    PlayheadError,
    RequestError,
    UnknownAdapterError,
    UnsupportedFieldError,
)

MESSAGES_PATH = "/v1/messages"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = {**_TYPES, 413: "request_too_large", 503: "overloaded_error"}
_CODES = {
    401: "invalid_api_key",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    503: "service_unavailable",
}
_UNION_MEMBER = re.compile(r"^[A-Z]|\[")


class ApiError(PlayheadError):
    """A failure with its HTTP status, its headers and its JSON body."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        code = code or _CODES.get(status)
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.status = status
        self.headers = headers

    def anthropic_body(self) -> dict[str, Any]:
        other = "invalid_request_error" if self.status < 500 else "api_error"
        error: dict[str, Any] = {
            "type": _ANTHROPIC_TYPES.get(self.status, other),
            "message": str(self),
        }
        if self.body["error"]["param"] == "thread":  # So that its SDK goes on without one.
            error["details"] = {"error_code": "thread_unsupported_request"}
        if self.body["error"]["code"] == "context_length_exceeded":
            error["message"] = f"prompt is too long: {self}"  # The words that its clients know.
        return {"type": "error", "error": error}

    def response(self) -> Response:
        return _ErrorResponse(self)


class _ErrorResponse(Response):
    """Sends an error in the shape of the API that was called."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(status_code=error.status)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._error
        body = error.anthropic_body() if scope["path"].startswith(MESSAGES_PATH) else error.body
        # Escaped to ASCII, because a message may quote input that is not valid Unicode.
        response = Response(json.dumps(body), error.status, error.headers, "application/json")
        await response(scope, receive, send)


def as_api_error(error: Exception) -> ApiError:
    """Chooses an exception's status and code. An unexpected one gets 500, with no details."""
    match error:
        case ApiError():
            return error
        case UnknownAdapterError():
            return ApiError(404, str(error), error.field, "model_not_found")
        case ContextLengthError():
            return ApiError(400, str(error), error.field, "context_length_exceeded")
        case UnsupportedFieldError():
            return ApiError(400, str(error), error.field, "unsupported_parameter")
        case RequestError():
            return ApiError(400, str(error), error.field)
        case OverloadedError():
            return ApiError(429, str(error), headers={"Retry-After": "1"})
        case GrammarError():
            return ApiError(400, str(error))
        case EngineClosedError():
            going = {"Retry-After": "1", "Connection": "close"}
            return ApiError(503, f"the server is shutting down: {error}", headers=going)
        case EngineError():
            return ApiError(500, str(error))
        case RequestValidationError():
            first = error.errors()[0]
            return invalid_body({**first, "loc": first["loc"][1:]})
        case HTTPException():
            return ApiError(error.status_code, error.detail, headers=error.headers)
    return ApiError(500, "internal error; see the server's log")


def handle_errors(app: FastAPI) -> None:
    """Makes an app answer Playhead's and FastAPI's exceptions in OpenAI's shape."""

    async def respond(request: Request, error: Exception) -> Response:
        return as_api_error(error).response()

    for kind in (PlayheadError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)


def invalid_body(first: Mapping[str, Any]) -> ApiError:
    """Makes a 400 of pydantic's first error, less the union members that its path names."""
    path = [part for part in first["loc"] if not _UNION_MEMBER.search(str(part))]
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON: {first['ctx']['error']}")
    if not path:
        return ApiError(400, "the body must be a JSON object, sent as application/json")
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    return ApiError(400, f"{field}: {first['msg']}", field)
