"""Reads who may call the server from its flags and its environment."""

import argparse
import json
import os
from pathlib import Path

from playhead.errors import SettingsError
from playhead.server.access import Access, is_loopback


def read_access(args: argparse.Namespace, address: str) -> Access:
    # vLLM's variable too, or a server that it guarded would start open.
    found = [
        os.environ[name] for name in ("PLAYHEAD_API_KEY", "VLLM_API_KEY") if name in os.environ
    ]
    keys = found[:1] if args.api_key is None else args.api_key
    admin = args.admin_api_key
    admin = os.environ.get("PLAYHEAD_ADMIN_API_KEY") if admin is None else admin
    keys, admin = [key.strip() for key in keys], admin and admin.strip()
    if "" in (*keys, admin):
        raise SettingsError("a key is empty, in a flag or in the environment; give one, or none")
    root = Path(args.lora_root).expanduser() if args.lora_root is not None else None
    if root and not (args.lora_root and root.is_dir()):
        raise SettingsError(f"--lora-root {args.lora_root}: no such folder")
    return Access(
        api_keys=keys,
        admin_key=admin,
        on_loopback=is_loopback(address),
        lora_root=root,
        origins=_origins(args.allowed_origins or []),
    )


def _origins(given: list[str]) -> list[str]:
    """vLLM takes them as one list in JSON."""
    if not (given and given[0].startswith("[")):
        return given
    try:
        return [*map(str, json.loads(given[0]))]
    except ValueError as error:
        raise SettingsError(f"--allowed-origins: not valid JSON: {error}") from error
