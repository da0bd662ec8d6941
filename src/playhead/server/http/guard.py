"""What every request goes through: an id, the checks that need no parsing, and the log."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.server.http.access import PROBES, Access
from playhead.server.http.errors import ApiError, as_api_error
from playhead.server.http.limits import check_length, check_structure

log = logging.getLogger("playhead.requests")

REQUEST_ID = re.compile(r"[!-~]{1,128}")
_JSON_TYPE = re.compile(r"application/([\w.+-]+\+)?json")
_IGNORING_BODIES = (*PROBES, "/flush_cache", "/reset_prefix_cache")


@dataclass
class Call:
    """One request, as its route and the log know it. Nothing in it comes from a prompt."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int = 499  # As proxies write it for a client that has left.
    outcome: str = ""
    tenant: str = ""  # Requests share cached prefixes only if this is equal.
    sees_names: bool = False  # Of the model and the adapters.


@dataclass
class Traffic:
    active: int = 0  # Requests with a body that have not ended.
    draining: bool = False

    async def drain(self) -> int:
        """Refuses new requests from now on, and returns how many have yet to end."""
        self.draining = True
        return self.active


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
            # A replica is told who is calling by its front, which keeps the keys.
            caller = scope.get("caller") or self._access.admit(scope["path"], headers)
            call.tenant, call.sees_names = caller
            self._check(scope["path"], headers, works)
            if (body := await _read_body(receive)) is not None:
                if body and works:
                    _check_type(scope["path"], headers)
                if not is_form(headers):
                    check_structure(body)
                await self._app(scope, _rewound(body, receive), send_with_id)
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("%s has failed", call.id)
            if not begun:
                await as_api_error(error).response()(scope, receive, send_with_id)
        finally:
            self._traffic.active -= works
            _log(scope, call, works, time.monotonic() - started)

    def _check(self, path: str, headers: Headers, works: bool) -> None:
        if self._traffic.draining and (path in PROBES or (works and "abort" not in path)):
            going = {"Retry-After": "1", "Connection": "close"}
            raise ApiError(503, "the server is shutting down", headers=going)
        check_length(int(headers.get("content-length", 0)))


def is_form(headers: Headers) -> bool:
    """Whether the body is a form, which is not checked as JSON and must not be parsed as that."""
    return _media_type(headers) == "multipart/form-data"


def _media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def _check_type(path: str, headers: Headers) -> None:
    """Any page may send text or a body with no type, which some releases of FastAPI parse."""
    if path.startswith("/v1/audio/"):
        if not is_form(headers):
            raise ApiError(400, "file: must be a file, sent as multipart/form-data", "file")
    elif not (_JSON_TYPE.fullmatch(_media_type(headers)) or path in _IGNORING_BODIES):
        raise ApiError(400, "the body must be a JSON object, sent as application/json")


async def _read_body(receive: Receive) -> bytes | None:
    """Returns the whole body, or None if the client has left."""
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        more = message.get("more_body", False)
        check_length(len(body))
    return bytes(body)


def _rewound(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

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
