"""Responses that stop their work when the client hangs up or stops reading."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from playhead.errors import EngineError, PlayheadError
from playhead.frontend.dispatcher import AsyncStream
from playhead.server.http.errors import as_api_error

Json = Mapping[str, Any]

# For a stream whose socket is full. A chunk counts once, and once more for each top logprob.
MAX_UNREAD = 65_536
MAX_BLOCKED_SECONDS = 60
TOO_SLOW = "the client has read too slowly"
DONE = b"[DONE]"
EVENT_STREAM = b"text/event-stream; charset=utf-8"  # With no charset, clients may assume Latin-1.

_JSON = "application/json"
_LOOK_SECONDS = 0.25
# JSON may hold these as they are, but `iter_lines` in requests and httpx ends a line at each.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class Watched(Response):
    """Writes until that is done or the client hangs up, and looks at a reader that has stopped."""

    def __init__(self) -> None:
        super().__init__()
        self._sending_since: float | None = None  # Seen by others only while the socket is full.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def timed_send(message: Message) -> None:
            self._sending_since = time.monotonic()
            await send(message)
            self._sending_since = None

        writing = asyncio.ensure_future(self._write(scope, receive, timed_send))
        watching = asyncio.ensure_future(_hang_up(receive))
        try:
            while not (writing.done() or watching.done()):
                await asyncio.wait(
                    [writing, watching], timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED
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
        raise NotImplementedError

    def _while_blocked(self, too_long: bool) -> None:
        pass

    def _end(self, scope: Scope, written: bool) -> None:
        raise NotImplementedError


class _Reply(Watched):
    def __init__(self, streams: Sequence[AsyncStream]) -> None:
        super().__init__()
        self._streams = streams
        self._failure = ""

    def _end(self, scope: Scope, written: bool) -> None:
        scope["call"].outcome = self._outcome(written)
        for stream in self._streams:
            stream.close()

    def _outcome(self, written: bool) -> str:
        prompt = sum(len(ids) for stream in self._streams for ids in stream.job.prompts)
        reply = sum(stream.job.generated for stream in self._streams)
        ending = self._failure or ("" if written else "the client left")
        return f"{prompt} tokens in, {reply} out" + (ending and f", {ending}")


class WholeReply(_Reply):
    def __init__(
        self, streams: Sequence[AsyncStream], body: Callable[[], Awaitable[object]]
    ) -> None:
        super().__init__(streams)
        self._body = body

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not isinstance(response := await self._body(), Response):
                response = json_response(response)
        except PlayheadError as error:
            response, self._failure = as_api_error(error).response(), _cause(error)
        await response(scope, receive, send)


class StreamedReply(_Reply):
    def __init__(self, streams: Sequence[AsyncStream], events: AsyncIterator[Json]) -> None:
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
            await send({"type": "http.response.body", "body": event(data), "more_body": more})

        headers = [(b"content-type", EVENT_STREAM), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for each in self._events:
                await emit(encode(each))
        except PlayheadError as error:
            self._failure, failure = _cause(error), as_api_error(error)
            # The response's own status has been sent already.
            await emit(encode({"error": {**failure.body["error"], "status": failure.status}}))
        await emit(DONE, more=False)


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")


def json_response(body: object) -> Response:
    return Response(encode(body), media_type=_JSON)


def json_list(encoded: Iterable[bytes], before: bytes = b"", after: bytes = b"") -> Response:
    """A response that holds a list whose items are encoded already."""
    pieces = [piece for item in encoded for piece in (b",", item)]
    return Response(b"".join([before, b"[", *pieces[1:], b"]", after]), media_type=_JSON)


def event(data: bytes) -> bytes:
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


def _cause(error: PlayheadError) -> str:
    """Without the details, which may quote the request."""
    return str(error).partition(":")[0]


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
