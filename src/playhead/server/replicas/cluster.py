"""Joins a Ray cluster, or starts a private one. Nothing here may import Ray early."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from playhead.errors import SettingsError
from playhead.server.replicas.ray_internals import hide_command_line, prevent_cloud_lookup

_STORE_BYTES = 1 << 30  # For adapters' files. More go to disk.
_KEY_VARIABLES = ("PLAYHEAD_API_KEY", "PLAYHEAD_ADMIN_API_KEY", "VLLM_API_KEY")


def connect(address: str | None, cpus: int) -> AbstractContextManager[str | None]:
    """Connects to the cluster at `address`, or else to a new one on this machine with `cpus`.

    The context's value is the user's own home folder, if Ray's processes have been given another.
    """
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    return _join_cluster(address) if address else _private_cluster(cpus)


@contextmanager
def _join_cluster(address: str) -> Iterator[None]:
    import ray

    hide_command_line()
    try:
        ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise SettingsError(f"--ray-address {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_cluster(cpus: int) -> Iterator[str]:
    """Runs a Ray that listens only on loopback, and contacts nothing off this machine."""
    if "ray" in sys.modules:
        raise SettingsError("Ray was imported before it could be kept to this machine")
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as root:
        prevent_cloud_lookup(Path(root))
        os.environ.pop("RAY_ADDRESS", None)
        # Only this process checks keys, so Ray's processes do not inherit them.
        keys = {name: os.environ.pop(name) for name in _KEY_VARIABLES if name in os.environ}
        os.environ.setdefault("PYTHONWARNINGS", "ignore::DeprecationWarning")  # Ray's, of itself.
        os.environ.update(
            HOME=root,
            PYTHONUSERBASE=site.getuserbase(),
            # Or it finds its own address by way of a public one, and listens there.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            # Its ports run what they are sent, so other users of the machine must be kept out.
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(),
        )
        try:
            import ray

            hide_command_line()
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},  # Looking for one would ask a metadata address.
                include_dashboard=False,
                object_store_memory=_STORE_BYTES,
                logging_level="ERROR",
                _temp_dir=root,  # Documented, for all its underscore.
            )
        finally:
            os.environ.update(keys, HOME=home)
        try:
            yield home
        finally:
            ray.shutdown()
