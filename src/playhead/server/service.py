"""What the two completion routes have in common: running a request and wrapping its choices."""

import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass

from starlette.responses import Response

from playhead.engine.engine import AsyncEngine
from playhead.engine.job import Job
from playhead.engine.outputs import Output
from playhead.engine.params import SamplingParams
from playhead.engine.served import Prompt
from playhead.engine.streams import AsyncStream
from playhead.errors import RequestError
from playhead.server.errors import ApiError
from playhead.server.responses import Json, StreamedReply, WholeReply
from playhead.server.wire import GenerationRequest

# Writes an output as an element of `choices`; in a stream, as one for each of some chunks.
WriteChoice = Callable[[Output], Iterable[Json]]


@dataclass(frozen=True)
class Service:
    engine: AsyncEngine
    names: Sequence[str]

    def adapter_named(self, model: str | None) -> str | None:
        """The adapter that `model` picks, or None for the base model. Whole names come first."""
        if not model or model in self.names:
            return None
        after_base = (model.removeprefix(f"{base}:") for base in self.names)
        for name in (model, *after_base):
            if name in self.engine.registry:
                return name
        message = f"model {model[:200]!r} is not served here; /v1/models lists those that are"
        raise ApiError(404, message, "model", "model_not_found")

    def _pick_adapter(self, request: GenerationRequest) -> str | None:
        named, picked = self.adapter_named(request.model), request.lora_path
        if named and picked and named != picked:
            raise RequestError("lora_path", "names another adapter than model does")
        return named or picked or None

    async def respond(
        self,
        request: GenerationRequest,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        writer: Callable[[Job], WriteChoice],
    ) -> Response:
        adapter = self._pick_adapter(request)
        try:
            stream = await self.engine.submit(prompts, params, request.stream, adapter=adapter)
        except RequestError as error:
            raise type(error)(request.own_field(error.field), error.problem) from None
        envelope = {
            "id": f"{request.id_prefix}-{uuid.uuid4().hex}",
            "object": request.chunk_object if request.stream else request.whole_object,
            "created": int(time.time()),
            "model": request.model or self.names[0],
            "system_fingerprint": stream.job.digest,
        }
        write = writer(stream.job)
        if request.stream:
            return StreamedReply(stream, _chunks(stream, request, envelope, write))
        return WholeReply(stream, lambda: _whole(stream, envelope, write))


class _Usage:
    def __init__(self, job: Job) -> None:
        self._n = job.params.n
        self._prompt = sum(map(len, job.prompts))
        self._completion = 0
        self._cached: dict[int, int] = {}

    def add(self, output: Output) -> None:
        self._completion += len(output.tokens)
        if output.choice % self._n == 0:  # A prompt counts once, however many choices it has.
            self._cached[output.choice] = output.cached_tokens

    def json(self) -> Json:
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached.values())},
        }


async def _whole(stream: AsyncStream, envelope: Json, write: WriteChoice) -> Json:
    usage, choices = _Usage(stream.job), {}
    async for output in stream:
        usage.add(output)
        [choices[output.choice]] = write(output)
    return {**envelope, "choices": [choices[i] for i in sorted(choices)], "usage": usage.json()}


async def _chunks(
    stream: AsyncStream, request: GenerationRequest, envelope: Json, write: WriteChoice
) -> AsyncIterator[Json]:
    usage, options = _Usage(stream.job), request.stream_options
    async for output in stream:
        usage.add(output)
        for choice in write(output):
            chunk = {**envelope, "choices": [choice]}
            if options.include_usage:
                chunk["usage"] = usage.json() if options.continuous_usage_stats else None
            yield chunk
    if options.include_usage:
        yield {**envelope, "choices": [], "usage": usage.json()}
