"""Settles the flags of split prefill and decode, in SGLang's and in vLLM's spelling."""

import argparse
import json

from playhead.core.disaggregation.order import NO_PEERS, NO_PORT
from playhead.errors import SettingsError
from playhead.runtime.parallel.handshake import has_secret
from playhead.settings import BOOTSTRAP_PORT

_FLAG = "--kv-transfer-config"
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
# vLLM's connectors between two servers. Its others keep prefixes somewhere.
_CONNECTORS = ("Nixl", "MooncakeConnector", "P2pNccl", "PyNccl", "MoRIIO")


def settle_roles(args: argparse.Namespace) -> list[str]:
    """Applies the defaults of a role. Returns a notice for whatever it still lacks."""
    notices = _kv_transfer(args)
    mode = args.disaggregation_mode
    if count := getattr(args, "prefill_replicas", 0):
        if mode or args.disaggregation_peers:
            raise SettingsError(
                "--prefill-replicas gives each replica its role and its peers; leave out "
                "--disaggregation-mode and --disaggregation-peers"
            )
        if count >= args.dp_size:
            raise SettingsError(f"--prefill-replicas {count}: --dp-size must be more, to decode")
    if mode == "decode" and not args.disaggregation_peers:
        notices.append(NO_PEERS)
    elif mode == "prefill" and not has_secret():
        args.disaggregation_bootstrap_port = None
        notices.append(NO_PORT)
    elif mode == "prefill":
        args.disaggregation_host = args.disaggregation_host or getattr(args, "host", None)
        if args.disaggregation_bootstrap_port is None:
            args.disaggregation_bootstrap_port = BOOTSTRAP_PORT
    return notices


def _kv_transfer(args: argparse.Namespace) -> list[str]:
    if not args.kv_transfer_config:
        return []
    try:
        config = dict(json.loads(args.kv_transfer_config))
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{_FLAG}: must be a JSON object") from error
    connector, role = str(config.get("kv_connector")), str(config.get("kv_role"))
    if not connector.startswith(_CONNECTORS):
        raise SettingsError(
            f"{_FLAG}: the connector {connector!r:.100} is not supported: --disaggregation-mode "
            "splits prefill from decode, and --hicache-dir keeps prefixes"
        )
    if role not in (*_ROLES, "kv_both"):
        raise SettingsError(f"{_FLAG}: kv_role must be kv_producer, kv_consumer or kv_both")
    either = args.disaggregation_mode or ("decode" if args.disaggregation_peers else "prefill")
    mode = _ROLES.get(role, either)
    if args.disaggregation_mode not in (None, mode):
        raise SettingsError(f"{_FLAG} and --disaggregation-mode give different roles; give one")
    args.disaggregation_mode = mode
    return [f"{_FLAG} is read as --disaggregation-mode {mode}; Playhead carries the blocks itself"]
