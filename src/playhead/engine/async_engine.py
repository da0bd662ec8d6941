"""`AsyncEngine`: an `Engine` for asyncio. Calls from any number of tasks share each step."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial
from typing import Literal, Self, TypeVar, overload

from playhead.checkpoint.folder import Folder
from playhead.core.disaggregation.decode import DecodeRole
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.engine.adapters import AdapterRegistry
from playhead.engine.batch import Batch, Rows
from playhead.engine.lifetime import OpenStreams, close_core, open_core
from playhead.engine.rows import Adapters, Choices, ChoosingRows, GenerationRows
from playhead.engine.text_thread import local_dispatcher
from playhead.errors import PlayheadError
from playhead.frontend.choosing import Decision
from playhead.frontend.frontend import Frontend
from playhead.frontend.job import RequestBuilder
from playhead.frontend.model_tokenizer import ModelTokenizer
from playhead.frontend.outputs import Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingJob, PoolingParams, as_texts
from playhead.frontend.prompts import Prompt, check_prompt
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.weight_commands import RenameWeights, Resume, UpdateWeights, pause_for
from playhead.frontend.workers import Lane, Owner
from playhead.settings import Settings

T = TypeVar("T")

_DEFAULT_SETTINGS = Settings()
_DEFAULT_PARAMS = SamplingParams()
_DEFAULT_POOLING = PoolingParams()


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
        self.core = open_core(model, settings, show_progress)
        super().__init__(self.core, local_dispatcher(self.core))
        self.summary = self.core.summary
        self._streams = OpenStreams()

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the whole reply to one prompt."""
        with await self.submit([prompt], params, False, adapter=adapter, renders=True) as stream:
            return stream.job.completions([output async for output in stream])[0]

    async def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the reply to a conversation, which goes through the chat template."""
        return await self.generate(Chat(messages), params, adapter=adapter)

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] = ...,
        *,
        adapter: Adapters = ...,
        return_exceptions: Literal[False] = ...,
        show_progress: bool | None = ...,
    ) -> list[Completion]: ...

    @overload
    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] = ...,
        *,
        adapter: Adapters = ...,
        return_exceptions: bool,
        show_progress: bool | None = ...,
    ) -> list[Completion | PlayheadError]: ...

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] = _DEFAULT_PARAMS,
        *,
        adapter: Adapters = None,
        return_exceptions: bool = False,
        show_progress: bool | None = None,
    ) -> Sequence[Completion | PlayheadError]:
        """Returns each prompt's reply, in order. `params` and `adapter` may have one for each.

        With `return_exceptions`, a row that fails has its error in place of a reply. Progress
        shows by default in a terminal or a notebook.
        """
        rows = GenerationRows(self.core, prompts, params, adapter)
        return await self._run_rows(rows, return_exceptions, show_progress)

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> AsyncIterator[Output]:
        """Yields what each step adds to the reply."""
        with self._streams.add(await self.submit([prompt], params, adapter=adapter)) as stream:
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

    @property
    def weight_version(self) -> str:
        """The name of the weights that are served now."""
        return self.core.loop.weights.version

    @property
    def is_paused(self) -> bool:
        return self.core.loop.admission.is_paused

    async def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        *,
        weight_version: str | None = None,
        abort_all_requests: bool = False,
        flush_cache: bool = True,
    ) -> str:
        """Turns to a folder's weights once the running requests have ended, and names them.

        A folder that is refused raises `ModelError`, and leaves the old weights.
        """
        path = os.fspath(model_path)
        command = UpdateWeights(path, weight_version, abort_all_requests, flush_cache)
        return (await self.run_command(command)).weight_version

    async def update_weight_version(self, new_version: str) -> None:
        """Gives the served weights another name, once the running requests have ended."""
        await self.run_command(RenameWeights(new_version))

    async def pause_generation(self, mode: str = "abort", *, clear_cache: bool = True) -> None:
        """Holds new requests. The modes are abort, wait, retract, in_place and vLLM's keep."""
        await self.run_command(pause_for(mode, clear_cache))

    async def continue_generation(self) -> None:
        """Ends a pause."""
        await self.run_command(Resume())

    resume_generation = continue_generation  # As vLLM names it.

    @overload
    async def choose_many(
        self,
        prompts: Iterable[Prompt],
        choices: Choices,
        *,
        adapter: Adapters = ...,
        return_exceptions: Literal[False] = ...,
        show_progress: bool | None = ...,
    ) -> list[Decision]: ...

    @overload
    async def choose_many(
        self,
        prompts: Iterable[Prompt],
        choices: Choices,
        *,
        adapter: Adapters = ...,
        return_exceptions: bool,
        show_progress: bool | None = ...,
    ) -> list[Decision | PlayheadError]: ...

    async def choose_many(
        self,
        prompts: Iterable[Prompt],
        choices: Choices,
        *,
        adapter: Adapters = None,
        return_exceptions: bool = False,
        show_progress: bool | None = None,
    ) -> Sequence[Decision | PlayheadError]:
        """Chooses for each prompt, as `generate_many` generates. Each may have its own labels."""
        rows = ChoosingRows(self.core, prompts, choices, adapter)
        return await self._run_rows(rows, return_exceptions, show_progress)

    async def render(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> str:
        """Returns the text that the model would read: a chat through its template, and any cut."""
        builder = RequestBuilder(self.core, params, adapter)
        return await self.off_loop(partial(builder.render, check_prompt(prompt)), adapter)

    def get_tokenizer(self, adapter: str | None = None) -> ModelTokenizer:
        """Returns the model's tokenizer and chat template, or those that an adapter uses."""
        return ModelTokenizer(self.served_model(adapter))

    @property
    def tokenizer(self) -> ModelTokenizer:
        return self.get_tokenizer()

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        close_core(self.core, self._streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _run_rows(
        self, rows: Rows[T], return_exceptions: bool, show_progress: bool | None
    ) -> list[T | PlayheadError]:
        batch = Batch(self.core, self.dispatcher, rows, return_exceptions, show_progress)
        # It mostly waits, so it takes no place from other work.
        return await self._workers.run(Owner(), batch.run, Lane.IDLE)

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

    @property
    def role(self) -> PrefillRole | DecodeRole | None:
        """Its side of split prefill and decode, for a caller that carries the orders."""
        return self.core.role

    def prepare_grammars(self) -> None:
        """Does now what the first request with a grammar would make every stream wait for."""
        self.core.prepare_grammars()

    def stop(self) -> None:
        """Fails the requests that have not ended. Unlike `close`, it keeps what routes read."""
        self.core.close()

    def has_stopped(self) -> bool:
        """Returns whether the step loop has ended, by `close` or by a failure."""
        return bool(self.core.loop.admission.closed)

    def has_lost_rank(self) -> bool:
        return self.core.has_lost_rank()
