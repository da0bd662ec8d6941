"""Responses that stop their work when the client hangs up, whether streamed or whole."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from playhead.engine.streams import AsyncStream
from playhead.errors import EngineError
from playhead.server.errors import as_api_error

Json = Mapping[str, Any]


class _Reply(Response):
    def __init__(self, stream: AsyncStream) -> None:
        super().__init__()
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writing = asyncio.ensure_future(self._write(scope, receive, send))
        watching = asyncio.ensure_future(_hang_up(receive))
        try:
            await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()
        finally:
            self._stream.close()
            writing.cancel()
            watching.cancel()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_Reply):
    def __init__(self, stream: AsyncStream, body: Callable[[], Awaitable[Json]]) -> None:
        super().__init__(stream)
        self._body = body

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = Response(_encode(await self._body()), media_type="application/json")
        except EngineError as error:
            response = as_api_error(error).response()
        await response(scope, receive, send)


class StreamedReply(_Reply):
    def __init__(self, stream: AsyncStream, events: AsyncIterator[Json]) -> None:
        super().__init__(stream)
        self._events = events

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            body = b"data: %b\n\n" % data
            await send({"type": "http.response.body", "body": body, "more_body": more})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for event in self._events:
                await emit(_encode(event))
        except EngineError as error:
            await emit(_encode(as_api_error(error).body))
        await emit(b"[DONE]", more=False)


def _encode(body: Json) -> bytes:
    return to_json(body, inf_nan_mode="null")


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
