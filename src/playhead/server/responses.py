"""Responses that stop their work when the client hangs up or stops reading."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from playhead.engine.streams import AsyncStream
from playhead.errors import EngineError
from playhead.server.errors import as_api_error

Json = Mapping[str, Any]

# For a stream whose socket is full. A chunk counts once, and once more for each top logprob.
MAX_UNREAD = 65_536
MAX_BLOCKED_SECONDS = 60

_LOOK_SECONDS = 0.25


class _Reply(Response):
    def __init__(self, streams: Sequence[AsyncStream]) -> None:
        super().__init__()
        self._streams = streams
        self._failure = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._write(scope, receive, send))
        watching = asyncio.ensure_future(hang_up(receive))
        try:
            while not (writing.done() or watching.done()):
                await asyncio.wait(
                    [writing, watching], timeout=_LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                self._check_reader()
            if writing.done():
                writing.result()
        finally:
            scope["call"].outcome = self._outcome(writing.done())
            for stream in self._streams:
                stream.close()
            writing.cancel()
            watching.cancel()

    def _outcome(self, written: bool) -> str:
        requests = [choice.request for stream in self._streams for choice in stream.job.choices]
        prompt = sum(len(ids) for stream in self._streams for ids in stream.job.prompts)
        reply = sum(len(request.tokens) - request.prompt_length for request in requests)
        ending = self._failure or ("" if written else "the client left")
        return f"{prompt} tokens in, {reply} out" + (ending and f", {ending}")

    def _check_reader(self) -> None:
        pass

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_Reply):
    def __init__(
        self, streams: Sequence[AsyncStream], body: Callable[[], Awaitable[object]]
    ) -> None:
        super().__init__(streams)
        self._body = body

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if not isinstance(response := await self._body(), Response):
                response = Response(encode(response), media_type="application/json")
        except EngineError as error:
            response, self._failure = as_api_error(error).response(), _cause(error)
        await response(scope, receive, send)


class StreamedReply(_Reply):
    def __init__(self, streams: Sequence[AsyncStream], events: AsyncIterator[Json]) -> None:
        super().__init__(streams)
        self._events = events
        self._sending_since: float | None = None  # Seen by others only while the socket is full.

    def _check_reader(self) -> None:
        if self._sending_since is None or self._failure:
            return
        unread = sum(each.unread * (1 + each.job.params.top_logprobs) for each in self._streams)
        if unread > MAX_UNREAD or time.monotonic() - self._sending_since > MAX_BLOCKED_SECONDS:
            self._failure = "the client has read too slowly"
            for stream in self._streams:
                stream.abandon(EngineError(self._failure))

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            body = b"data: %b\n\n" % data
            self._sending_since = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})
            self._sending_since = None

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for event in self._events:
                await emit(encode(event))
        except EngineError as error:
            self._failure = _cause(error)
            await emit(encode(as_api_error(error).body))
        await emit(b"[DONE]", more=False)


def encode(body: object) -> bytes:
    return to_json(body, inf_nan_mode="null")


def _cause(error: EngineError) -> str:
    """Without the details, which may quote the request."""
    return str(error).partition(":")[0]


async def hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
