"""The store of responses, as a replica reaches it."""

from collections.abc import Sequence
from typing import Any, cast

from playhead.server.response_store import StoredResponse


class ActorStore:
    """A `ResponseStore` that calls the `MemoryStore` which runs as an actor beside the ingress."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    async def put(self, owner: str, id: str, response: StoredResponse) -> None:
        await self._actor.put.remote(owner, id, response)

    async def get(self, owner: str, id: str) -> StoredResponse | None:
        return cast(StoredResponse | None, await self._actor.get.remote(owner, id))

    async def items(self, owner: str, ids: Sequence[str]) -> dict[str, bytes]:
        return dict(await self._actor.items.remote(owner, ids))

    async def delete(self, owner: str, id: str) -> bool:
        return bool(await self._actor.delete.remote(owner, id))
