"""The front end: the half of an engine that takes prompts and gives back text."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

from playhead.frontend.choosing import ChoosingBuilder, ChoosingJob, Decision, one_prompt
from playhead.frontend.core_client import AdapterEntry, CoreClient, not_loaded
from playhead.frontend.dispatcher import AsyncStream, Dispatcher
from playhead.frontend.job import Job, RequestBuilder, check_params
from playhead.frontend.labels import check_labels
from playhead.frontend.limits import LogprobBudget
from playhead.frontend.media_prompts import MediaPrompts, has_media
from playhead.frontend.outputs import AdapterInfo
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import PoolingBuilder, PoolingParams
from playhead.frontend.prompts import Prompt, check_prompts
from playhead.frontend.served_model import ServedModel
from playhead.frontend.tenant import Tenant, current_tenant
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.weight_commands import Outcome, WeightCommand
from playhead.frontend.workers import Lane, Owner, Workers, in_lane
from playhead.messages import MetricFamily, Status

T = TypeVar("T")


class Frontend:
    """Checks, encodes and starts requests. It is all that the HTTP routes know of an engine.

    It works for `current_tenant`, to which an adapter that it may not use does not exist.
    """

    def __init__(self, core: CoreClient, dispatcher: Dispatcher) -> None:
        self.info = core.info
        self.model = core.info.name
        self.settings = core.info.settings
        self.dispatcher = dispatcher
        self._core = core
        self._workers = Workers()

    async def submit(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        streamed: bool = True,
        *,
        adapter: str | None = None,
        budget: LogprobBudget | None = None,
        renders: bool = False,
    ) -> AsyncStream:
        """Starts a job, or raises for a bad one. Close the stream, or use it in `with`."""
        prompts = check_prompts(prompts)
        async with self.reserve(count_choices(prompts, params)):
            start = await self.prepare(
                prompts, params, streamed, adapter=adapter, budget=budget, renders=renders
            )
            return start()

    async def prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        streamed: bool,
        *,
        adapter: str | None,
        budget: LogprobBudget | None,
        model_defaults: bool = True,
        share: int | None = None,
        renders: bool = False,
    ) -> Callable[[], AsyncStream]:
        """Checks and encodes a job off the event loop, and returns a function that starts it.

        The caller keeps the job's places in the queue meanwhile, with `reserve`. Jobs with one
        `share` count as one when the engine is divided fairly.
        """
        tenant = self._tenant_of(adapter)

        def build() -> Job:
            is_slow = any(map(has_media, prompts))
            builder = RequestBuilder(
                self._core, params, adapter, budget, model_defaults, tenant.name
            )
            with in_lane(Lane.MEDIA) if is_slow else nullcontext():
                return builder.build(prompts, renders)

        job = await self.off_loop(build, adapter)
        job.share = share or job.share
        if hint := tenant.prefill_hint:
            job.requests = [replace(each, prefill_hint=hint) for each in job.requests]
        return await self._admit(job, streamed, tenant, adapter)

    async def _admit(
        self, job: Job, streamed: bool, tenant: Tenant, adapter: str | None
    ) -> Callable[[], AsyncStream]:
        """Holds a job to its tenant's limits and encodes its media. Returns what starts it."""
        await tenant.admit(job)
        for handle in job.media:
            encode = partial(self._core.encode_media, handle, job.params.cache_salt)
            await self.off_loop(encode, adapter)

        def start() -> AsyncStream:
            stream = AsyncStream(job, streamed, self.dispatcher, self)
            tenant.note_start(stream, adapter)
            return stream

        return start

    async def count_tokens(
        self, prompt: Prompt, params: SamplingParams, adapter: str | None
    ) -> int:
        """Returns a prompt's length, with its media. It is encoded off the event loop."""
        builder = RequestBuilder(self._core, params, adapter, tenant=self._tenant_of(adapter).name)

        def count() -> int:
            with in_lane(Lane.MEDIA) if has_media(prompt) else nullcontext():
                return builder.count_tokens(prompt)

        async with self.reserve(1):
            return await self.off_loop(count, adapter)

    def tokenize(
        self, model: ServedModel, prompt: str | Chat, most: int, special: bool
    ) -> list[int]:
        """Returns a prompt's ids, with those of its images or audio. It is for `off_loop`."""
        if not has_media(prompt):
            return model.tokenize(prompt, most, special)
        with in_lane(Lane.MEDIA):
            return MediaPrompts(self._core, model, None).encode(prompt, most)[0]

    async def off_loop(self, work: Callable[[], T], adapter: str | None = None) -> T:
        """Runs blocking work for a request, in its tenant's turn. Cancelling this stops it."""
        return await self._workers.run(Owner(current_tenant.get().name, adapter), work)

    async def submit_pooling(
        self,
        texts: Sequence[Text],
        documents: Sequence[Text] | None,
        params: PoolingParams,
        *,
        adapter: str | None = None,
    ) -> AsyncStream:
        """Starts a job that embeds the texts, or scores `documents` against them.

        Once the stream has ended, its `PoolingJob` has the result.
        """
        tenant = self._tenant_of(adapter)
        builder = PoolingBuilder(self._core, params, adapter, tenant.name)
        async with self.reserve(len(documents or texts)):
            job = await self.off_loop(partial(builder.build, texts, documents), adapter)
            await tenant.admit(job)
            stream = AsyncStream(job, False, self.dispatcher, self)
            tenant.note_start(stream, adapter)
            return stream

    async def choose(
        self,
        prompt: Prompt | None = None,
        choices: Iterable[str] = (),
        *,
        messages: Iterable[Message] | None = None,
        adapter: str | None = None,
        cache_salt: str | None = None,
        priority: int | None = None,
    ) -> Decision:
        """Returns the likeliest label after a prompt or a conversation, and each one's share."""
        params = SamplingParams(cache_salt=cache_salt, priority=priority)
        given = one_prompt(prompt, messages)
        with await self.submit_choosing(given, choices, params, adapter=adapter) as stream:
            async for _ in stream:
                pass
        assert isinstance(stream.job, ChoosingJob)
        return stream.job.result()

    async def submit_choosing(
        self, prompt: Prompt, choices: Iterable[str], params: SamplingParams, *, adapter: str | None
    ) -> AsyncStream:
        """Starts a job that scores labels. Once it has ended, its `ChoosingJob` has the result."""
        tenant, labels = self._tenant_of(adapter), check_labels(choices)
        builder = ChoosingBuilder(self._core, params, adapter, tenant=tenant.name)

        def build() -> Job:
            with in_lane(Lane.MEDIA) if has_media(prompt) else nullcontext():
                return builder.build_choosing(prompt, labels)

        async with self.reserve(1):
            start = await self._admit(await self.off_loop(build, adapter), False, tenant, adapter)
            return start()

    def _tenant_of(self, adapter: str | None) -> Tenant:
        """Returns the caller, or raises unless it may use that adapter, or the base for None."""
        tenant = current_tenant.get()
        if adapter is None:
            tenant.check_base_model()
        elif isinstance(adapter, str):  # The builder refuses anything else.
            self._find(adapter)
        return tenant

    def reserve(self, requests: int) -> AbstractAsyncContextManager[None]:
        """Keeps places in the queue while requests are prepared, or raises if it is full."""
        return self._core.reserve(requests, current_tenant.get().name)

    def served_model(self, adapter: str | None = None) -> ServedModel:
        """Returns the tokenizer, template and defaults of an adapter, or of the base model."""
        if adapter is None:
            return self._core.served_model
        return self._find(adapter).served_model

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        """The adapters that are loaded now, by name."""
        allows = current_tenant.get().allows
        return {name: info for name, info in self._core.registry.listed().items() if allows(name)}

    def has_adapter(self, name: str) -> bool:
        return name in self._core.registry and current_tenant.get().allows(name)

    def find_adapter(self, name: str) -> AdapterInfo:
        """Returns a loaded adapter's description, or raises `UnknownAdapterError`."""
        return self._find(name).info

    def _find(self, name: str) -> AdapterEntry:
        if not self.has_adapter(name):
            current_tenant.get().note_missing([name])
            raise not_loaded(name)
        return self._core.registry.find(name)

    async def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        pinned: bool | None = None,
        load_inplace: bool = False,
    ) -> AdapterInfo:
        """Loads a PEFT folder, or one on the hub, while other requests run."""
        path = os.fspath(path)
        return await self._core.load_adapter(name, path, pinned=pinned, load_inplace=load_inplace)

    async def unload_adapter(self, name: str) -> None:
        """Removes an adapter's name. Requests that have started end on the weights they had."""
        await self._core.unload_adapter(name)

    async def status(self) -> Status:
        status = await self._core.status()
        timeout = self.settings.watchdog_timeout
        fault = status.fault or self._workers.fault(timeout) or self.dispatcher.fault(timeout)
        return status._replace(fault=fault)

    async def metrics(self) -> list[MetricFamily]:
        return await self._core.metrics()

    async def flush_cache(self) -> None:
        """Empties the prefix cache, before any job that is submitted afterwards."""
        await self._core.flush_cache()

    async def run_command(self, command: WeightCommand) -> Outcome:
        """Updates the weights, or pauses or resumes."""
        return await self._core.run_command(command)


def count_choices(prompts: Sequence[Prompt], params: SamplingParams) -> int:
    """Returns how many requests a job makes, each of which takes a place in the queue."""
    check_params(params)
    return len(prompts) * params.n
