"""Ray Serve's routing, by adapter and prefix or in turn."""

from typing import Any
from weakref import WeakValueDictionary

from ray.serve.request_router import RequestRouter

from playhead.server.replicas.affinity import Affinity
from playhead.server.replicas.messages import Forwarded


class Router(RequestRouter):  # type: ignore[misc]
    def initialize_state(self, in_turn: bool = False) -> None:
        self._in_turn = in_turn
        self._turn = 0
        self._affinity = Affinity[Any]()
        # Weak, since Ray tells of no request that is cancelled before it reaches its replica.
        self._open: dict[Any, WeakValueDictionary[str, Forwarded]] = {}

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """In ranks. Ray goes on to the second if the first does not answer."""
        self._turn = (self._turn + 1) % len(candidate_replicas)
        rotated = candidate_replicas[self._turn :] + candidate_replicas[: self._turn]
        by_id = {replica.replica_id: replica for replica in rotated}
        chosen = next(iter(by_id))
        if pending_request and not self._in_turn:
            pending_request.routing_context.should_backoff = True
            [request], id = pending_request.args, pending_request.metadata.internal_request_id
            self._open = {each: self._open.get(each, WeakValueDictionary()) for each in by_id}
            for requests in self._open.values():
                requests.pop(id, None)
            chosen = self._affinity.choose(
                request.keys, {each: len(self._open[each]) for each in by_id}
            )
            self._open[chosen][id] = request
        return [[by_id.pop(chosen)], [*by_id.values()]]

    def on_request_completed(self, replica_id: Any, internal_request_id: str) -> None:
        for requests in self._open.values():
            requests.pop(internal_request_id, None)
