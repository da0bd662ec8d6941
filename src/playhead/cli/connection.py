"""Sends one HTTP request to a running server, with no proxy and no redirect."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, urlsplit

from playhead.errors import PlayheadError

_TIMEOUT_SECONDS = 1800


class ServerError(PlayheadError):
    """A server cannot be reached, or did not do the work that it was asked for."""


def split_url(url: str) -> SplitResult:
    try:
        return urlsplit(url if "://" in url else f"http://{url}")
    except ValueError as error:
        raise ServerError(f"{url}: {error}") from error


@contextmanager
def request(
    name: str, url: SplitResult, path: str, key: str | None, body: object = None
) -> Iterator[HTTPResponse]:
    """Gets `path`, or posts `body` to it. `name` stands for the server in errors."""
    connect = HTTPSConnection if url.scheme == "https" else HTTPConnection
    route = url.path.rstrip("/").removesuffix("/v1") + path
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key.strip()}"
    try:
        with closing(connect(url.netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            method, content = ("POST", json.dumps(body).encode()) if body else ("GET", None)
            connection.request(method, route, content, headers)
            yield connection.getresponse()
    except (OSError, HTTPException, ValueError) as error:
        raise ServerError(f"{name}: {path}: {error}") from error
