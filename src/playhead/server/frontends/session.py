"""Answers one front-end process's calls, in the core's process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Protocol

from playhead.errors import EngineError
from playhead.frontend.core_client import OpenedMedia
from playhead.frontend.media.encoder import Part
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.weight_commands import Outcome, WeightCommand
from playhead.frontend.workers import Lane, Owner, Workers
from playhead.messages import AdapterRef, Control, Handle, MetricFamily, Report, Status, Submission
from playhead.server.http.keys import Key, Limit
from playhead.server.http.ledger import Usage
from playhead.server.http.tenancy import Tenancy
from playhead.server.response_store import ResponseStore, StoredResponse

if TYPE_CHECKING:  # A front end imports this module to name its methods, and needs no core.
    from playhead.engine.core import EngineCore


class Broadcaster(Protocol):
    """The calls that concern every front end. Each returns when they have all taken it in."""

    responses: ResponseStore

    async def load_adapter(
        self, name: str, path: str, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def autoload(self, names: Sequence[str]) -> bool: ...

    async def abort(self, ids: Set[str] | None) -> int: ...


class Session:
    """The other end of a `RemoteCore`. Its methods run on the main thread's event loop."""

    def __init__(
        self,
        core: EngineCore,
        broadcaster: Broadcaster,
        tenancy: Tenancy,
        workers: Workers,
        send: Callable[[Report], None],
    ) -> None:
        """All sessions share `workers`, which bounds the memory that their slow calls take."""
        self._core = core
        self._broadcaster = broadcaster
        self._tenancy = tenancy
        self._workers = workers
        self._connection = core.connect(send)
        self._reservations: dict[int, ExitStack] = {}

    def close(self) -> None:
        """Cancels the front end's requests, and gives up its places in the queue."""
        self._connection.close()
        for ticket in list(self._reservations):
            self.release(ticket)

    def submit(self, submission: Submission) -> None:
        with suppress(EngineError):  # The loop has stopped, and its last report fails them.
            self._connection.submit(submission)

    def tell(self, control: Control) -> None:
        self._connection.tell(control)

    async def reserve(self, ticket: int, requests: int, tenant: str) -> None:
        reservation = self._reservations[ticket] = ExitStack()
        reservation.enter_context(self._core.reserve_now(requests, tenant))

    def release(self, ticket: int) -> None:
        self._reservations.pop(ticket).close()

    async def status(self) -> Status:
        status = await self._core.status()
        fault = status.fault or self._workers.fault(self._core.info.settings.watchdog_timeout)
        return status._replace(fault=fault)

    async def metrics(self) -> list[MetricFamily]:
        return await self._core.metrics()

    async def flush_cache(self) -> None:
        await self._core.flush_cache()

    async def run_command(self, command: WeightCommand) -> Outcome:
        return await self._core.run_command(command)

    async def draw_seed(self) -> int:
        return self._core.draw_seed()

    async def load_adapter(
        self, name: str, path: str, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        return await self._broadcaster.load_adapter(name, path, pinned, load_inplace)

    async def unload_adapter(self, name: str) -> None:
        await self._broadcaster.unload_adapter(name)

    async def autoload(self, names: Sequence[str]) -> bool:
        return await self._broadcaster.autoload(names)

    async def take(self, key: Key, limit: Limit, amount: int, force: bool) -> float:
        return await self._tenancy.ledger.take(key, limit, amount, force)

    def settle(self, key: Key, held: int, usage: Mapping[str, Usage]) -> None:
        self._tenancy.ledger.settle(key, held, usage)

    def count_reply(self, route: str, status: int) -> None:
        self._tenancy.ledger.count_reply(route, status)

    async def server_metrics(self) -> list[MetricFamily]:
        return await self._tenancy.metrics()

    async def abort(self, ids: Set[str] | None) -> int:
        return await self._broadcaster.abort(ids)

    async def put_response(self, owner: str, id: str, response: StoredResponse) -> None:
        await self._broadcaster.responses.put(owner, id, response)

    async def get_response(self, owner: str, id: str) -> StoredResponse | None:
        return await self._broadcaster.responses.get(owner, id)

    async def get_items(self, owner: str, ids: Sequence[str]) -> dict[str, bytes]:
        return await self._broadcaster.responses.items(owner, ids)

    async def delete_response(self, owner: str, id: str) -> bool:
        return await self._broadcaster.responses.delete(owner, id)

    async def make_matchers(
        self, owner: Owner, compiler: Handle | None, grammar: Grammar, count: int, salt: str | None
    ) -> list[Handle]:
        work = partial(self._core.make_matchers, compiler, grammar, count, salt)
        return await self._workers.run(owner, work)

    async def open_media(
        self, owner: Owner, parts: list[Part], adapter: AdapterRef | None
    ) -> list[OpenedMedia]:
        work = partial(self._core.open_media, parts, adapter)
        return await self._workers.run(owner, work, Lane.MEDIA)

    async def encode_media(self, owner: Owner, opened: Handle, salt: str | None) -> None:
        await self._workers.run(owner, partial(self._core.encode_media, opened, salt))

    async def adapter_for_media(self, owner: Owner, named: AdapterRef | None) -> AdapterRef | None:
        work = partial(self._core.adapter_for_media, named)
        return await self._workers.run(owner, work, Lane.MEDIA)
