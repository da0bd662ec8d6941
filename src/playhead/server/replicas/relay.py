"""Passes a replica's reply on to the client."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from starlette.types import Receive, Scope, Send

from playhead.server.http.delivery import TOO_SLOW, CancellableResponse
from playhead.server.http.errors import ApiError
from playhead.server.http.framing import ending
from playhead.server.replicas.messages import Head

MAX_UNREAD_BYTES = 16 << 20


class Relay(CancellableResponse):
    """A response that buffers a replica's reply, up to a limit. Ray's own buffer has none."""

    def __init__(self, pieces: AsyncGenerator[Head | bytes, None]) -> None:
        super().__init__()
        self._unread: asyncio.Queue[Head | bytes | ApiError | None] = asyncio.Queue()
        self._unread_bytes = 0
        self._reading = asyncio.ensure_future(self._read(pieces))

    async def _read(self, pieces: AsyncGenerator[Head | bytes, None]) -> None:
        try:
            async with aclosing(pieces):
                async for piece in pieces:
                    self._unread_bytes += len(piece)
                    self._unread.put_nowait(piece)
        except ApiError as error:
            self._unread.put_nowait(error)
        finally:
            self._unread.put_nowait(None)

    def _while_blocked(self, too_long: bool) -> None:
        if too_long or self._unread_bytes > MAX_UNREAD_BYTES:
            self._reading.cancel()
            while not self._unread.empty():
                self._unread.get_nowait()
            self._unread.put_nowait(ApiError(500, TOO_SLOW))

    def _end(self, scope: Scope, written: bool) -> None:
        self._reading.cancel()

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        head = await self._unread.get()
        if isinstance(head, ApiError):
            raise head
        if not isinstance(head, Head):
            raise ApiError(502, "the replica gave no reply")
        headers = dict(head.headers)
        scope["call"].id = headers.pop(b"x-request-id").decode()
        await send(
            {"type": "http.response.start", "status": head.status, "headers": headers.items()}
        )
        events = 0
        while isinstance(piece := await self._unread.get(), bytes):
            self._unread_bytes -= len(piece)
            events += piece.count(b"\n\n")
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        last = b""
        is_stream = headers.get(b"content-type", b"").startswith(b"text/event-stream")
        if isinstance(piece, ApiError) and is_stream:
            last = ending(scope["path"], piece, events)
        await send({"type": "http.response.body", "body": last})
