"""Reads who may call the server from its flags and its environment."""

import argparse
import json
import os
import re
import socket

from playhead.cli.launch_adapters import read_lora_root
from playhead.errors import SettingsError
from playhead.server.http.access import Access
from playhead.server.http.hosts import as_address, host_name, host_pattern, is_loopback, web_origin


def read_access(args: argparse.Namespace, address: str) -> Access:
    """Makes the access policy of a server that is bound to `address`."""
    keys, admin = _read_keys(args)
    if args.require_api_key and not keys and args.api_key_file is None:
        raise SettingsError("--require-api-key: set PLAYHEAD_API_KEY, or give --api-key-file")
    root = read_lora_root(args)
    own_names = [] if as_address(args.host) else [args.host]
    if not is_loopback(address):
        own_names.append(socket.gethostname())
    methods = _listed("--allowed-methods", args.allowed_methods)
    return Access(
        api_keys=keys,
        admin_key=admin,
        share_cache=args.share_cache_across_keys,
        on_loopback=is_loopback(address),
        own_names=tuple(filter(None, map(host_name, own_names))),
        allowed_hosts=tuple(map(_host, _listed("--allowed-hosts", args.allowed_hosts))),
        lora_root=root,
        shows_schema=not args.disable_fastapi_docs,
        origins=[*map(_origin, _listed("--allowed-origins", args.allowed_origins))],
        page_methods=tuple(method.upper() for method in methods),
        page_headers=_listed("--allowed-headers", args.allowed_headers),
        page_credentials=args.allow_credentials,
    )


def _read_keys(args: argparse.Namespace) -> tuple[list[str], str | None]:
    """Returns the API keys and the admin key, from their flags or else from the environment."""
    keys = args.api_key
    if keys is None:
        # vLLM's variable too, or a server that it guarded would start open.
        key = os.environ.get("PLAYHEAD_API_KEY", os.environ.get("VLLM_API_KEY"))
        keys = [] if key is None else [key]
    keys = [key.strip() for key in keys]
    admin = args.admin_api_key
    if admin is None:
        admin = os.environ.get("PLAYHEAD_ADMIN_API_KEY")
    if admin is not None:
        admin = admin.strip()
    if "" in keys or admin == "":
        raise SettingsError("a key is empty, in a flag or in the environment; give one, or none")
    return keys, admin


def _listed(flag: str, words: list[str]) -> tuple[str, ...]:
    """Reads values in separate words, between commas, or in one JSON list as vLLM takes them."""
    text = " ".join(words)
    if not re.match(r"""\[\s*["'\]]""", text):  # [::1] is an address.
        return tuple(text.replace(",", " ").split())
    try:
        return tuple(map(str, json.loads(text)))
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{flag}: not valid JSON: {error}") from error


def _host(text: str) -> str:
    if not (pattern := host_pattern(text)):
        raise SettingsError(f"--allowed-hosts {text}: give a name, a .domain or *, with no scheme")
    return pattern


def _origin(text: str) -> str:
    try:
        return text if text in ("*", "null") else web_origin(text)
    except ValueError as error:
        raise SettingsError(f"--allowed-origins {text}: {error}") from error
