"""Encodes the bodies of responses: JSON, and server-sent events."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response

Json = Mapping[str, Any]

DONE = b"[DONE]"  # The data of a stream's last event.
EVENT_STREAM = b"text/event-stream; charset=utf-8"  # With no charset, clients may assume Latin-1.

_JSON = "application/json"
# JSON may hold these as they are, but `iter_lines` in requests and httpx ends a line at each.
_LINE_BREAKS = {char.encode(): b"\\u%04x" % ord(char) for char in "\x85\u2028\u2029"}


def encode(body: object) -> bytes:
    """Returns compact JSON in UTF-8, with null for an infinity or a NaN."""
    return to_json(body, inf_nan_mode="null")


def json_response(body: object) -> Response:
    return Response(encode(body), media_type=_JSON)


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
