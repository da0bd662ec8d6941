"""`AsyncEngine`: an `Engine` for asyncio. Calls from any number of tasks share each step."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Self

from playhead.checkpoint.folder import Folder
from playhead.core.disaggregation.decode import DecodeRole
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.engine.adapters import AdapterRegistry
from playhead.engine.core import EngineCore
from playhead.engine.text_thread import local_dispatcher
from playhead.frontend.frontend import Frontend
from playhead.frontend.outputs import Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingJob, PoolingParams, as_texts
from playhead.frontend.prompts import Prompt
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.weight_commands import RenameWeights, Resume, UpdateWeights, pause_for
from playhead.settings import Settings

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
        self.core = EngineCore(os.fspath(model), settings, show_progress)
        super().__init__(self.core, local_dispatcher(self.core))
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

    @property
    def role(self) -> PrefillRole | DecodeRole | None:
        """Its side of split prefill and decode, for a caller that carries the orders."""
        return self.core.role

    def prepare_grammars(self) -> None:
        """Does now what the first request with a grammar would make every stream wait for."""
        self.core.prepare_grammars()

    def has_stopped(self) -> bool:
        """Returns whether the step loop has ended, by `close` or by a failure."""
        return bool(self.core.loop.admission.closed)

    def has_lost_rank(self) -> bool:
        return self.core.has_lost_rank()
