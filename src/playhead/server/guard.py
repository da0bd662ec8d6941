"""What every request goes through: an id, the checks that need no parsing, and the log."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.server.access import PROBES, Access
from playhead.server.errors import ApiError, as_api_error
from playhead.server.limits import check_length, check_structure

log = logging.getLogger("playhead.requests")

REQUEST_ID = re.compile(r"[!-~]{1,128}")


@dataclass
class Call:
    """One request, as its route and the log know it. Nothing in it comes from a prompt."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int = 499  # As proxies write it for a client that has left.
    outcome: str = ""
    tenant: str = ""  # Requests share cached prefixes only if this is equal.


@dataclass
class Traffic:
    active: int = 0  # Requests with a body that have not ended.
    draining: bool = False


class Guard:
    """Plain ASGI: a middleware that wraps responses would hide a client's hanging up."""

    def __init__(self, app: ASGIApp, access: Access, traffic: Traffic) -> None:
        self._app = app
        self._access = access
        self._traffic = traffic

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), time.monotonic()
        given = headers.get("x-request-id", "")
        call = scope["call"] = Call(given) if REQUEST_ID.fullmatch(given) else Call()
        works, begun = scope["method"] in ("POST", "PUT"), False

        async def send_with_id(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                call.status, begun = message["status"], True
                message["headers"] = [*message["headers"], (b"x-request-id", call.id.encode())]
            await send(message)

        self._traffic.active += works
        try:
            self._check(scope["path"], headers, works)
            if rewound := await _read_body(receive, headers):
                await self._app(scope, rewound, send_with_id)
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("%s has failed", call.id)
            if not begun:
                await as_api_error(error).response()(scope, receive, send_with_id)
        finally:
            self._traffic.active -= works
            _log(scope, call, works, time.monotonic() - started)

    def _check(self, path: str, headers: Headers, works: bool) -> None:
        self._access.check(path, headers)
        if self._traffic.draining and (path in PROBES or (works and "abort" not in path)):
            going = {"Retry-After": "1", "Connection": "close"}
            raise ApiError(503, "the server is shutting down", headers=going)
        check_length(int(headers.get("content-length", 0)))


def is_form(headers: Headers) -> bool:
    """Then its body has not been checked as JSON, and must not be parsed as that."""
    return headers.get("content-type", "").startswith("multipart/")


async def _read_body(receive: Receive, headers: Headers) -> Receive | None:
    """Returns a `receive` that starts again from the body, or None if the client has left."""
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        more = message.get("more_body", False)
        check_length(len(body))
    unread = [{"type": "http.request", "body": (whole := bytes(body))}]
    if not is_form(headers):
        check_structure(whole)

    async def rewound() -> Message:
        return unread.pop() if unread else await receive()

    return rewound


def _log(scope: Scope, call: Call, works: bool, seconds: float) -> None:
    level = logging.INFO if works or call.status >= 400 else logging.DEBUG
    log.log(
        logging.WARNING if call.status == 500 else level,
        "%s %s %s %d %.3f s%s",
        call.id,
        scope["method"],
        scope["path"][:100].encode("unicode_escape").decode(),
        call.status,
        seconds,
        call.outcome and f", {call.outcome}",
    )
