"""How each API frames its server-sent events, and ends a stream."""

from playhead.server.http.encoding import DONE, Json, encode, event
from playhead.server.http.errors import MESSAGES_PATH, ApiError

RESPONSES_PATH = "/v1/responses"

_NAMING_EVENTS = (RESPONSES_PATH, MESSAGES_PATH)
_WITHOUT_DONE = (*_NAMING_EVENTS, "/completion", "/infill")


def frame(path: str, body: Json | bytes, encoded: bytes | None = None) -> bytes:
    """Returns one event of the route at `path`. `encoded` is the body's JSON, if it is at hand."""
    if isinstance(body, bytes):
        return event(body)
    data = event(encoded or encode(body))
    return b"event: %b\n%b" % (body["type"].encode(), data) if path in _NAMING_EVENTS else data


def ending(path: str, failure: ApiError | None, sent: int) -> bytes:
    """Returns what ends a route's stream after `sent` events: its error, or nothing, or [DONE]."""
    last = frame(path, _error_event(path, failure, sent)) if failure else b""
    return last if path in _WITHOUT_DONE else last + event(DONE)


def _error_event(path: str, failure: ApiError, sent: int) -> Json:
    if path == MESSAGES_PATH:
        return failure.anthropic_body()
    # The response's own status has been sent already.
    error = {**failure.body["error"], "status": failure.status}
    if path == RESPONSES_PATH:  # Clients' types have the fields at the top, but raise for `error`.
        return {**error, "type": "error", "sequence_number": sent, "error": error}
    return {"error": error}
