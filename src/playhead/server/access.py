"""Who may call what."""

import hmac
import ipaddress
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from starlette.datastructures import Headers

from playhead.errors import RequestError
from playhead.server.errors import ApiError

PROBES = ("/health", "/health_generate", "/ready", "/ping")
_OPEN_PATHS = (*PROBES, "/metrics")


@dataclass(frozen=True, kw_only=True)
class Access:
    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    on_loopback: bool = True
    lora_root: Path | None = None
    origins: Sequence[str] = ()  # Of the web pages that may call all but the admin routes.

    @property
    def admin_rule(self) -> str:
        """For the summary at start."""
        if self.admin_key:
            return "the adapter, cache and abort routes need --admin-api-key"
        if self.api_keys or not self.on_loopback:
            return "the adapter, cache and abort routes are closed; --admin-api-key opens them"
        return "the adapter, cache and abort routes are open to programs on this machine"

    def check(self, path: str, headers: Headers) -> None:
        keys = [*self.api_keys, self.admin_key]
        if self.api_keys and path not in _OPEN_PATHS and not _holds(headers, keys):
            raise _wrong_key("the server's key")

    def check_admin(self, headers: Headers) -> None:
        # The server has no pages, so whatever a page sends comes from another origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a web page may not call this route")
        if self.admin_key:
            if not _holds(headers, [self.admin_key]):
                raise _wrong_key("the server's --admin-api-key")
        elif self.api_keys or not self.on_loopback:
            raise ApiError(403, self.admin_rule)
        elif not is_loopback(_host_name(headers.get("host", ""))):  # A page's name, rebound.
            raise ApiError(403, "without --admin-api-key, call this route as localhost")

    def check_form(self, headers: Headers) -> None:
        """A browser sends a form to any origin without asking first."""
        if "origin" in headers and not {"*", headers["origin"]} & {*self.origins}:
            raise ApiError(403, "this page's origin is not among --allowed-origins")

    def adapter_path(self, path: str) -> str:
        """A path that came over HTTP, as the engine may open it."""
        if not self.lora_root:
            if self.on_loopback:
                return path
            raise ApiError(403, "off loopback, loading an adapter needs --lora-root", "lora_path")
        try:
            root = self.lora_root.resolve()
            folder = (root / path).resolve()
            if folder.is_relative_to(root) and all(
                file.is_relative_to(root) for file in _files(folder)
            ):
                return str(folder)
        except (OSError, ValueError, RuntimeError):
            raise RequestError("lora_path", "is not a folder under --lora-root") from None
        raise ApiError(403, "lora_path: leads out of --lora-root", "lora_path")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _files(folder: Path) -> list[Path]:
    """Where its entries lead, and those of the one subfolder that is read."""
    templates = folder / "additional_chat_templates"
    return [each.resolve() for each in (*folder.iterdir(), *templates.glob("*"))]


def _host_name(header: str) -> str:
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def _holds(headers: Headers, keys: Sequence[str | None]) -> bool:
    """Digests are compared, each of them, so the time tells nothing of a key or of its length."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    sent = hmac.digest(b"", given.strip().encode("latin-1"), "sha256")
    known = (hmac.digest(b"", os.fsencode(key), "sha256") for key in keys if key)
    return sum(hmac.compare_digest(sent, key) for key in known) > 0 and scheme.lower() == "bearer"


def _wrong_key(which: str) -> ApiError:
    message = f"send {which} as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
