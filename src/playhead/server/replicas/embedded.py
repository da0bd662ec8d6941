"""A Ray of our own that contacts nothing off this machine. Nothing here may import Ray early."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playhead.errors import SettingsError

_STORE_BYTES = 1 << 30  # For adapters' files. More go to disk.
_KEY_VARIABLES = ("PLAYHEAD_API_KEY", "PLAYHEAD_ADMIN_API_KEY", "VLLM_API_KEY")


@contextmanager
def connect(address: str | None, cpus: int) -> Iterator[str | None]:
    """Yields the user's own home, if Ray's processes have been given another."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address:
        import ray

        _hide_command_line()
        try:
            ray.init(address, logging_level="ERROR")
        except (ConnectionError, ValueError) as error:
            raise SettingsError(f"--ray-address {address}: {error}") from error
        try:
            yield None
        finally:
            ray.shutdown()
        return

    if "ray" in sys.modules:
        raise SettingsError("Ray was imported before it could be kept to this machine")
    home = str(Path.home())
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as root:
        # Without this file it asks the clouds' metadata addresses which of them it is on.
        Path(root, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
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

            _hide_command_line()
            ray.init(
                "local",
                num_cpus=cpus,
                resources={"TPU": 0},  # Looking for one would ask a metadata address too.
                include_dashboard=False,
                object_store_memory=_STORE_BYTES,
                logging_level="ERROR",
                _temp_dir=root,
            )
        finally:
            os.environ.update(keys, HOME=home)
        try:
            yield home
        finally:
            ray.shutdown()


def _hide_command_line() -> None:
    """Ray would list it, with any key in it, for all who can see the cluster's jobs."""
    from ray._private import utils

    utils.get_entrypoint_name = lambda: "playhead serve"


def settle_in(home: str) -> None:
    """In a replica, before Serve opens its port, which it has no setting to keep to loopback."""
    from ray.serve._private import replica

    os.environ["HOME"] = home
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
