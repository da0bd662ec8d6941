"""The limits on connections: how many may be open, and how long a request may take to arrive."""

import json
import logging
import resource
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from playhead.server.http.access import PROBES
from playhead.server.http.errors import ApiError

log = logging.getLogger(__name__)

_OTHER_FILES = 256  # For weights, adapters, pipes and logs.


@dataclass(frozen=True)
class ConnectionLimits:
    """What one process that serves HTTP allows."""

    most: int = 4096
    read_seconds: float = 60  # For a whole request, from its first byte or the connection's start.


def fit_open_files(limits: ConnectionLimits) -> ConnectionLimits:
    """Raises the soft limit of open files, or where the hard one is too low, lowers `most`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = limits.most + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return limits
    with suppress(OSError, ValueError):
        raised = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
        soft = raised
    if soft >= wanted:
        return limits
    most = min(limits.most, max(soft - _OTHER_FILES, soft // 2))
    if most < limits.most:
        log.warning("only %d files may be open (ulimit -n), so --max-connections is %d", soft, most)
    return replace(limits, most=most)


async def serve_only_probes(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Serves one request of a connection that is past the limit. A full server is still healthy."""

    async def send_and_close(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"connection", b"close")]
        await send(message)

    if scope["path"] not in PROBES:
        while (await receive()).get("more_body"):  # Or closing would reset the connection.
            pass
        problem = "the server has too many connections (--max-connections); retry shortly"
        app = ApiError(503, problem, headers={"Retry-After": "1"}).response()
    await app(scope, receive, send_and_close)


def raw_error(error: ApiError) -> bytes:
    """Returns the whole HTTP response for a connection that no route will answer."""
    body = json.dumps(error.body)
    headers = {
        "content-type": "application/json",
        "content-length": len(body),
        "connection": "close",
    }
    lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", body]).encode()
