"""What a front end may ask of the step loop's process."""

import asyncio
from collections.abc import Callable, Sequence, Set
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from typing import NamedTuple, Protocol

from playhead.checkpoint.tensors import Floats
from playhead.core.adapter_cache import Version
from playhead.core.tracker import Attachment
from playhead.engine.core import EngineCore, MetricFamily, Status
from playhead.errors import EngineError
from playhead.frontend.media.encoder import Opened, Part
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.text.grammar import Compiler, Grammar, UncompiledError
from playhead.frontend.text.matching import Matcher
from playhead.messages import Control, Report, Submission
from playhead.server.frontends.channel import Channel


class Group(Protocol):
    """The calls that concern every front end, and return when each has taken them in."""

    async def load_adapter(
        self, name: str, path: str, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def abort(self, ids: Set[str] | None) -> int: ...


class Threads(NamedTuple):
    """All front ends share these, so their number does not multiply the memory that is needed."""

    grammars: Executor
    media: Executor


class Session:
    """One front end's share of the engine. Its methods run on the main thread's event loop."""

    def __init__(
        self,
        core: EngineCore,
        group: Group,
        threads: Threads,
        channel: Channel,
        send: Callable[[Report], None],
    ) -> None:
        self._core = core
        self._group = group
        self._threads = threads
        self._channel = channel
        self._connection = core.loop.connect(send)
        self._places: dict[int, ExitStack] = {}

    def close(self) -> None:
        """Cancels the front end's requests, and gives up its places in the queue."""
        self._connection.close()
        for ticket in list(self._places):
            self.release(ticket)

    def submit(self, submission: Submission, attachments: Sequence[Attachment]) -> None:
        with suppress(EngineError):  # The loop has stopped, and its last report fails them.
            self._connection.submit(submission, attachments)

    def tell(self, control: Control) -> None:
        self._connection.tell(control)

    async def reserve(self, ticket: int, requests: int) -> None:
        places = self._places[ticket] = ExitStack()
        places.enter_context(self._core.loop.door.expecting(requests))

    def release(self, ticket: int) -> None:
        self._places.pop(ticket).close()

    async def status(self) -> Status:
        return await self._core.status()

    async def metrics(self) -> list[MetricFamily]:
        return await self._core.metrics()

    async def flush_cache(self) -> None:
        await self._core.flush_cache()

    async def draw_seed(self) -> int:
        return self._core.draw_seed()

    async def load_adapter(
        self, name: str, path: str, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        return await self._group.load_adapter(name, path, pinned, load_inplace)

    async def unload_adapter(self, name: str) -> None:
        await self._group.unload_adapter(name)

    async def abort(self, ids: Set[str] | None) -> int:
        return await self._group.abort(ids)

    async def matchers(
        self,
        compiler: Compiler | None,
        grammar: Grammar,
        count: int,
        only_known: bool,
        salt: str | None,
    ) -> list[Matcher] | None:
        """Returns None if only a known grammar would do, and this one is new."""
        threads = None if only_known else self._threads.grammars
        try:
            matchers = await asyncio.get_running_loop().run_in_executor(
                threads, self._core.matchers, compiler, grammar, count, only_known, salt
            )
        except UncompiledError:
            return None
        return [self._channel.lend(each) for each in matchers]

    async def for_media(self, named: Version | None) -> Version | None:
        loop = asyncio.get_running_loop()
        version = await loop.run_in_executor(self._threads.media, self._core.for_media, named)
        return self._channel.lend(version, version.digest) if version else None

    async def open_media(self, parts: list[Part]) -> list[Opened]:
        assert self._core.encoder
        loop = asyncio.get_running_loop()
        opened = await loop.run_in_executor(self._threads.media, self._core.encoder.open, parts)
        return [each._replace(encode=self._channel.lend(each.encode)) for each in opened]

    async def encode_media(
        self, encode: Callable[[str | None], Floats], salt: str | None
    ) -> Floats:
        rows = await asyncio.get_running_loop().run_in_executor(self._threads.media, encode, salt)
        return self._channel.lend(rows)
