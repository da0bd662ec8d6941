"""`Engine`: a front end and a core in one process. Calls from any threads share each step."""

import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from playhead.engine.core import EngineCore
from playhead.engine.text_thread import local_dispatcher
from playhead.frontend.choosing import ChoosingBuilder, Decision, one_prompt
from playhead.frontend.dispatcher import Stream
from playhead.frontend.frontend import count_choices
from playhead.frontend.job import RequestBuilder
from playhead.frontend.labels import check_labels
from playhead.frontend.outputs import AdapterInfo, Completion
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingBuilder, PoolingParams, as_texts
from playhead.frontend.prompts import Prompt, check_prompts
from playhead.frontend.text.template import Chat, Message
from playhead.frontend.weight_commands import RenameWeights, Resume, UpdateWeights, pause_for
from playhead.settings import Settings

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
        self.core = EngineCore(self.model, settings, show_progress)
        self.dispatcher = local_dispatcher(self.core)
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
        with self.core.reserve_now(1):
            job = ChoosingBuilder(self.core, params, adapter).build_choosing(given, labels)
            for handle in job.media:
                self.core.encode_media(handle, cache_salt)
            stream = Stream(job, False, self.dispatcher, self)
        with stream:
            deque(stream, maxlen=0)
        return job.result()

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
        return self.core.updater.submit(command).result().weight_version

    def update_weight_version(self, new_version: str) -> None:
        """Gives the served weights another name, once the running requests have ended."""
        self.core.updater.submit(RenameWeights(new_version)).result()

    def pause_generation(self, mode: str = "abort", *, clear_cache: bool = True) -> None:
        """Holds new requests. The modes are abort, wait, retract, in_place and vLLM's keep."""
        self.core.updater.submit(pause_for(mode, clear_cache)).result()

    def continue_generation(self) -> None:
        """Ends a pause."""
        self.core.updater.submit(Resume()).result()

    resume_generation = continue_generation  # As vLLM names it.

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
