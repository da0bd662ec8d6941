"""Fetches an image from a host that `--allowed-media-domains` names, and from no other."""

import socket
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import SplitResult, quote, urljoin, urlsplit

from playhead.errors import RequestError
from playhead.frontend.media.image import FIELD, MAX_IMAGE_BYTES

# The first two are for all the images of a prompt.
MAX_SECONDS = 15
MAX_BYTES = 64 << 20
MAX_REDIRECTS = 3

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {"User-Agent": "playhead", "Accept": "image/*"}


class Fetcher:
    """Fetches the images of one prompt. It sends no credentials, and uses no proxy."""

    def __init__(self, domains: Collection[str]) -> None:
        self._domains = {domain.lower() for domain in domains}
        self._deadline = time.monotonic() + MAX_SECONDS
        self._bytes_left = MAX_BYTES

    def get(self, url: str) -> bytes:
        for redirects in range(1 + MAX_REDIRECTS):
            try:
                answer = self._request(self._checked(url, redirected=redirects > 0))
                if isinstance(answer, bytes):
                    return answer
                url = urljoin(url, answer)
            except (OSError, HTTPException, ValueError) as error:
                self._seconds_left()
                # An HTTPException may quote what the host sent, which is not the client's to see.
                cause = type(error).__name__ if isinstance(error, HTTPException) else error
                raise RequestError(FIELD, f"cannot be fetched: {cause!s:.200}") from error
        raise RequestError(FIELD, f"is redirected more than {MAX_REDIRECTS} times")

    def _checked(self, url: str, redirected: bool) -> SplitResult:
        """Splits a URL once, so that the host that is checked is the one that is called."""
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            raise RequestError(FIELD, "must be a data: URL, or an http or https one")
        port = parts.port or _CONNECTIONS[parts.scheme].default_port
        host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        if self._domains.isdisjoint((parts.hostname, host, f"{host}:{port}")):
            raise RequestError(
                FIELD,
                f"{'is redirected to' if redirected else 'names'} the host {host!r:.200}, which "
                "--allowed-media-domains does not list; send the image as a data: URL",
            )
        if parts.username is not None:
            raise RequestError(FIELD, "must not hold a user name or a password")
        return parts

    def _request(self, url: SplitResult) -> bytes | str:
        """Returns the body, or the location that it has moved to."""
        assert url.hostname
        kind = _CONNECTIONS[url.scheme]
        target = quote(f"{url.path or '/'}?{url.query}".removesuffix("?"), "%/?&=:;,@!$'()*+[]")
        port, seconds = url.port or kind.default_port, self._seconds_left()
        with closing(kind(url.hostname, port, timeout=seconds)) as connection:
            connection.connect()
            # A socket's timeout is for each read, and a host may send one byte at a time.
            timer = threading.Timer(self._seconds_left(), _shut, [connection.sock])
            timer.start()
            try:
                connection.request("GET", target, headers=_HEADERS)
                with connection.getresponse() as response:
                    answer = self._read(response)
            finally:
                timer.cancel()
        self._seconds_left()  # A body of no stated length seems to end where it was shut.
        return answer

    def _read(self, response: HTTPResponse) -> bytes | str:
        if response.status in _REDIRECTS and (location := response.getheader("Location")):
            return location
        if response.status != 200:
            raise RequestError(FIELD, f"cannot be fetched: its host answers {response.status}")
        most = min(MAX_IMAGE_BYTES, self._bytes_left)
        if (response.length or 0) > most or len(body := response.read(most + 1)) > most:
            limits = f"{MAX_IMAGE_BYTES >> 20} MiB, and {MAX_BYTES >> 20} MiB for a whole prompt"
            raise RequestError(FIELD, f"is too large to fetch; the limits are {limits}")
        self._bytes_left -= len(body)
        return body

    def _seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise RequestError(FIELD, f"takes more than {MAX_SECONDS} s to fetch")
        return left


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
