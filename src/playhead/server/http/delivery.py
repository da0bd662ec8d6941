"""Sends a reply, whole or as a stream, and cancels its work if the client leaves or stalls."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from playhead.errors import EngineError, PlayheadError
from playhead.frontend.dispatcher import AsyncStream
from playhead.server.http.encoding import (
    EVENT_STREAM,
    Json,
    OffLoop,
    encode_smoothly,
    json_response,
)
from playhead.server.http.errors import as_api_error
from playhead.server.http.framing import ending, frame

# For a stream whose socket is full. A chunk counts once, and once more for each top logprob.
MAX_UNREAD = 65_536
MAX_BLOCKED_SECONDS = 60
TOO_SLOW = "the client has read too slowly"
CLIENT_LEFT = "the client left"

_POLL_SECONDS = 0.25


class CancellableResponse(Response):
    """A response that stops writing when the client hangs up, and notices one that stalls."""

    def __init__(self) -> None:
        super().__init__()
        self._sending_since: float | None = None  # Seen by others only while the socket is full.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def timed_send(message: Message) -> None:
            self._sending_since = time.monotonic()
            await send(message)
            self._sending_since = None

        writing = asyncio.ensure_future(self._write(scope, receive, timed_send))
        watching = asyncio.ensure_future(wait_for_disconnect(receive))
        try:
            while not (writing.done() or watching.done()):
                await asyncio.wait(
                    [writing, watching], timeout=_POLL_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if since := self._sending_since:
                    self._while_blocked(time.monotonic() - since > MAX_BLOCKED_SECONDS)
            if writing.done():
                writing.result()
        finally:
            self._end(scope, writing.done())
            writing.cancel()
            watching.cancel()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the response. This is cancelled if the client hangs up."""
        raise NotImplementedError

    def _while_blocked(self, too_long: bool) -> None:
        """Called four times a second while the client's socket is full."""

    def _end(self, scope: Scope, written: bool) -> None:
        """Called once at the end, with whether `_write` has finished."""
        raise NotImplementedError


class _EngineResponse(CancellableResponse):
    """A response that is made from the engine's streams, and closes them when it ends."""

    def __init__(self, streams: Sequence[AsyncStream]) -> None:
        super().__init__()
        self._streams = streams
        self._failure = ""

    def _end(self, scope: Scope, written: bool) -> None:
        scope["call"].outcome = self._failure or ("" if written else CLIENT_LEFT)
        for stream in self._streams:
            stream.close()


class WholeResponse(_EngineResponse):
    """A reply in one piece. `body` returns a `Response`, or what to send as JSON."""

    def __init__(
        self, streams: Sequence[AsyncStream], body: Callable[[], Awaitable[object]]
    ) -> None:
        super().__init__(streams)
        self._body = body

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._body()
            if isinstance(body, Response):
                response = body
            else:
                response = json_response(await encode_smoothly(body, off_loop_of(scope)))
        except PlayheadError as error:
            self._failure = _cause(error)
            response = as_api_error(error).response()
        await response(scope, receive, send)


class EventStreamResponse(_EngineResponse):
    """A reply as server-sent events. An error becomes its last event."""

    def __init__(self, streams: Sequence[AsyncStream], events: AsyncIterator[Json | bytes]) -> None:
        """An event that needs no name may have been encoded already."""
        super().__init__(streams)
        self._events = events

    def _while_blocked(self, too_long: bool) -> None:
        unread = sum(each.unread * (1 + each.job.params.top_logprobs) for each in self._streams)
        if (too_long or unread > MAX_UNREAD) and not self._failure:
            self._failure = TOO_SLOW
            for stream in self._streams:
                stream.abandon(EngineError(self._failure))

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        headers = [(b"content-type", EVENT_STREAM), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        path, off_loop, sent, failure = scope["path"], off_loop_of(scope), 0, None
        try:
            async for each in self._events:
                data = each if isinstance(each, bytes) else await encode_smoothly(each, off_loop)
                await emit(frame(path, each, data))
                sent += 1
        except PlayheadError as error:
            self._failure = _cause(error)
            failure = as_api_error(error)
        await emit(ending(path, failure, sent), more=False)


def _cause(error: PlayheadError) -> str:
    """Returns an error's first clause, without the details, which may quote the request."""
    return str(error).partition(":")[0]


def off_loop_of(scope: Scope) -> OffLoop:
    """Returns the `off_loop` of the engine that a request has reached."""
    off_loop: OffLoop = scope["app"].state.off_loop
    return off_loop


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
