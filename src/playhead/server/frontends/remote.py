"""The engine's core, as a front-end process reaches it."""

import asyncio
import random
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from contextlib import asynccontextmanager
from copy import copy
from itertools import count

from playhead.errors import EngineError
from playhead.frontend.core_client import AdapterNames, ModelInfo, OpenedMedia
from playhead.frontend.media.encoder import Part
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.weight_commands import Outcome, WeightCommand
from playhead.frontend.workers import Lane, current_owner, in_lane
from playhead.messages import AdapterRef, Control, Handle, MetricFamily, Status, Submission
from playhead.server.frontends.channel import Channel, ChannelClosedError
from playhead.server.frontends.session import Session
from playhead.server.http.errors import ApiError
from playhead.server.http.keys import Key, Limit
from playhead.server.http.ledger import Usage
from playhead.server.response_store import StoredResponse


class RemoteStore:
    """A `ResponseStore` that calls the one in the core's process."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def put(self, owner: str, id: str, response: StoredResponse) -> None:
        await self._channel.ask(Session.put_response, owner, id, response)

    async def get(self, owner: str, id: str) -> StoredResponse | None:
        return await self._channel.ask(Session.get_response, owner, id)

    async def items(self, owner: str, ids: Sequence[str]) -> dict[str, bytes]:
        return await self._channel.ask(Session.get_items, owner, ids)

    async def delete(self, owner: str, id: str) -> bool:
        return await self._channel.ask(Session.delete_response, owner, id)


class RemoteCore:
    """A `CoreClient` and a `CoreConnection` that call a `Session`, with a copy of the registry."""

    def __init__(self, channel: Channel, info: ModelInfo, served_model: ServedModel) -> None:
        self.info = info
        self.served_model = served_model
        self.registry = AdapterNames()
        self.failure: EngineError | None = None  # From the loop's last report.
        self._channel = channel
        self._tickets = count()

    def submit(self, submission: Submission) -> None:
        if self.failure:
            raise copy(self.failure)
        self._channel.tell(Session.submit, submission)

    def tell(self, control: Control) -> None:
        self._channel.tell(Session.tell, control)

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        return await self._channel.ask(Session.load_adapter, name, path, pinned, load_inplace)

    async def unload_adapter(self, name: str) -> None:
        await self._channel.ask(Session.unload_adapter, name)

    @asynccontextmanager
    async def reserve(self, requests: int, tenant: str) -> AsyncIterator[None]:
        ticket = next(self._tickets)
        try:
            await self._channel.ask(Session.reserve, ticket, requests, tenant)
            yield
        finally:
            self._channel.tell(Session.release, ticket)

    async def status(self) -> Status:
        timeout = self.info.settings.watchdog_timeout
        try:
            async with asyncio.timeout(timeout):
                return await self._channel.ask(Session.status)
        except TimeoutError:
            problem = f"the step loop's process is silent for {timeout:g} s (--watchdog-timeout)"
            raise ApiError(503, problem) from None
        except ChannelClosedError as error:
            raise ApiError(503, str(error)) from None

    async def metrics(self) -> list[MetricFamily]:
        return await self._channel.ask(Session.metrics)

    async def flush_cache(self) -> None:
        await self._channel.ask(Session.flush_cache)

    async def run_command(self, command: WeightCommand) -> Outcome:
        return await self._channel.ask(Session.run_command, command)

    async def abort(self, ids: Set[str] | None) -> int:
        """Aborts in every front end, since any of them may have the request."""
        return await self._channel.ask(Session.abort, ids)

    async def autoload(self, names: Sequence[str]) -> bool:
        return await self._channel.ask(Session.autoload, names)

    def make_matchers(
        self, compiler: Handle | None, grammar: Grammar, count: int, salt: str | None
    ) -> list[Handle]:
        with in_lane(Lane.IDLE):  # The core's process has the lanes for grammars.
            return self._channel.wait_for(
                Session.make_matchers, current_owner(), compiler, grammar, count, salt
            )

    def open_media(self, parts: list[Part], adapter: AdapterRef | None) -> list[OpenedMedia]:
        return self._channel.wait_for(Session.open_media, current_owner(), parts, adapter)

    def encode_media(self, opened: Handle, salt: str | None) -> None:
        with in_lane(Lane.IDLE):
            self._channel.wait_for(Session.encode_media, current_owner(), opened, salt)

    def adapter_for_media(self, named: AdapterRef | None) -> AdapterRef | None:
        return self._channel.wait_for(Session.adapter_for_media, current_owner(), named)

    def draw_seed(self) -> int:
        """Returns a seed. With `--random-seed`, all front ends draw from the core's sequence."""
        if self.info.settings.random_seed is None:
            return random.getrandbits(64)
        return self._channel.wait_for(Session.draw_seed)


class RemoteLedger:
    """The `Ledger` in the core's process, which all the front ends share."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def take(self, key: Key, limit: Limit, amount: int, force: bool) -> float:
        return await self._channel.ask(Session.take, key, limit, amount, force)

    def settle(self, key: Key, held: int, usage: Mapping[str, Usage]) -> None:
        self._channel.tell(Session.settle, key, held, usage)

    def count_reply(self, route: str, status: int) -> None:
        self._channel.tell(Session.count_reply, route, status)

    async def metrics(self) -> list[MetricFamily]:
        return await self._channel.ask(Session.server_metrics)
