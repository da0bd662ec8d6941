"""Checks that a request passes before its body is parsed."""

import hmac

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.server.errors import ApiError, as_api_error

MAX_BODY_BYTES = 16 << 20

_OPEN_PATHS = ("/health", "/metrics")


class Guard:
    """Plain ASGI: a middleware that wraps responses would hide a client's hanging up."""

    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            await refusal.response()(scope, receive, send)
            return
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise _too_large()
            return message

        await self._app(scope, receive_within_limit, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self._key and scope["path"] not in _OPEN_PATHS:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.encode("latin-1"), self._key
            ):
                message = "send the server's key as 'Authorization: Bearer KEY'"
                return ApiError(401, message, code="invalid_api_key")
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return as_api_error(_too_large())
        return None


def _too_large() -> HTTPException:
    return HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
