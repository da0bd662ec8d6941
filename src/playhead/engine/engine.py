"""`Engine` and `AsyncEngine`. Calls from any number of threads or tasks share each step."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from random import Random
from typing import Self

from playhead.engine.budget import LogprobBudget
from playhead.engine.dispatcher import local_dispatcher
from playhead.engine.job import Delivery, Job, Mailbox, Workshop
from playhead.engine.loading import load
from playhead.engine.loop import StepLoop
from playhead.engine.outputs import AdapterInfo, Completion, Output
from playhead.engine.params import SamplingParams
from playhead.engine.prompts import PromptReader
from playhead.engine.registry import Registry
from playhead.engine.rows import check_prompts
from playhead.engine.served import Prompt
from playhead.engine.streams import AsyncStream, Stream
from playhead.errors import RequestError
from playhead.plan.host import read_host
from playhead.plan.machine import thread_count
from playhead.plan.settings import Settings
from playhead.text.grammar import UncompiledError
from playhead.text.template import Chat, Message

_DEFAULT_SETTINGS = Settings()
_DEFAULT_PARAMS = SamplingParams()


class _EngineBase:
    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings = _DEFAULT_SETTINGS,
        *,
        show_progress: bool = False,
    ) -> None:
        """Loads `model`, a folder or a name on the Hugging Face hub, and records its step."""
        self.model = os.fspath(model)
        self.settings = settings
        host = read_host()
        self.loaded = load(self.model, settings, host, show_progress)
        self.loop = StepLoop(self.loaded, settings, thread_count(settings, host))
        self._stop = weakref.finalize(self, self.loop.stop)
        self.dispatcher = local_dispatcher(self.loop)
        self.registry = Registry(self.loaded, self.loop)
        plan, media = self.loaded.plan, self.loaded.configured.model.media
        self.reader = PromptReader(
            plan.layout.capacity.context, self.loaded.encoder, media.placeholder if media else None
        )
        seeds = Random(settings.random_seed)
        self._workshop = Workshop(
            self.loaded.served, plan, self.reader, seeds, self.registry.for_media
        )
        # Slow work waits for its like here, not on the threads that encode every prompt.
        self._compilers = ThreadPoolExecutor(2, "playhead-grammars")
        self._encoders = ThreadPoolExecutor(2, "playhead-media")

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        """The adapters that are loaded now, by name."""
        return self.registry.listed()

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        mailbox: Mailbox,
        streamed: bool,
        adapter: str | None,
        workshop: Workshop | None = None,
    ) -> Job:
        if not isinstance(adapter, str | None):
            raise RequestError("adapter", f"must be one name, not {type(adapter).__name__}")
        named = None if adapter is None else self.registry.find(adapter)
        return Job(workshop or self._workshop, prompts, params, mailbox, streamed, named)

    def _expecting(
        self, prompts: Sequence[Prompt], params: SamplingParams
    ) -> AbstractContextManager[None]:
        if not isinstance(params, SamplingParams):
            raise RequestError("params", f"must be one SamplingParams, not {type(params).__name__}")
        return self.loop.door.expecting(len(prompts) * params.n)


class Engine(_EngineBase):
    """A loaded model. A prompt is a string, a list of token ids, or a `Chat`."""

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        return self.generate_many([prompt], params, adapter=adapter)[0]

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        return self.generate(Chat(messages), params, adapter=adapter)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> list[Completion]:
        with self._submit(prompts, params, streamed=False, adapter=adapter) as stream:
            return stream.job.completions(list(stream))

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Stream:
        """Starts the request at once. Closing or dropping the iterator cancels it."""
        return self._submit([prompt], params, streamed=True, adapter=adapter)

    def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        pinned: bool | None = None,
        load_inplace: bool = False,
    ) -> AdapterInfo:
        """Loads a PEFT folder, or one on the hub, while other requests run."""
        return self.registry.load(name, os.fspath(path), pinned, load_inplace)

    def unload_adapter(self, name: str) -> None:
        """Returns at once. Requests that have started end on the weights that they had."""
        self.registry.unload(name)

    def _submit(
        self, prompts: Iterable[Prompt], params: SamplingParams, streamed: bool, adapter: str | None
    ) -> Stream:
        inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        prompts = check_prompts(prompts)
        with self._expecting(prompts, params):
            job = self._prepare(prompts, params, Mailbox(inbox.put), streamed, adapter)
            return Stream(job, self.dispatcher, self, inbox)


class AsyncEngine(_EngineBase):
    """An `Engine` for asyncio. Cancelling a task cancels its request."""

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        return (await self.generate_many([prompt], params, adapter=adapter))[0]

    async def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        return await self.generate(Chat(messages), params, adapter=adapter)

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> list[Completion]:
        with await self.submit(prompts, params, streamed=False, adapter=adapter) as stream:
            return stream.job.completions([output async for output in stream])

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> AsyncIterator[Output]:
        with await self.submit([prompt], params, adapter=adapter) as stream:
            async for output in stream:
                yield output

    async def submit(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams,
        streamed: bool = True,
        *,
        adapter: str | None = None,
        budget: LogprobBudget | None = None,
    ) -> AsyncStream:
        """Raises for a bad request before any output. Close the stream, or use it in `with`."""
        prompts = check_prompts(prompts)
        with self._expecting(prompts, params):
            start = await self.prepare(prompts, params, streamed, adapter=adapter, budget=budget)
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
    ) -> Callable[[], AsyncStream]:
        """Checks and encodes a request, and returns a function that starts it.

        The caller keeps the request's places in the queue meanwhile, with `Door.expecting`.
        """
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        given = prompts, params, Mailbox(inbox.put_nowait, loop), streamed, adapter
        workshop = replace(self._workshop, model_defaults=model_defaults, budget=budget)
        slow = self.loaded.encoder and any(map(self.reader.has_media, prompts))
        quick = replace(workshop, only_known_grammars=True)
        try:
            job = await loop.run_in_executor(
                self._encoders if slow else None, self._prepare, *given, quick
            )
        except UncompiledError:
            job = await loop.run_in_executor(self._compilers, self._prepare, *given, workshop)
        return partial(AsyncStream, job, self.dispatcher, self, inbox)

    async def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        pinned: bool | None = None,
        load_inplace: bool = False,
    ) -> AdapterInfo:
        # Not on the default executor: waiting loads would take the threads that encode prompts.
        return await asyncio.get_running_loop().run_in_executor(
            self.registry.loader, self.registry.load, name, os.fspath(path), pinned, load_inplace
        )

    async def unload_adapter(self, name: str) -> None:
        self.registry.unload(name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
