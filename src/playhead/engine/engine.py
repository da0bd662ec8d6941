"""`Engine` and `AsyncEngine`: a front end and a core in one process.

Calls from any number of threads or tasks share each step.
"""

import asyncio
import logging
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from queue import SimpleQueue
from typing import Self

from playhead.checkpoint.folder import Folder
from playhead.engine.adapters import AdapterRegistry
from playhead.engine.core import EngineCore
from playhead.frontend.dispatcher import Dispatcher, Stream
from playhead.frontend.frontend import Frontend, count_choices
from playhead.frontend.job import RequestBuilder
from playhead.frontend.outputs import AdapterInfo, Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingBuilder, PoolingJob, PoolingParams, as_texts
from playhead.frontend.prompts import Prompt, check_prompts
from playhead.frontend.text.template import Chat, Message
from playhead.messages import Report
from playhead.settings import Settings

log = logging.getLogger(__name__)

_DEFAULT_SETTINGS = Settings()
_DEFAULT_PARAMS = SamplingParams()
_DEFAULT_POOLING = PoolingParams()
_CLOSE_POLL_SECONDS = 0.1


class Engine:
    """A loaded model. A prompt is a string, a list of token ids, or a `Chat`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings = _DEFAULT_SETTINGS,
        *,
        show_progress: bool = False,
    ) -> None:
        """Loads `model`, a folder, a GGUF file or a name on the hub, and records its step."""
        self.model = os.fspath(model)
        self.settings = settings
        self.core = EngineCore(self.model, settings, show_progress)
        self.dispatcher = _local_dispatcher(self.core)
        self.summary = self.core.summary

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the whole reply to one prompt."""
        return self.generate_many([prompt], params, adapter=adapter)[0]

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the reply to a conversation, which goes through the chat template."""
        return self.generate(Chat(messages), params, adapter=adapter)

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> list[Completion]:
        """Runs prompts as a batch, and returns their replies in order."""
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

    def embed(
        self,
        texts: str | Iterable[Text],
        params: PoolingParams = _DEFAULT_POOLING,
        *,
        adapter: str | None = None,
    ) -> Floats:
        """Returns a row for each text, or one vector for one string."""
        vectors = self._pool(as_texts("input", texts), None, params, adapter)
        return vectors[0] if isinstance(texts, str) else vectors

    def score(
        self,
        query: str | Iterable[Text],
        documents: str | Iterable[Text],
        params: PoolingParams = _DEFAULT_POOLING,
        *,
        adapter: str | None = None,
    ) -> Floats:
        """Returns how well each document answers the query, or its own one of several."""
        pairs = as_texts("query", query), as_texts("documents", documents)
        return self._pool(*pairs, params, adapter)

    @property
    def adapters(self) -> Mapping[str, AdapterInfo]:
        """The adapters that are loaded now, by name."""
        return self.core.adapters

    def load_adapter(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        pinned: bool | None = None,
        load_inplace: bool = False,
    ) -> AdapterInfo:
        """Loads a PEFT folder, or one on the hub, while other requests run."""
        return self.core.registry.load(name, os.fspath(path), pinned, load_inplace)

    def unload_adapter(self, name: str) -> None:
        """Removes an adapter's name. Requests that have started end on the weights they had."""
        self.core.registry.unload(name)

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        self.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self, prompts: Iterable[Prompt], params: SamplingParams, streamed: bool, adapter: str | None
    ) -> Stream:
        """Does what `Frontend.submit` does, on the caller's thread."""
        prompts = check_prompts(prompts)
        with self.core.reserve_now(count_choices(prompts, params)):
            job = RequestBuilder(self.core, params, adapter).build(prompts)
            for handle in job.media:
                self.core.encode_media(handle, params.cache_salt)
            return Stream(job, streamed, self.dispatcher, self)

    def _pool(
        self,
        texts: list[Text],
        documents: list[Text] | None,
        params: PoolingParams,
        adapter: str | None,
    ) -> Floats:
        builder = PoolingBuilder(self.core, params, adapter)
        with self.core.reserve_now(len(documents or texts)):
            job = builder.build(texts, documents)
            stream = Stream(job, False, self.dispatcher, self)
        with stream:
            deque(stream, maxlen=0)
        return job.result()


class AsyncEngine(Frontend):
    """An `Engine` for asyncio. Cancelling a task cancels its request."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        settings: Settings = _DEFAULT_SETTINGS,
        *,
        show_progress: bool = False,
    ) -> None:
        """Loads `model`, a folder, a GGUF file or a name on the hub, and records its step."""
        self.core = EngineCore(os.fspath(model), settings, show_progress)
        super().__init__(self.core, _local_dispatcher(self.core))
        self.summary = self.core.summary

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the whole reply to one prompt."""
        completions = await self.generate_many([prompt], params, adapter=adapter)
        return completions[0]

    async def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the reply to a conversation, which goes through the chat template."""
        return await self.generate(Chat(messages), params, adapter=adapter)

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> list[Completion]:
        """Runs prompts as a batch, and returns their replies in order."""
        with await self.submit(prompts, params, streamed=False, adapter=adapter) as stream:
            return stream.job.completions([output async for output in stream])

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> AsyncIterator[Output]:
        """Yields what each step adds to the reply."""
        with await self.submit([prompt], params, adapter=adapter) as stream:
            async for output in stream:
                yield output

    async def embed(
        self,
        texts: str | Iterable[Text],
        params: PoolingParams = _DEFAULT_POOLING,
        *,
        adapter: str | None = None,
    ) -> Floats:
        """Returns a row for each text, or one vector for one string."""
        vectors = await self._pool(as_texts("input", texts), None, params, adapter)
        return vectors[0] if isinstance(texts, str) else vectors

    async def score(
        self,
        query: str | Iterable[Text],
        documents: str | Iterable[Text],
        params: PoolingParams = _DEFAULT_POOLING,
        *,
        adapter: str | None = None,
    ) -> Floats:
        """Returns how well each document answers the query, or its own one of several."""
        pairs = as_texts("query", query), as_texts("documents", documents)
        return await self._pool(*pairs, params, adapter)

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        self.core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _pool(
        self,
        texts: list[Text],
        documents: list[Text] | None,
        params: PoolingParams,
        adapter: str | None,
    ) -> Floats:
        with await self.submit_pooling(texts, documents, params, adapter=adapter) as stream:
            async for _ in stream:
                pass
        assert isinstance(stream.job, PoolingJob)
        return stream.job.result()

    # The rest is for the server that owns the engine.

    @property
    def model_folder(self) -> Folder:
        return self.core.model.spec.folder

    @property
    def adapter_table(self) -> AdapterRegistry:
        """The adapters, for a caller that brings their files or records each change."""
        return self.core.registry

    def prepare_grammars(self) -> None:
        """Does now what the first request with a grammar would make every stream wait for."""
        self.core.prepare_grammars()

    def has_stopped(self) -> bool:
        """Returns whether the step loop has ended, by `close` or by a failure."""
        return bool(self.core.loop.admission.closed)

    def has_lost_rank(self) -> bool:
        return self.core.has_lost_rank()


def _local_dispatcher(core: EngineCore) -> Dispatcher:
    """Connects a dispatcher in the core's own process. It detokenises on a thread beside the steps.

    That thread gets the GIL when the next replay starts, so text and HTTP do not delay the replay.
    Where steps do not overlap, the loop waits for a check of stop strings: a stop that was found
    late would cost a whole step.
    """
    loop = core.loop  # The thread must not keep the core, which closes when it is collected.
    reports: SimpleQueue[Report] = SimpleQueue()
    checked = threading.Semaphore(0)
    waits = not loop.overlaps_steps

    def send(report: Report) -> None:
        reports.put(report)
        # Not past a close, which that thread may itself be doing, when it collects the engine.
        while waits and report.needs_check and not loop.admission.closed:
            if checked.acquire(timeout=_CLOSE_POLL_SECONDS):
                return

    dispatcher = Dispatcher(core.connect(send))

    def receive_all() -> None:
        report = Report()
        while not report.failure:
            report = reports.get()
            try:
                dispatcher.receive(report)
            except BaseException:  # Rust's panics are not an `Exception`.
                log.exception("a step's tokens could not be made into text")
                # The loop's last report then fails the requests.
                loop.halt("making text has failed; see the log")
            if waits and report.needs_check:
                checked.release()

    threading.Thread(target=receive_all, name="playhead-text", daemon=True).start()
    return dispatcher
