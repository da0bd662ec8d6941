"""Host names and web origins, as headers and flags spell them."""

import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.-]+)?\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_DEFAULT_PORTS = {"http": 80, "https": 443}


def host_name(header: str) -> str:
    """Returns a Host header's name or address without its port, or nothing if it is malformed."""
    found = _HOST.fullmatch(header.lower())
    return (found[1] or found[2]) if found else ""


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def host_pattern(text: str) -> str:
    """Normalises a name, `.domain` or `*`. Returns an empty string for anything else."""
    if text == "*" or as_address(text):
        return text.lower()
    domain = re.sub(r"^\*?\.", "", text)
    name = host_name(domain)
    is_domain = domain != text
    return f".{name}" if name and is_domain else name


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Says whether a pattern covers the name. `.domain` covers a domain and all below it."""
    return any(
        pattern in ("*", name) or (pattern.startswith(".") and f".{name}".endswith(pattern))
        for pattern in patterns
    )


def web_origin(url: str) -> str:
    """Returns the Origin header that a browser sends for a page at `url`. Raises ValueError."""
    parts = urlsplit(url)
    if not (parts.scheme and parts.hostname) or "*" in parts.hostname:
        raise ValueError("give a scheme and one host, such as http://localhost:3000")
    host = parts.hostname.encode("idna").decode()
    host = f"[{host}]" if ":" in host else host
    port = "" if parts.port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"
