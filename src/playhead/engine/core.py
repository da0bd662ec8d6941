"""The half of an engine that holds the model, and what the other half may ask of it."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Protocol

from playhead.core.adapter_cache import Version
from playhead.core.instruments import Sample
from playhead.core.loop import StepLoop
from playhead.engine.loading import load
from playhead.engine.registry import AdapterNames, Registry
from playhead.errors import EngineError
from playhead.frontend.media.encoder import Encoder
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served import ServedModel
from playhead.frontend.text.grammar import Compiler, Grammar
from playhead.frontend.text.matching import Matcher
from playhead.models.model import Media
from playhead.runtime.plan.host import read_host
from playhead.runtime.plan.machine import thread_count
from playhead.runtime.plan.plan import Plan
from playhead.settings import Settings
from playhead.step import PAGE_SIZE


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model once it has loaded, as plain data."""

    name: str
    settings: Settings
    plan: Plan
    config: Mapping[str, Any]
    media: Media | None
    part_types: tuple[str, ...]  # Those that its encoder reads.
    device: str
    backend: str


class Status(NamedTuple):
    """The step loop's health and load."""

    closed: EngineError | None  # What a request gets, once the loop has stopped.
    fault: str | None
    unfinished: int
    running: int
    waiting: int
    waiting_tokens: int
    used_tokens: int
    capacity_tokens: int


class MetricFamily(NamedTuple):
    name: str
    meaning: str
    kind: str
    samples: list[Sample]


class CoreClient(Protocol):
    """An `EngineCore`, or what stands for one in another process.

    There its matchers, versions and embeddings are handles, which can only be passed back.
    """

    @property
    def facts(self) -> ModelFacts: ...

    @property
    def served(self) -> ServedModel: ...

    @property
    def encoder(self) -> Encoder | None: ...

    @property
    def registry(self) -> AdapterNames: ...

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]: ...

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo: ...

    async def unload_adapter(self, name: str) -> None: ...

    def expecting(self, requests: int) -> AbstractAsyncContextManager[None]:
        """Keeps places in the queue while requests are prepared, or raises if it is full."""

    async def status(self) -> Status: ...

    async def metrics(self) -> list[MetricFamily]: ...

    async def flush_cache(self) -> None: ...

    # These three may block, and so are not for an event loop.

    def matchers(
        self,
        compiler: Compiler | None,
        grammar: Grammar,
        count: int,
        only_known: bool,
        salt: str | None,
    ) -> list[Matcher]:
        """Makes one for each choice, with an adapter's compiler or else the model's."""

    def for_media(self, named: Version | None) -> Version | None:
        """Adds the model's own adapter."""

    def draw_seed(self) -> int: ...


class EngineCore:
    """A loaded model with its step loop and its adapters."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        show_progress: bool = False,
        share_text: Callable[[ServedModel], None] | None = None,
    ) -> None:
        """`share_text` gets the model's text side before the weights are read."""
        host = read_host()
        self.loaded = loaded = load(model, settings, host, show_progress, share_text)
        self.served = loaded.served
        self.encoder = loaded.encoder
        self.facts = ModelFacts(
            model,
            settings,
            loaded.plan,
            loaded.configured.config.fields,
            loaded.configured.model.media,
            loaded.encoder.part_types if loaded.encoder else (),
            loaded.backend.platform.name,
            loaded.backend.name,
        )
        self._seeds = Random(settings.random_seed)
        self.loop = StepLoop(loaded, settings, thread_count(settings, host))
        self._stop = weakref.finalize(self, self.loop.stop)
        self.registry = Registry(loaded, self.loop)

    def close(self) -> None:
        self._stop()

    def has_lost_rank(self) -> bool:
        return bool(self.loaded.leader and self.loaded.leader.lost)

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        return self.registry.listed()

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        # Not on the default executor: waiting loads would take the threads that encode prompts.
        return await asyncio.get_running_loop().run_in_executor(
            self.registry.loader, self.registry.load, name, path, pinned, load_inplace
        )

    async def unload_adapter(self, name: str) -> None:
        self.registry.unload(name)

    @asynccontextmanager
    async def expecting(self, requests: int) -> AsyncIterator[None]:
        with self.loop.door.expecting(requests):
            yield

    async def status(self) -> Status:
        door, scheduler = self.loop.door, self.loop.scheduler
        cache, waiting = scheduler.cache, list(scheduler.waiting)
        return Status(
            closed=door.error() if door.closed else None,
            fault=door.fault,
            unfinished=door.unfinished,
            running=len(scheduler.running),
            waiting=len(waiting),
            waiting_tokens=sum(len(request.tokens) for request in waiting),
            used_tokens=(cache.size - cache.available) * PAGE_SIZE,
            capacity_tokens=cache.size * PAGE_SIZE,
        )

    async def metrics(self) -> list[MetricFamily]:
        return [
            MetricFamily(each.name, each.meaning, each.instrument.kind, list(each.samples()))
            for each in self.loop.metrics.registry.families
        ]

    async def flush_cache(self) -> None:
        self.loop.flush_cache()

    def matchers(
        self,
        compiler: Compiler | None,
        grammar: Grammar,
        count: int,
        only_known: bool,
        salt: str | None,
    ) -> list[Matcher]:
        shared = (compiler or self.served.compiler).compile(grammar, only_known, salt)
        return [shared.copy() for _ in range(count)]

    def for_media(self, named: Version | None) -> Version | None:
        return self.registry.for_media(named)

    def draw_seed(self) -> int:
        return self._seeds.getrandbits(64)
