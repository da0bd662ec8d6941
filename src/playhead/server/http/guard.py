"""The middleware that gives each request an id, checks it before any parsing, and counts it."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.errors import OverloadedError, RequestError
from playhead.frontend.tenant import current_tenant
from playhead.server.http.access import PROBES, Access
from playhead.server.http.errors import ApiError, as_api_error
from playhead.server.http.keys import ANYONE, Key
from playhead.server.http.ledger import Ledger, LocalLedger
from playhead.server.http.limits import (
    SMALL_BODY_BYTES,
    ArrivingBodies,
    check_length,
    check_structure,
)
from playhead.server.http.meter import Meter, Work
from playhead.server.http.request_log import log, log_request, work_fields
from playhead.server.http.routes import RouteNames

REQUEST_ID = re.compile(r"[!-~]{1,128}")
_JSON_TYPE = re.compile(r"application/([\w.+-]+\+)?json")
_IGNORING_BODIES = (
    *PROBES,
    "/flush_cache",
    "/reset_prefix_cache",
    "/continue_generation",
    "/resume",
)


@dataclass
class Call:
    """A request's id, caller and outcome, for its route and the log. It holds no prompt text."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: int = 499  # As proxies write it for a client that has left.
    outcome: str = ""
    tenant: str = ""  # Requests share cached prefixes only if this is equal.
    sees_names: bool = False  # Of the model and the adapters.
    is_large: bool = False  # Its body is read off the event loop.
    key: Key = ANYONE
    meter: Meter = field(default_factory=lambda: Meter(ANYONE, LocalLedger()))
    work: Work | None = None  # Set before the reply's end is sent.


@dataclass
class Traffic:
    """Counts the requests in progress, so that a shutdown can wait for them."""

    active: int = 0  # Requests with a body that have not ended.
    draining: bool = False
    is_paused: Callable[[], Awaitable[bool]] | None = None  # The engine.

    async def drain(self) -> int:
        """Refuses new requests from now on, and returns how many have yet to end.

        None will end while the engine is paused, so there is nothing to wait for.
        """
        self.draining = True
        return 0 if self.active and self.is_paused and await self.is_paused() else self.active


class Guard:
    """Checks a request's key, rate, size and content type, and passes it on with its body read.

    This is plain ASGI, since a middleware that wraps responses would hide a client's hanging up.
    """

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        traffic: Traffic,
        ledger: Ledger,
        routes: RouteNames,
        model: str,
    ) -> None:
        """`model` is the base model's name, for the log."""
        self._app = app
        self._access = access
        self._traffic = traffic
        self._ledger = ledger
        self._routes = routes
        self._model = model
        self._arriving = ArrivingBodies()
        self._settling: set[asyncio.Task[None]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, started = Headers(scope=scope), time.monotonic()
        given = headers.get("x-request-id", "")
        call = scope["call"] = Call(given) if REQUEST_ID.fullmatch(given) else Call()
        is_work = scope["method"] in ("POST", "PUT")
        # A replica is told who is calling by the ingress, which also counts requests and replies.
        is_forwarded = "caller" in scope
        begun = ended = False

        def end() -> None:
            nonlocal ended
            if not ended:
                ended = True
                call.work = call.work or call.meter.work(started)
                self._settle(call.meter)
                if not is_forwarded:
                    self._ledger.count_reply(self._routes.of(scope["path"]), call.status)

        async def send_with_id(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                call.status, begun = message["status"], True
                message["headers"] = [*message["headers"], (b"x-request-id", call.id.encode())]
            elif not message.get("more_body"):
                end()  # First, so that a client which has its reply finds it counted.
            await send(message)

        self._traffic.active += is_work
        try:
            caller = scope.get("caller") or self._access.admit(scope["path"], headers)
            call.tenant, call.sees_names, call.key = caller
            self._check_draining(scope["path"], is_work)
            check_length(int(headers.get("content-length", 0)), call.sees_names)
            if scope["path"] not in PROBES:
                call.meter = Meter(call.key, self._ledger)
            current_tenant.set(call.meter)  # Each request has a task, and so a context, of its own.
            if is_work and not is_forwarded:
                await call.meter.count_request()
            if (body := await self._read_body(receive, call)) is not None:
                if body and is_work:
                    _check_type(scope["path"], headers)
                if not is_form(headers):
                    await _check_json(body)
                await self._app(scope, rewound(body, receive), send_with_id)
        except Exception as error:
            if not isinstance(error, ApiError | OverloadedError | RequestError):
                log.exception("%s has failed", call.id)
            if not begun:
                await as_api_error(error).response()(scope, receive, send_with_id)
        finally:
            self._traffic.active -= is_work
            end()
            self._log(scope, call, is_work, time.monotonic() - started)

    async def _read_body(self, receive: Receive, call: Call) -> bytes | None:
        """Returns the whole body, or None if the client has left."""
        body, held = bytearray(), 0
        try:
            while True:
                message = await receive()
                if message["type"] == "http.disconnect":
                    return None
                body += message.get("body", b"")
                check_length(len(body), call.sees_names)
                if not message.get("more_body"):
                    return bytes(body)
                if len(body) > SMALL_BODY_BYTES:  # The limit on connections bounds smaller ones.
                    self._arriving.hold(call.key.name, len(body) - held)
                    held = len(body)
        finally:
            if held:
                self._arriving.release(call.key.name, held)

    def _settle(self, meter: Meter) -> None:
        if meter.is_running:
            task = asyncio.create_task(meter.settle_later())
            self._settling.add(task)
            task.add_done_callback(self._settling.discard)
        else:
            meter.settle()

    def _log(self, scope: Scope, call: Call, is_work: bool, seconds: float) -> None:
        level = logging.INFO if is_work or call.status >= 400 else logging.DEBUG
        fields = {
            "request_id": call.id,
            "method": scope["method"],
            "path": scope["path"][:100].encode("unicode_escape").decode(),
            "status": call.status,
            "seconds": round(seconds, 4),
            "key": call.key.name or None,
            **work_fields(call.work, self._model),
            "outcome": call.outcome or None,
        }
        log_request(logging.WARNING if call.status == 500 else level, fields)

    def _check_draining(self, path: str, is_work: bool) -> None:
        if self._traffic.draining and (path in PROBES or (is_work and "abort" not in path)):
            going = {"Retry-After": "1", "Connection": "close"}
            raise ApiError(503, "the server is shutting down", headers=going)


def is_form(headers: Headers) -> bool:
    """Says whether the body is a form, which skips the JSON checks and must not be read as JSON."""
    return _media_type(headers) == "multipart/form-data"


def _media_type(headers: Headers) -> str:
    return headers.get("content-type", "").partition(";")[0].strip().lower()


def _check_type(path: str, headers: Headers) -> None:
    """Refuses text and untyped bodies: any web page may send them, and FastAPI may parse them."""
    if path.startswith("/v1/audio/"):
        if not is_form(headers):
            raise ApiError(400, "file: must be a file, sent as multipart/form-data", "file")
    elif not (_JSON_TYPE.fullmatch(_media_type(headers)) or path in _IGNORING_BODIES):
        raise ApiError(400, "the body must be a JSON object, sent as application/json")


async def _check_json(body: bytes) -> None:
    if len(body) > SMALL_BODY_BYTES:
        await asyncio.to_thread(check_structure, body)
    else:
        check_structure(body)


def rewound(body: bytes, receive: Receive) -> Receive:
    """Returns a `receive` that gives the body once more, and then the client's next messages."""
    unread = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again
