"""The router that Ray Serve asks for each request's replica."""

from typing import Any
from weakref import WeakValueDictionary

from ray.serve.request_router import RequestRouter

from playhead.server.replicas.affinity import Affinity


class Router(RequestRouter):  # type: ignore[misc]
    """Routes by adapter and prompt prefix, or round robin."""

    def initialize_state(self, round_robin: bool = False) -> None:
        self._round_robin = round_robin
        self._turn = 0
        self._affinity = Affinity[Any]()
        # Weak, since Ray tells of no request that is cancelled before it reaches its replica.
        self._open: dict[Any, WeakValueDictionary[str, object]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """Returns the chosen replica, then the others, which Ray tries if it does not answer."""
        self._turn = (self._turn + 1) % len(candidate_replicas)
        rotated = candidate_replicas[self._turn :] + candidate_replicas[: self._turn]
        by_id = {replica.replica_id: replica for replica in rotated}
        chosen = next(iter(by_id))
        if pending_request and not self._round_robin:
            pending_request.routing_context.should_backoff = True
            [request] = pending_request.args
            id = pending_request.metadata.internal_request_id
            self._open = {each: self._open.get(each, WeakValueDictionary()) for each in by_id}
            for requests in self._open.values():
                requests.pop(id, None)
            loads = {each: len(self._open[each]) for each in by_id}
            chosen = self._affinity.choose(request.keys, loads)
            self._open[chosen][id] = request
        return [[by_id.pop(chosen)], [*by_id.values()]]

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        for requests in self._open.values():
            requests.pop(internal_request_id, None)
