"""The engine's core, as a front-end process reaches it."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count

from playhead.checkpoint.tensors import Floats
from playhead.core.adapter_cache import Version
from playhead.core.tracker import Attachment
from playhead.engine.core import MetricFamily, ModelFacts, Status
from playhead.engine.registry import AdapterNames
from playhead.errors import EngineError
from playhead.frontend.media.encoder import Opened, Part
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served import ServedModel
from playhead.frontend.text.grammar import Compiler, Grammar, UncompiledError
from playhead.frontend.text.matching import Matcher
from playhead.messages import Control, Submission
from playhead.server.frontends.channel import Channel, ChannelClosedError
from playhead.server.frontends.session import Session
from playhead.server.http.errors import ApiError


@dataclass(frozen=True)
class RemoteEncoder:
    """An encoder that runs in the step loop's process, which has PyTorch and the device."""

    channel: Channel
    part_types: tuple[str, ...]

    def open(self, parts: list[Part]) -> list[Opened]:
        opened = self.channel.wait_for(Session.open_media, parts) if parts else []
        return [each._replace(encode=partial(self._encode, each.encode)) for each in opened]

    def _encode(self, encode: Callable[[str | None], Floats], salt: str | None) -> Floats:
        return self.channel.wait_for(Session.encode_media, encode, salt)


class RemoteCore:
    """A `CoreClient`, and a dispatcher's connection. It has its own copy of the adapters' names."""

    def __init__(self, channel: Channel, facts: ModelFacts, served: ServedModel) -> None:
        self.facts = facts
        self.served = served
        self.encoder = RemoteEncoder(channel, facts.part_types) if facts.media else None
        self.registry = AdapterNames()
        self.failure: EngineError | None = None  # From the loop's last report.
        self._channel = channel
        self._tickets = count()

    def submit(self, submission: Submission, attachments: Sequence[Attachment]) -> None:
        if self.failure:
            raise copy(self.failure)
        self._channel.tell(Session.submit, submission, attachments)

    def tell(self, control: Control) -> None:
        self._channel.tell(Session.tell, control)

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        return self.registry.listed()

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        return await self._channel.ask(Session.load_adapter, name, path, pinned, load_inplace)

    async def unload_adapter(self, name: str) -> None:
        await self._channel.ask(Session.unload_adapter, name)

    @asynccontextmanager
    async def expecting(self, requests: int) -> AsyncIterator[None]:
        ticket = next(self._tickets)
        try:
            await self._channel.ask(Session.reserve, ticket, requests)
            yield
        finally:
            self._channel.tell(Session.release, ticket)

    async def status(self) -> Status:
        patience = self.facts.settings.watchdog_timeout
        try:
            async with asyncio.timeout(patience):
                return await self._channel.ask(Session.status)
        except TimeoutError:
            problem = f"the step loop's process is silent for {patience:g} s (--watchdog-timeout)"
            raise ApiError(503, problem) from None
        except ChannelClosedError as error:
            raise ApiError(503, str(error)) from None

    async def metrics(self) -> list[MetricFamily]:
        return await self._channel.ask(Session.metrics)

    async def flush_cache(self) -> None:
        await self._channel.ask(Session.flush_cache)

    async def abort(self, ids: Set[str] | None) -> int:
        """Aborts in every front end, since any of them may have the request."""
        return await self._channel.ask(Session.abort, ids)

    def matchers(
        self,
        compiler: Compiler | None,
        grammar: Grammar,
        count: int,
        only_known: bool,
        salt: str | None,
    ) -> list[Matcher]:
        made = self._channel.wait_for(Session.matchers, compiler, grammar, count, only_known, salt)
        if made is None:
            raise UncompiledError
        return made

    def for_media(self, named: Version | None) -> Version | None:
        return self._channel.wait_for(Session.for_media, named)

    def draw_seed(self) -> int:
        """With `--random-seed` all front ends draw from one sequence, as one process would."""
        if self.facts.settings.random_seed is None:
            return random.getrandbits(64)
        return self._channel.wait_for(Session.draw_seed)
