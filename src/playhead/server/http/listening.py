"""The listening socket, and its TLS files."""

import socket
import ssl
from dataclasses import dataclass

from playhead.errors import SettingsError

BACKLOG = 2048


@dataclass(frozen=True)
class Tls:
    """The paths of a certificate and, if it is in a file of its own, its key."""

    certificate: str
    key: str | None

    def check(self) -> None:
        """Raises `SettingsError` unless the files load."""
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.certificate, self.key, "")
        except OSError as error:
            raise SettingsError(f"--ssl-certfile and --ssl-keyfile: {error}") from error


def reserve_address(host: str, port: int) -> socket.socket:
    """Binds without listening, so that a port in use is reported before the model loads."""
    if not 0 <= port < 1 << 16:
        raise SettingsError(f"--port {port}: must be from 0 to 65535")
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from error
    return listener


def start_listening(listener: socket.socket, tls: Tls | None = None) -> str:
    """Returns the server's URL. Connections wait from now on, until the server runs."""
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(BACKLOG)
    except OSError as error:
        raise SettingsError(f"cannot listen on {host}:{port}: {error}") from error
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{host}:{port}"
