"""Starts the replicas on the Ray that is connected, and stops them."""

import logging
import uuid
from collections.abc import Callable
from dataclasses import replace

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from playhead.errors import SettingsError
from playhead.server.config import ServerConfig
from playhead.server.http.routes import RouteNames
from playhead.server.replicas.adapters import SharedAdapters
from playhead.server.replicas.broadcast import Handles
from playhead.server.replicas.directory import AdapterDirectory, DirectoryLedger
from playhead.server.replicas.replica import Replica
from playhead.server.replicas.router import Router
from playhead.server.replicas.weights import SharedWeights
from playhead.server.response_store import MemoryStore

_ANY_NUMBER = 1 << 20  # Of requests in a replica: its own queue refuses the excess, at once.
_CHECK_SECONDS = 2
_PREFILL = "PrefillReplica"


class Deployment:
    """The running replicas, as one Ray Serve application, with the actors that they share."""

    def __init__(
        self, config: ServerConfig, home: str | None, resources: dict[str, int], round_robin: bool
    ) -> None:
        """Starts the replicas. `resources` are one replica's, as Ray's options for an actor."""
        self._name = f"playhead-{uuid.uuid4().hex[:8]}"
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=quiet)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_concurrency": _ANY_NUMBER, "scheduling_strategy": here}
        directory = ray.remote(AdapterDirectory).options(**options).remote()
        self._responses = ray.remote(MemoryStore).options(**options, max_restarts=-1).remote()
        self.has_failed: Callable[[], bool] = directory.outlive.remote().future().done
        deployment = serve.deployment(
            Replica,
            num_replicas=config.replicas - config.prefill_replicas,
            ray_actor_options=resources,
            max_ongoing_requests=_ANY_NUMBER,
            max_constructor_retry_count=1,
            health_check_period_s=_CHECK_SECONDS,
            graceful_shutdown_wait_loop_s=0.1,
            graceful_shutdown_timeout_s=_CHECK_SECONDS,
            logging_config=quiet,
            request_router_config=RequestRouterConfig(
                request_router_class=Router, request_router_kwargs={"round_robin": round_robin}
            ),
        )
        shared, prefill = (directory, self._responses, home), None
        if config.prefill_replicas:
            only_prefill = deployment.options(name=_PREFILL, num_replicas=config.prefill_replicas)
            prefill = only_prefill.bind(_in_role(config, "prefill"), *shared)
            config = _in_role(config, "decode")
        try:
            application = deployment.bind(config, *shared, prefill)
            serving = serve.run(application, name=self._name, route_prefix=None)
        except BaseException as error:
            self.close()
            if not isinstance(error, RuntimeError):
                raise
            cause = ray.get(directory.failure.remote()) or str(error).strip().splitlines()[-1]
            raise SettingsError(f"a replica cannot start: {cause}") from error
        self.handle = Handles(
            serving, prefill and serve.get_deployment_handle(_PREFILL, self._name)
        )
        self.adapters = SharedAdapters(self.handle, directory)
        self.weights = SharedWeights(self.handle, directory)
        self.ledger = DirectoryLedger(directory)
        self.routes: RouteNames = serving.broadcast("routes").results()[0]

    def summary(self) -> dict[str, str]:
        return dict(self.handle.serving.broadcast("summary").results()[0])

    def close(self) -> None:
        serve.delete(self._name)


def _in_role(config: ServerConfig, mode: str) -> ServerConfig:
    """Returns the config of a replica that has a role, and no port: Ray carries its blocks."""
    settings = replace(
        config.settings, disaggregation_mode=mode, disaggregation_bootstrap_port=None
    )
    return replace(config, settings=settings)
