"""Ray still has what `ray_internals.py` replaces or feeds. These tests start no Ray.

A patch of a name that Ray no longer calls would do nothing, and say nothing. `test_replicas.py`
checks each effect on a running cluster.
"""

import inspect
import tomllib
from pathlib import Path
from unittest.mock import Mock

import ray
from packaging.requirements import Requirement
from ray._common.usage import usage_lib
from ray._private import utils
from ray.serve._private import replica

from playhead.server.replicas import ray_internals


def test_the_ray_that_is_tested_is_the_one_that_the_extra_allows(request):
    project = tomllib.loads((request.config.rootpath / "pyproject.toml").read_text())["project"]
    [allowed] = map(Requirement, project["optional-dependencies"]["ray"])
    assert ray.__version__ in allowed.specifier
    assert "<" in {bound.operator for bound in allowed.specifier}


def test_ray_takes_a_jobs_command_line_from_the_function_that_is_replaced(monkeypatch):
    monkeypatch.setattr(utils, "get_entrypoint_name", utils.get_entrypoint_name)  # To restore it.
    assert "pytest" in utils.get_entrypoint_name()
    ray_internals.hide_command_line()
    assert utils.get_entrypoint_name() == "playhead serve"
    assert "entrypoint=ray._private.utils.get_entrypoint_name()" in inspect.getsource(ray.init)


def test_a_replica_opens_its_port_through_the_function_that_is_replaced(monkeypatch):
    monkeypatch.setattr(replica, "add_port_to_grpc_server", replica.add_port_to_grpc_server)
    ray_internals.keep_replica_on_loopback()
    server = Mock()
    replica.add_port_to_grpc_server(server, "[::]:0")
    server.add_insecure_port.assert_called_once_with("127.0.0.1:0")
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(replica)


def test_ray_looks_for_a_cluster_config_under_the_name_that_is_written(tmp_path):
    ray_internals.prevent_cloud_lookup(tmp_path)
    [written] = tmp_path.iterdir()
    caller = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    assert f'"~/{written.name}"' in caller.read_text()
    reader = inspect.getsource(usage_lib.get_cluster_config_to_report)
    with_file, without_file = reader.split("except FileNotFoundError")
    assert ("metadata" in with_file, "metadata" in without_file) == (False, True)
