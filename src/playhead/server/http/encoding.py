"""Encodes the bodies of responses: JSON, and server-sent events."""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

from pydantic_core import PydanticSerializationError, to_json
from starlette.responses import Response

from playhead.frontend.workers import yield_point

T = TypeVar("T")
Json = Mapping[str, Any]

DONE = b"[DONE]"  # The data of a stream's last event.
EVENT_STREAM = b"text/event-stream; charset=utf-8"  # With no charset, clients may assume Latin-1.
FEW_TOKENS = 32  # An output with more is written off the event loop.

_JSON = "application/json"
# JSON may hold these as they are, but `iter_lines` in requests and httpx ends a line at each.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


class OffLoop(Protocol):
    """Runs blocking work for the present request, as `Frontend.off_loop` does."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


class _LongList(Iterable[object]):
    """A list whose items are made one by one while it is encoded, which lets other threads run."""

    def __init__(self, convert: Callable[[Any], object], items: Sequence[Any]) -> None:
        self._convert = convert
        self._items = tuple(items)

    def __iter__(self) -> Iterator[object]:
        for item in self._items:
            yield_point()
            yield self._convert(item)


def mapped(convert: Callable[[T], object], items: Sequence[T]) -> Iterable[object]:
    """Returns the converted items, for a body. Use it for what a reply has for each token."""
    return _LongList(convert, items) if len(items) > FEW_TOKENS else [*map(convert, items)]


def encode(body: object) -> bytes:
    """Returns compact JSON in UTF-8, with null for an infinity or a NaN."""
    return to_json(body, inf_nan_mode="null", fallback=iter)


async def encode_smoothly(body: object, off_loop: OffLoop) -> bytes:
    """Does what `encode` does, and off the event loop if the body has a long `mapped` list."""
    try:
        return to_json(body, inf_nan_mode="null")
    except PydanticSerializationError:
        return await off_loop(partial(encode, body))


def json_response(body: object) -> Response:
    """Returns a response that holds `body` as JSON, or as it is if it has been encoded."""
    return Response(body if isinstance(body, bytes) else encode(body), media_type=_JSON)


def json_list(encoded: Iterable[bytes], before: bytes = b"", after: bytes = b"") -> Response:
    """Returns a response that holds a list whose items are encoded already."""
    pieces = [piece for item in encoded for piece in (b",", item)]  # One join, so one copy.
    return Response(b"".join([before, b"[", *pieces[1:], b"]", after]), media_type=_JSON)


def event(data: bytes) -> bytes:
    """Frames encoded JSON, or `DONE`, as one server-sent event."""
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data
