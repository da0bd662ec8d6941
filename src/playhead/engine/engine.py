"""`Engine` and `AsyncEngine`. Calls from any number of threads or tasks share each step."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncIterator, Sequence
from typing import Self

from playhead.engine.job import Delivery, Job, Mailbox
from playhead.engine.loading import load
from playhead.engine.loop import StepLoop
from playhead.engine.outputs import Completion, Output
from playhead.engine.params import SamplingParams
from playhead.engine.served import Prompt
from playhead.engine.streams import AsyncStream, Stream
from playhead.errors import RequestError
from playhead.plan.host import read_host
from playhead.plan.settings import Settings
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
        self.loaded = load(self.model, settings, read_host(), show_progress)
        self.loop = StepLoop(self.loaded, settings)
        self._stop = weakref.finalize(self, self.loop.stop)

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self, prompts: Sequence[Prompt], params: SamplingParams, mailbox: Mailbox, streamed: bool
    ) -> Job:
        if isinstance(prompts, str):
            raise RequestError("prompt", "give a list of prompts, or call generate() with this one")
        self.loop.check_size(len(prompts) * params.n)
        return Job(self.loaded.served, self.loaded.plan, prompts, params, mailbox, streamed)


class Engine(_EngineBase):
    """A prompt is a string, a list of token ids, or a `Chat`."""

    def generate(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> Completion:
        return self.generate_many([prompt], params)[0]

    def chat(
        self, messages: Sequence[Message], params: SamplingParams = _DEFAULT_PARAMS
    ) -> Completion:
        return self.generate(Chat(messages), params)

    def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams = _DEFAULT_PARAMS
    ) -> list[Completion]:
        with self._submit(prompts, params, streamed=False) as stream:
            return stream.job.completions(list(stream))

    def stream(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> Stream:
        """Starts the request at once. Closing or dropping the iterator cancels it."""
        return self._submit([prompt], params, streamed=True)

    def _submit(self, prompts: Sequence[Prompt], params: SamplingParams, streamed: bool) -> Stream:
        inbox: queue.SimpleQueue[Delivery] = queue.SimpleQueue()
        return Stream(
            self._prepare(prompts, params, Mailbox(inbox.put), streamed), self.loop, self, inbox
        )


class AsyncEngine(_EngineBase):
    """The same for asyncio. Cancelling a task cancels its request."""

    async def generate(
        self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS
    ) -> Completion:
        return (await self.generate_many([prompt], params))[0]

    async def chat(
        self, messages: Sequence[Message], params: SamplingParams = _DEFAULT_PARAMS
    ) -> Completion:
        return await self.generate(Chat(messages), params)

    async def generate_many(
        self, prompts: Sequence[Prompt], params: SamplingParams = _DEFAULT_PARAMS
    ) -> list[Completion]:
        with await self.submit(prompts, params, streamed=False) as stream:
            return stream.job.completions([output async for output in stream])

    async def stream(
        self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS
    ) -> AsyncIterator[Output]:
        with await self.submit([prompt], params) as stream:
            async for output in stream:
                yield output

    async def submit(
        self, prompts: Sequence[Prompt], params: SamplingParams, streamed: bool = True
    ) -> AsyncStream:
        """Raises for a bad request before any output. Close the stream, or use it in `with`."""
        inbox: asyncio.Queue[Delivery] = asyncio.Queue()
        mailbox = Mailbox(inbox.put_nowait, asyncio.get_running_loop())
        job = await asyncio.to_thread(self._prepare, prompts, params, mailbox, streamed)
        return AsyncStream(job, self.loop, self, inbox)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
