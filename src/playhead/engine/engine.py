"""`Engine` and `AsyncEngine`. Calls from any number of threads or tasks share each step."""

import asyncio
import os
import queue
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Self

from playhead.engine.core import EngineCore
from playhead.engine.dispatcher import local_dispatcher
from playhead.engine.frontend import Frontend, count_choices
from playhead.engine.streams import Stream
from playhead.frontend.job import Delivery, Mailbox
from playhead.frontend.outputs import AdapterInfo, Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.rows import check_prompts
from playhead.frontend.served import Prompt
from playhead.frontend.text.template import Chat, Message
from playhead.settings import Settings

_DEFAULT_SETTINGS = Settings()
_DEFAULT_PARAMS = SamplingParams()


class _EngineBase(Frontend):
    """A front end with a core of its own, in one process."""

    core: EngineCore

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings = _DEFAULT_SETTINGS,
        *,
        show_progress: bool = False,
    ) -> None:
        """Loads `model`, a folder or a name on the Hugging Face hub, and records its step."""
        core = EngineCore(os.fspath(model), settings, show_progress)
        super().__init__(core, local_dispatcher(core.loop))
        self.loaded = core.loaded
        self.loop = core.loop
        self.registry = core.registry

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        """The adapters that are loaded now, by name."""
        return self.registry.listed()

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        self.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
        with self.loop.door.expecting(count_choices(prompts, params)):
            job = self._make_job(prompts, params, Mailbox(inbox.put), streamed, adapter)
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

    async def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        pinned: bool | None = None,
        load_inplace: bool = False,
    ) -> AdapterInfo:
        path = os.fspath(path)
        return await self.core.load_adapter(name, path, pinned=pinned, load_inplace=load_inplace)

    async def unload_adapter(self, name: str) -> None:
        await self.core.unload_adapter(name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
