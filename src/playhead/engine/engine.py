"""`Engine`: a front end and a core in one process. Calls from any threads share each step."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Literal, Self, TypeVar, overload

from playhead.engine.batch import Batch, Rows, RunningJobs
from playhead.engine.lifetime import OpenStreams, close_core, open_core
from playhead.engine.rows import Adapters, Choices, ChoosingRows, GenerationRows
from playhead.engine.shield import shielded
from playhead.engine.text_thread import local_dispatcher
from playhead.errors import PlayheadError
from playhead.frontend.choosing import ChoosingBuilder, ChoosingJob, Decision, one_prompt
from playhead.frontend.dispatcher import Stream
from playhead.frontend.frontend import count_choices
from playhead.frontend.job import Job, RequestBuilder
from playhead.frontend.labels import check_labels
from playhead.frontend.model_tokenizer import ModelTokenizer
from playhead.frontend.outputs import AdapterInfo, Completion, Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingBuilder, PoolingParams, as_texts
from playhead.frontend.prompts import Prompt, check_prompt, check_prompts
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.weight_commands import (
    Outcome,
    RenameWeights,
    Resume,
    UpdateWeights,
    WeightCommand,
    pause_for,
)
from playhead.frontend.workers import yield_point
from playhead.settings import Settings

T = TypeVar("T")
J = TypeVar("J", bound=Job)

_DEFAULT_SETTINGS = Settings()
_DEFAULT_PARAMS = SamplingParams()
_DEFAULT_POOLING = PoolingParams()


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
        self.core = open_core(model, settings, show_progress)
        self.dispatcher = local_dispatcher(self.core)
        self.summary = self.core.summary
        self._streams = OpenStreams()

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the whole reply to one prompt."""
        prompts = [check_prompt(prompt)]
        return self._run(
            lambda: RequestBuilder(self.core, params, adapter).build(prompts, renders=True),
            lambda job, outputs: job.completions(outputs)[0],
        )

    def chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> Completion:
        """Returns the reply to a conversation, which goes through the chat template."""
        return self.generate(Chat(messages), params, adapter=adapter)

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] = ...,
        *,
        adapter: Adapters = ...,
        return_exceptions: Literal[False] = ...,
        show_progress: bool | None = ...,
    ) -> list[Completion]: ...

    @overload
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Iterable[SamplingParams] = ...,
        *,
        adapter: Adapters = ...,
        return_exceptions: bool,
        show_progress: bool | None = ...,
    ) -> list[Completion | PlayheadError]: ...

    def generate_many(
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
        return self._run_rows(rows, return_exceptions, show_progress)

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

    def choose(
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
        given, labels = one_prompt(prompt, messages), check_labels(choices)
        return self._run(
            lambda: ChoosingBuilder(self.core, params, adapter).build_choosing(given, labels),
            lambda job, outputs: ChoosingJob.result(job),
        )

    @overload
    def choose_many(
        self,
        prompts: Iterable[Prompt],
        choices: Choices,
        *,
        adapter: Adapters = ...,
        return_exceptions: Literal[False] = ...,
        show_progress: bool | None = ...,
    ) -> list[Decision]: ...

    @overload
    def choose_many(
        self,
        prompts: Iterable[Prompt],
        choices: Choices,
        *,
        adapter: Adapters = ...,
        return_exceptions: bool,
        show_progress: bool | None = ...,
    ) -> list[Decision | PlayheadError]: ...

    def choose_many(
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
        return self._run_rows(rows, return_exceptions, show_progress)

    def render(
        self,
        prompt: Prompt,
        params: SamplingParams = _DEFAULT_PARAMS,
        *,
        adapter: str | None = None,
    ) -> str:
        """Returns the text that the model would read: a chat through its template, and any cut."""
        builder = RequestBuilder(self.core, params, adapter)
        return shielded(partial(builder.render, check_prompt(prompt)))

    def get_tokenizer(self, adapter: str | None = None) -> ModelTokenizer:
        """Returns the model's tokenizer and chat template, or those that an adapter uses."""
        owner = self.core if adapter is None else self.core.registry.find(adapter)
        return ModelTokenizer(owner.served_model)

    @property
    def tokenizer(self) -> ModelTokenizer:
        return self.get_tokenizer()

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
        load = partial(self.core.registry.load, name, os.fspath(path), pinned, load_inplace)
        return shielded(partial(load, confirm=lambda info: yield_point()))

    def unload_adapter(self, name: str) -> None:
        """Removes an adapter's name. Requests that have started end on the weights they had."""
        shielded(partial(self.core.registry.unload, name))

    @property
    def weight_version(self) -> str:
        """The name of the weights that are served now."""
        return self.core.loop.weights.version

    @property
    def is_paused(self) -> bool:
        return self.core.loop.admission.is_paused

    def update_weights_from_disk(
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
        return self._run_command(command).weight_version

    def update_weight_version(self, new_version: str) -> None:
        """Gives the served weights another name, once the running requests have ended."""
        self._run_command(RenameWeights(new_version))

    def pause_generation(self, mode: str = "abort", *, clear_cache: bool = True) -> None:
        """Holds new requests. The modes are abort, wait, retract, in_place and vLLM's keep."""
        self._run_command(pause_for(mode, clear_cache))

    def continue_generation(self) -> None:
        """Ends a pause."""
        self._run_command(Resume())

    resume_generation = continue_generation  # As vLLM names it.

    def close(self) -> None:
        """Frees the model. Requests that have not ended raise `EngineError`."""
        close_core(self.core, self._streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self, prompts: Iterable[Prompt], params: SamplingParams, streamed: bool, adapter: str | None
    ) -> Stream:
        """Does what `Frontend.submit` does, on the caller's thread."""
        checked = check_prompts(prompts)

        def start() -> Stream:
            with self.core.reserve_now(count_choices(checked, params)):
                job = RequestBuilder(self.core, params, adapter).build(checked)
                self.core.encode_all_media(job)
                return self._streams.add(Stream(job, streamed, self.dispatcher, self))

        return shielded(start)

    def _run(self, build: Callable[[], J], read: Callable[[J, list[Output]], T]) -> T:
        """Builds one job, runs it, and returns what `read` makes of its outputs."""
        running = RunningJobs(self.core, self.dispatcher)
        return shielded(partial(running.run_one, build, read))

    def _run_rows(
        self, rows: Rows[T], return_exceptions: bool, show_progress: bool | None
    ) -> list[T | PlayheadError]:
        batch = Batch(self.core, self.dispatcher, rows, return_exceptions, show_progress)
        return shielded(batch.run)

    def _run_command(self, command: WeightCommand) -> Outcome:
        return shielded(lambda: self.core.updater.submit(command).result())

    def _pool(
        self,
        texts: list[Text],
        documents: list[Text] | None,
        params: PoolingParams,
        adapter: str | None,
    ) -> Floats:
        return self._run(
            lambda: PoolingBuilder(self.core, params, adapter).build(texts, documents),
            lambda job, outputs: job.result(),
        )
