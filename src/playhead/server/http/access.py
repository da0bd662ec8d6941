"""Access control: API keys, the admin routes, allowed hosts and origins, and adapter paths."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.types import Scope

from playhead.errors import RequestError
from playhead.server.http.errors import ApiError
from playhead.server.http.hosts import as_address, host_name, is_loopback, matches
from playhead.server.http.keys import ADMIN, ANYONE, Key, KeyFile, KeyTable, digest

PROBES = ("/health", "/health_generate", "/ready", "/ping")
SCHEMA_PATH = "/openapi.json"
PAGE_PATH = "/"
_OPEN_PATHS = (*PROBES, "/metrics", PAGE_PATH)
# The starts of the headers that proxies and tunnels add.
_PROXY_HEADERS = (
    *("forwarded", "via", "x-forwarded", "x-original-", "x-real-ip", "x-client-ip"),
    *("x-cluster-client-ip", "true-client-ip", "cf-connecting-ip", "x-envoy-", "tailscale-"),
)


class Caller(NamedTuple):
    """The rights that a request's key gives it. None of it reveals the key's text."""

    tenant: str = ""  # Requests share cached prefixes only if this is equal.
    sees_names: bool = True  # Of the model and the adapters.
    key: Key = ANYONE


@dataclass(frozen=True, kw_only=True)
class Access:
    """The server's access policy, as its flags and environment set it."""

    api_keys: Sequence[str] = ()
    key_file: KeyFile | None = None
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
    def needs_key(self) -> bool:
        return bool(self.api_keys or self.key_file)

    @cached_property
    def fixed_keys(self) -> KeyTable:
        """The keys that flags and the environment give. They have no limits."""
        digests = enumerate(map(digest, self.api_keys), 1)
        table = {own: Key(f"key-{i}", fingerprint=digest(own).hex()) for i, own in digests}
        if self.admin_key:
            own = digest(self.admin_key)
            table[own] = replace(ADMIN, fingerprint=digest(own).hex())
        return table

    @property
    def admin_rule(self) -> str:
        """Says who may call the admin routes, for the summary at start and for errors."""
        routes = "the weight, pause, adapter, cache and abort routes"
        if self.admin_key:
            return f"{routes} need --admin-api-key"
        if self.needs_key or not self.on_loopback:
            return f"{routes} are closed; --admin-api-key opens them"
        return f"{routes} are open to programs on this machine"

    def admit(self, path: str, headers: Headers) -> Caller:
        """Checks the `Host` header and the API key, and returns the caller."""
        # A page that has pointed its own name at this server passes for local, but has no key.
        if self.allowed_hosts or not self.needs_key:
            for host in headers.getlist("host"):
                self._check_host(host)
        key = self._key_held(headers)
        is_known = key is not None or not self.needs_key
        if not (is_known or path in _OPEN_PATHS):
            raise _wrong_key("the server's key")
        if path == SCHEMA_PATH and not self.shows_schema:
            raise ApiError(404, "Not Found")
        key = key or ANYONE
        return Caller("" if self.share_cache else key.fingerprint or key.name, is_known, key)

    def _key_held(self, headers: Headers) -> Key | None:
        """Returns the key that a request sends in OpenAI's way, or else in Anthropic's."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        listed = self.key_file.table if self.key_file else {}
        for secret in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            sent = digest(secret.strip().encode("latin-1"))
            if secret.strip() and (key := self.fixed_keys.get(sent) or listed.get(sent)):
                return key
        return None

    def _check_host(self, header: str) -> None:
        name = host_name(header)
        # Only a name can be pointed here by a stranger, so any address that reaches us is ours.
        address = as_address(name)
        if address and (address.is_unspecified or not self.on_loopback):
            return
        if not (is_loopback(name) or matches(name, [*self.own_names, *self.allowed_hosts])):
            raise ApiError(403, f"the host {header[:100]!r} is not among --allowed-hosts")

    def check_admin(self, scope: Scope) -> None:
        """Raises `ApiError` unless the request may call an admin route."""
        headers = Headers(scope=scope)
        # The server's own page calls none of these, so no page may.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "a web page may not call this route")
        if self.admin_key:
            if self._key_held(headers) != ADMIN:
                raise _wrong_key("the server's --admin-api-key")
        elif self.needs_key or not self.on_loopback:
            raise ApiError(403, self.admin_rule)
        elif not is_loopback(host_name(headers.get("host", ""))):
            raise ApiError(403, "without --admin-api-key, call this route as localhost")
        elif _came_through_proxy(scope, headers):
            raise ApiError(403, "through a proxy or by HTTP/1.0, this route needs --admin-api-key")

    def check_form(self, headers: Headers) -> None:
        """Refuses a form from a page whose origin is not allowed: forms need no CORS preflight."""
        origin = headers.get("origin")
        if origin is not None and origin not in self.origins and "*" not in self.origins:
            raise ApiError(403, "this page's origin is not among --allowed-origins")

    def adapter_path(self, path: str) -> str:
        """Confines a path that came over HTTP to `--lora-root`, and returns the path to open."""
        return self._confined(path, "lora_path", "loading an adapter", _files)

    def model_path(self, path: str) -> str:
        """Does the same for a folder of new weights."""
        return self._confined(path, "model_path", "updating the weights", _model_files)

    def _confined(
        self, path: str, field: str, action: str, read: Callable[[Path], Iterable[Path]]
    ) -> str:
        if not self.lora_root:
            if self.on_loopback:
                return path
            raise ApiError(403, f"off loopback, {action} needs --lora-root", field)
        try:
            root = self.lora_root.resolve()
            folder = (root / path).resolve()
            if folder.is_relative_to(root) and all(
                file.is_relative_to(root) for file in read(folder)
            ):
                return str(folder)
        except (OSError, ValueError, RuntimeError):
            raise RequestError(field, "is not a folder or file under --lora-root") from None
        raise ApiError(403, f"{field}: leads out of --lora-root", field)


def _came_through_proxy(scope: Scope, headers: Headers) -> bool:
    # With its default settings, nginx adds no header, and shows only by speaking HTTP/1.0.
    if scope.get("http_version") == "1.0":
        return True
    return any(name.startswith(_PROXY_HEADERS) for name in headers)


def _files(folder: Path) -> list[Path]:
    """Resolves a folder's entries, and those of the one subfolder that is read."""
    if folder.is_file():  # A GGUF adapter.
        return []
    templates = folder / "additional_chat_templates"
    return [each.resolve() for each in (*folder.iterdir(), *templates.glob("*"))]


def _model_files(path: Path) -> Iterator[Path]:
    """Resolves all that a model's index or config could name. It enters no folder unasked."""
    if path.is_file():  # A GGUF model, whose other parts are beside it.
        yield from (each.resolve() for each in path.parent.glob("*.gguf"))
        return
    left, seen = [path], {path}
    while left:
        for entry in left.pop().iterdir():
            yield (entry := entry.resolve())
            if entry not in seen and entry.is_dir():
                seen.add(entry)
                left.append(entry)


def _wrong_key(which: str) -> ApiError:
    message = f"send {which} as 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
