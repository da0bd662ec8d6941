"""`EngineCore`: a running model, which answers front ends in this process or in others."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from random import Random
from typing import TYPE_CHECKING, NoReturn

from playhead.core.loop import Connection, StepLoop
from playhead.core.matchers import Pace
from playhead.core.tiers.disk import claim_folder
from playhead.core.tiers.tiered import choose_tiers
from playhead.engine.adapters import AdapterRegistry
from playhead.engine.disaggregation import check_role, take_role
from playhead.engine.grammars import CompilerCache, GrammarCompiler
from playhead.engine.loading import LoadedModel, load
from playhead.engine.weight_updates import WeightUpdater
from playhead.frontend.core_client import ModelInfo, OpenedMedia
from playhead.frontend.job import Job
from playhead.frontend.media.encoder import Part
from playhead.frontend.media.encoding_queue import EncodingQueue
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.served_model import ServedModel
from playhead.frontend.text.grammar import Grammar
from playhead.frontend.weight_commands import Outcome, WeightCommand
from playhead.frontend.workers import yield_point
from playhead.messages import AdapterRef, Handle, MetricFamily, Report, Status
from playhead.runtime.plan.host import give_back_free_memory, read_host
from playhead.runtime.plan.machine import thread_count
from playhead.settings import Settings

_KEPT_AFTER_RELEASE = ("info", "summary", "loop", "_stop")


class EngineCore:
    """A loaded model with its step loop and its adapters. `CoreClient` documents the calls."""

    def __init__(
        self,
        model: str,
        settings: Settings,
        show_progress: bool = False,
        share_text: Callable[[ServedModel], None] | None = None,
    ) -> None:
        """`share_text` gets the model's text side before the weights are read."""
        host = read_host()
        folder = claim_folder(settings.hicache_dir) if settings.hicache_dir else None
        check_role(settings)
        self.model = load(model, settings, host, show_progress, share_text)
        self.served_model = self.model.served_model
        self.summary = self.model.summary
        self.info = _model_info(model, settings, self.model)
        threads, tiers = thread_count(settings, host), choose_tiers(self.model, settings, folder)
        self.loop = StepLoop(self.model, self.model.leader, settings, threads, tiers)
        self._encoding = EncodingQueue(self.model.encoder) if self.model.encoder else None
        self._stop = weakref.finalize(self, _stop, self.loop, self._encoding)
        compilers = CompilerCache(self.served_model, self.model.plan.resident_adapters)
        self.compiler = compilers.base
        self.registry = AdapterRegistry(self.model, self.loop, compilers)
        self.role = take_role(self.model, self.loop, self.registry, settings)
        store = self.registry.store
        self.updater = WeightUpdater(model, self.model, self.loop, store, self._encoding)
        self._handles = self.loop.handles
        self._seeds = Random(settings.random_seed)

    def close(self) -> None:
        self._stop()

    def release(self) -> None:
        """Closes, and frees the tokenizer, grammars, encoders and adapters too.

        A server only closes, since its last replies still read those.
        """
        self.close()
        self.loop.gate.refresh_media = lambda submission: None  # It holds the encoder.
        self.__dict__ = {name: self.__dict__[name] for name in _KEPT_AFTER_RELEASE}
        give_back_free_memory()

    if not TYPE_CHECKING:  # A type checker would take any name for an attribute.

        def __getattr__(self, name: str) -> NoReturn:
            """Tells whoever needs what `release` has freed that the engine is closed."""
            if "loop" in self.__dict__ and not name.startswith("__"):
                self.check_open()
            raise AttributeError(name)

    def check_open(self) -> None:
        """Raises `EngineError` unless requests can run."""
        self.loop.admission.check_open()

    def connect(self, send: Callable[[Report], None]) -> Connection:
        """Adds a front end. The loop's thread calls `send` with each report: it must not block."""
        return Connection(self.loop, send)

    def prepare_grammars(self) -> None:
        """Does now what the first request with a grammar would make every stream wait for."""
        self.compiler.prepare()

    def has_lost_rank(self) -> bool:
        leader = self.model.leader
        return bool(leader and leader.lost)

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        return self.registry.listed()

    async def load_adapter(
        self, name: str, path: str, *, pinned: bool | None, load_inplace: bool
    ) -> AdapterInfo:
        return await asyncio.get_running_loop().run_in_executor(
            self.registry.load_threads, self.registry.load, name, path, pinned, load_inplace
        )

    async def unload_adapter(self, name: str) -> None:
        self.registry.unload(name)

    def reserve_now(self, requests: int, tenant: str = "") -> AbstractContextManager[None]:
        """The form of `reserve` for a caller that does not await."""
        return self.loop.admission.reserve(requests, tenant)

    @asynccontextmanager
    async def reserve(self, requests: int, tenant: str) -> AsyncIterator[None]:
        with self.reserve_now(requests, tenant):
            yield

    async def status(self) -> Status:
        return self.loop.status()

    async def metrics(self) -> list[MetricFamily]:
        return self.loop.metrics.registry.collect()

    async def flush_cache(self) -> None:
        if emptied := self.loop.flush_cache():
            await asyncio.wrap_future(emptied)

    async def run_command(self, command: WeightCommand) -> Outcome:
        return await asyncio.shield(asyncio.wrap_future(self.updater.submit(command)))

    def make_matchers(
        self, compiler: Handle | None, grammar: Grammar, count: int, salt: str | None
    ) -> list[Handle]:
        chosen: GrammarCompiler = self._handles[compiler] if compiler else self.compiler
        shared = chosen.compile(grammar, salt)
        handles, pace = [], Pace()
        for _ in range(count):
            yield_point()
            handles.append(self._handles.add(shared.copy(pace)))
        return handles

    def open_media(self, parts: list[Part], adapter: AdapterRef | None) -> list[OpenedMedia]:
        assert self.model.encoder
        opened = self.model.encoder.open(parts, self.registry.tower(adapter) if adapter else None)
        return [OpenedMedia(part.ids, part.uncut, self._handles.add(part)) for part in opened]

    def encode_media(self, opened: Handle, salt: str | None) -> None:
        assert self._encoding
        self._encoding.encode(self._handles[opened], salt)

    def encode_all_media(self, job: Job) -> None:
        for handle in job.media:
            self.encode_media(handle, job.params.cache_salt)

    def adapter_for_media(self, named: AdapterRef | None) -> AdapterRef | None:
        return self.registry.for_media(named)

    def draw_seed(self) -> int:
        return self._seeds.getrandbits(64)


def _stop(loop: StepLoop, encoding: EncodingQueue | None) -> None:
    if encoding:
        encoding.close()
    loop.stop()


def _model_info(name: str, settings: Settings, model: LoadedModel) -> ModelInfo:
    capacity = model.plan.layout.capacity
    return ModelInfo(
        name=name,
        settings=settings,
        config=model.spec.config.fields,
        media=model.spec.model.media,
        why_no_images=model.spec.why_no_images,
        device=model.backend.platform.name,
        backend=model.backend.name,
        context=capacity.context,
        longest_request=model.plan.longest_request,
        cache_tokens=model.plan.cache_tokens,
        max_running_requests=capacity.seats,
        max_step_tokens=capacity.tokens,
        max_step_adapters=capacity.adapters,
        pooling=model.spec.model.pooling,
        vector_width=capacity.vector_width,
        whole_texts=capacity.whole_texts,
    )
