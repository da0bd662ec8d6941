"""The responses that `/v1/responses` keeps in memory, for later requests to read and go on from.

A server has one store. Front-end processes and replicas reach it through the same four calls.
"""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

MAX_RESPONSES = 10_000
MAX_BYTES = 256 << 20

_TAG_LENGTH = 16
_BYTES_PER_ITEM = 200  # What Python adds to each.


def conversation_tag(previous_id: str | None, request_id: str) -> str:
    """Returns how a new response's id starts, which is the same through a conversation.

    By that, the router finds the replica that has the conversation in its prefix cache.
    """
    if previous_id:
        return previous_id.removeprefix("resp_")[:_TAG_LENGTH]
    return hashlib.sha256(request_id.encode()).hexdigest()[:_TAG_LENGTH]


class StoredResponse(NamedTuple):
    """A response as JSON. It holds its whole conversation, so that it outlives earlier ones."""

    body: bytes
    input: bytes  # A list of all items before its output.
    output: Mapping[str, bytes]  # Its own items, by id.

    @property
    def size(self) -> int:
        items = sum(len(item) + _BYTES_PER_ITEM for item in self.output.values())
        return len(self.body) + len(self.input) + items


class ResponseStore(Protocol):
    """Stored responses. Each is visible only to its `owner`, which is the name of an API key."""

    async def put(self, owner: str, id: str, response: StoredResponse) -> None: ...

    async def get(self, owner: str, id: str) -> StoredResponse | None: ...

    async def items(self, owner: str, ids: Sequence[str]) -> dict[str, bytes]:
        """Returns the output items that have these ids, less any that it does not hold."""

    async def delete(self, owner: str, id: str) -> bool: ...


class MemoryStore:
    """A `ResponseStore` that is bounded in count and in bytes.

    Room is taken from the owner who holds most, least recently used first, so one busy key
    cannot push out another's conversations.
    """

    def __init__(self, most_responses: int = MAX_RESPONSES, most_bytes: int = MAX_BYTES) -> None:
        self._most_responses = most_responses
        self._most_bytes = most_bytes
        self._held: dict[str, OrderedDict[str, StoredResponse]] = {}
        self._bytes = Counter[str]()
        self._response_of: dict[tuple[str, str], str] = {}  # By owner and item.

    async def put(self, owner: str, id: str, response: StoredResponse) -> None:
        held = self._held
        held.setdefault(owner, OrderedDict())[id] = response
        self._bytes[owner] += response.size
        self._response_of.update({(owner, item): id for item in response.output})
        while self._bytes.total() > self._most_bytes:
            self._evict(max(held, key=self._bytes.__getitem__))
        if sum(map(len, held.values())) > self._most_responses:
            self._evict(max(held, key=lambda each: len(held[each])))

    async def get(self, owner: str, id: str) -> StoredResponse | None:
        return self._use(owner, id)

    async def items(self, owner: str, ids: Sequence[str]) -> dict[str, bytes]:
        found = {id: self._use(owner, self._response_of.get((owner, id), "")) for id in ids}
        return {id: response.output[id] for id, response in found.items() if response}

    async def delete(self, owner: str, id: str) -> bool:
        if is_held := id in self._held.get(owner, ()):
            self._remove(owner, id)
        return is_held

    def _use(self, owner: str, id: str) -> StoredResponse | None:
        if id not in self._held.get(owner, ()):
            return None
        self._held[owner].move_to_end(id)
        return self._held[owner][id]

    def _evict(self, owner: str) -> None:
        self._remove(owner, next(iter(self._held[owner])))

    def _remove(self, owner: str, id: str) -> None:
        response = self._held[owner].pop(id)
        self._bytes[owner] -= response.size
        for item in response.output:
            del self._response_of[owner, item]
        if not self._held[owner]:
            del self._held[owner], self._bytes[owner]
