"""All that depends on Ray's internals. Each is a safeguard for which Ray has no setting.

`pyproject.toml` bounds Ray's version, and `tests/on_ray/test_ray_internals.py` fails if one of
these internals changes. Ray is imported late, since it reads its environment at import.
"""

from pathlib import Path


def prevent_cloud_lookup(home: Path) -> None:
    """Writes a cluster config into the home folder that Ray's processes will have.

    Without one, Ray asks the clouds' metadata addresses which of them it is on.
    """
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")


def hide_command_line() -> None:
    """Keeps this process's flags, and any key among them, out of the cluster's list of jobs."""
    from ray._private import utils

    utils.get_entrypoint_name = lambda: "playhead serve"


def keep_replica_on_loopback() -> None:
    """Binds this replica's gRPC port to loopback. Call it before Ray Serve opens that port."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(server, "127.0.0.1:0")
