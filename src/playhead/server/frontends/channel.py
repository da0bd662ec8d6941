"""Calls between the core's process and a front end's, as pickles over a socket pair.

Only those two processes hold the pair, so what one reads is as trusted as its own code.
"""

import asyncio
import copyreg
import io
import logging
import pickle
import socket
import struct
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from playhead.errors import EngineError, PlayheadError
from playhead.frontend.workers import POLL_SECONDS, yield_point
from playhead.messages import Handle

log = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

MAX_UNSENT_BYTES = 256 << 20  # A peer that is this far behind is cut off.

_LENGTH = struct.Struct("<Q")


class ChannelClosedError(EngineError):
    """The other process has gone."""


class _Call(NamedTuple):
    """A call of a method of the other end's target."""

    method: Callable[..., Any]  # It is pickled as its name.
    arguments: tuple[object, ...]
    number: int | None = None  # If the caller waits for an answer.


class _Answer(NamedTuple):
    """What a call has returned or raised."""

    number: int
    value: object
    error: PlayheadError | None = None


class _Withdrawal(NamedTuple):
    """Cancels a call whose answer nobody waits for any more."""

    number: int


class _Release(NamedTuple):
    """Says that a copy of a handle has been dropped."""

    key: int


_Message = _Call | _Answer | _Withdrawal | _Release


class _Unpickler(pickle.Unpickler):
    """Makes each `Handle` through a function of the channel's."""

    def __init__(self, data: bytearray, make_handle: Callable[[int], Handle]) -> None:
        super().__init__(io.BytesIO(data))
        self._make_handle = make_handle

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._make_handle if found is Handle else found


class Channel(asyncio.Protocol):
    """Calls methods of the other end's target, which start in the order in which they are sent.

    Sending never blocks. The end that `owns_handles` keeps each `Handle` that it sends, and so the
    object behind it, until the other end has dropped its copy or has gone.
    """

    def __init__(self, connection: socket.socket, owns_handles: bool = False) -> None:
        self.closed = asyncio.Event()
        self._socket = connection
        self._owns_handles = owns_handles
        self._unread = bytearray()
        self._numbers = count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self._lent: dict[int, list[Handle]] = {}  # By key, once for each copy that is out.

    async def open(self, target: object) -> None:
        """Starts to run the other end's calls on `target`, on this event loop."""
        self._target = target
        self._loop = asyncio.get_running_loop()
        await self._loop.create_unix_connection(lambda: self, sock=self._socket)

    def close(self) -> None:
        self._transport.abort()

    def tell(
        self, method: Callable[Concatenate[Any, P], None], *arguments: P.args, **_: P.kwargs
    ) -> None:
        """Calls a method without waiting for it. Any thread may call this."""
        self._send(_Call(method, arguments))

    async def ask(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Calls a coroutine method, and returns or raises what it does. It runs to its end."""
        return await self._ask(method, arguments, withdraws=False)

    async def _ask(
        self, method: Callable[..., Awaitable[T]], arguments: tuple[object, ...], withdraws: bool
    ) -> T:
        if self.closed.is_set():
            raise _gone()
        number = next(self._numbers)
        answer: asyncio.Future[T] = self._loop.create_future()
        self._waiting[number] = answer
        try:
            self._send(_Call(method, arguments, number))
            return await answer
        finally:
            del self._waiting[number]
            if withdraws and answer.cancelled():
                self._send(_Withdrawal(number))

    def wait_for(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *arguments: P.args, **_: P.kwargs
    ) -> T:
        """Does what `ask` does, for a worker's thread. If that is abandoned, so is the call."""
        asking = self._ask(method, arguments, withdraws=True)
        answer = asyncio.run_coroutine_threadsafe(asking, self._loop)
        try:
            while not wait([answer], POLL_SECONDS).done:
                yield_point()
            return answer.result()
        finally:
            answer.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()
        self._lent.clear()
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(_gone())

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        make_handle = self._original if self._owns_handles else self._borrow
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            message = _Unpickler(unread[_LENGTH.size : end], make_handle).load()
            del unread[:end]
            self._take(message)

    def _take(self, message: _Message) -> None:
        match message:
            case _Call(method, arguments, None):
                # Not at once, or it would overtake a task that an earlier call has just made.
                self._loop.call_soon(self._run_call, partial(method, self._target, *arguments))
            case _Call(method, arguments, int(number)):
                work = partial(method, self._target, *arguments)
                task = self._loop.create_task(self._answer(number, work))
                self._answering[number] = task
                task.add_done_callback(lambda _: self._answering.pop(number))
            case _Withdrawal(number) if number in self._answering:
                self._answering[number].cancel()
            case _Answer(number, value, error):
                answer = self._waiting.get(number)
                if answer is None or answer.done():  # Its caller was cancelled.
                    return
                if error:
                    answer.set_exception(error)
                else:
                    answer.set_result(value)
            case _Release(key):
                self._lent[key].pop()
                if not self._lent[key]:
                    del self._lent[key]

    def _run_call(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception:  # The two ends may no longer agree, and nobody waits to be told.
            log.exception("a call from another process has failed")
            self.close()

    async def _answer(self, number: int, work: Callable[[], Awaitable[object]]) -> None:
        try:
            self._send(_Answer(number, await work()))
        except PlayheadError as error:
            self._send(_Answer(number, None, error))
        except Exception:
            log.exception("a call from another process has failed")
            self._send(_Answer(number, None, EngineError("internal error; see the server's log")))

    def _lend(self, handle: Handle) -> Any:
        self._lent.setdefault(handle.key, []).append(handle)
        return handle.__reduce__()

    def _original(self, key: int) -> Handle:
        return self._lent[key][0]

    def _borrow(self, key: int) -> Handle:
        handle = Handle(key)
        weakref.finalize(handle, self._send, _Release(key))
        return handle

    def _send(self, message: _Message) -> None:
        file = io.BytesIO()
        pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
        if self._owns_handles:
            pickler.dispatch_table = {**copyreg.dispatch_table, Handle: self._lend}
        pickler.dump(message)
        data = file.getvalue()
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._write, _LENGTH.pack(len(data)) + data)

    def _write(self, frame: bytes) -> None:
        if self._transport.is_closing():
            return
        if self._transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
            log.error("a process has left over %d MiB unread", MAX_UNSENT_BYTES >> 20)
            self.close()
        else:
            self._transport.write(frame)


def _gone() -> ChannelClosedError:
    return ChannelClosedError("another of the server's processes has gone")
