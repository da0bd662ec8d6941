"""Who may call what."""

import hmac
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from playhead.errors import RequestError
from playhead.server.http.errors import ApiError
from playhead.server.http.hosts import as_address, host_name, is_loopback, matches

PROBES = ("/health", "/health_generate", "/ready", "/ping")
SCHEMA_PATH = "/openapi.json"
_OPEN_PATHS = (*PROBES, "/metrics")
# The starts of the headers that proxies and tunnels add.
_PROXY_HEADERS = (
    *("forwarded", "via", "x-forwarded", "x-original-", "x-real-ip", "x-client-ip"),
    *("x-cluster-client-ip", "true-client-ip", "cf-connecting-ip", "x-envoy-", "tailscale-"),
)


class Caller(NamedTuple):
    """What a request's key entitles it to. Nothing in it is derived from the key's text."""

    tenant: str = ""  # Requests share cached prefixes only if this is equal.
    sees_names: bool = True  # Of the model and the adapters.


@dataclass(frozen=True, kw_only=True)
class Access:
    api_keys: Sequence[str] = ()
    admin_key: str | None = None
    share_cache: bool = False
    on_loopback: bool = True
    own_names: Sequence[str] = ()  # This machine's, beside localhost.
    allowed_hosts: Sequence[str] = ()  # As `host_pattern` gives them.
    lora_root: Path | None = None
    shows_schema: bool = True
    origins: Sequence[str] = ()  # Of the web pages that may call all but the admin routes.
    page_methods: Sequence[str] = ("GET", "POST")
    page_headers: Sequence[str] = ("*",)
    page_credentials: bool = False

    @property
    def admin_rule(self) -> str:
        """For the summary at start."""
        if self.admin_key:
            return "the adapter, cache and abort routes need --admin-api-key"
        if self.api_keys or not self.on_loopback:
            return "the adapter, cache and abort routes are closed; --admin-api-key opens them"
        return "the adapter, cache and abort routes are open to programs on this machine"

    def admit(self, path: str, headers: Headers) -> Caller:
        """Checks what every route needs, and says who is calling."""
        # A page that has pointed its own name at this server passes for local, but has no key.
        if self.allowed_hosts or not self.api_keys:
            for host in headers.getlist("host"):
                self._check_host(host)
        held = _key_held(headers, [self.admin_key, *self.api_keys])
        is_known = held is not None or not self.api_keys
        if not (is_known or path in _OPEN_PATHS):
            raise _wrong_key("the server's key")
        if path == SCHEMA_PATH and not self.shows_schema:
            raise ApiError(404, "Not Found")
        return Caller("" if held is None or self.share_cache else f"key {held}", is_known)

    def _check_host(self, header: str) -> None:
        name = host_name(header)
        # Only a name can be pointed here by a stranger, so any address that reaches us is ours.
        if (address := as_address(name)) and (address.is_unspecified or not self.on_loopback):
            return
        if not (is_loopback(name) or matches(name, [*self.own_names, *self.allowed_hosts])):
            raise ApiError(403, f"the host {header[:100]!r} is not among --allowed-hosts")

    def check_admin(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        # The server has no pages, so whatever a page sends comes from another origin.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a web page may not call this route")
        if self.admin_key:
            if _key_held(headers, [self.admin_key]) is None:
                raise _wrong_key("the server's --admin-api-key")
        elif self.api_keys or not self.on_loopback:
            raise ApiError(403, self.admin_rule)
        elif not is_loopback(host_name(headers.get("host", ""))):
            raise ApiError(403, "without --admin-api-key, call this route as localhost")
        # With its default settings, nginx adds no header, and shows only by speaking HTTP/1.0.
        elif scope.get("http_version") == "1.0" or any(
            name.startswith(_PROXY_HEADERS) for name in headers
        ):
            raise ApiError(403, "through a proxy or by HTTP/1.0, this route needs --admin-api-key")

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


def _files(folder: Path) -> list[Path]:
    """Where its entries lead, and those of the one subfolder that is read."""
    templates = folder / "additional_chat_templates"
    return [each.resolve() for each in (*folder.iterdir(), *templates.glob("*"))]


def _key_held(headers: Headers, keys: Sequence[str | None]) -> int | None:
    """The index of the key that the request holds.

    Digests are compared, each of them, so the time tells nothing of a key or of its length.
    """
    scheme, _, given = headers.get("authorization", "").partition(" ")
    sent = hmac.digest(b"", given.strip().encode("latin-1"), "sha256")
    held = [
        index
        for index, key in enumerate(keys)
        if key and hmac.compare_digest(sent, hmac.digest(b"", os.fsencode(key), "sha256"))
    ]
    return held[0] if held and scheme.lower() == "bearer" else None


def _wrong_key(which: str) -> ApiError:
    message = f"send {which} as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
