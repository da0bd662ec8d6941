"""What the routes that generate share: their fields and submission, and OpenAI's envelope."""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic_core import from_json
from starlette.responses import Response

from playhead.errors import RequestError
from playhead.frontend.choice import Choice
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.job import Job
from playhead.frontend.limits import LogprobBudget
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Prompt
from playhead.server.apis.fields import RequestId, Wire
from playhead.server.apis.sampling import Salted, SamplingFields, for_tenant
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import (
    FEW_TOKENS,
    Json,
    OffLoop,
    encode,
    encode_smoothly,
    json_list,
)
from playhead.server.http.guard import Call
from playhead.server.service import Service

# Writes an output as an element of `choices`; in a stream, as one for each of some chunks.
WriteChoice = Callable[[Output], Iterable[Json]]


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(SamplingFields, Salted):
    """A request for a reply. A subclass gives its prompts, and writes its choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str | None = None
    lora_path: str | None = None
    rid: RequestId | None = None
    request_id: RequestId | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: int | None = None

    def prompts(self, template_defaults: Mapping[str, Any]) -> Sequence[Prompt]:
        raise NotImplementedError

    def params(self) -> SamplingParams:
        raise NotImplementedError

    def writer(self, job: Job) -> WriteChoice:
        """Returns the function that turns the job's outputs into elements of `choices`."""
        raise NotImplementedError

    @property
    def repeats_prompt(self) -> bool:
        """Whether the reply has something for each token of a prompt."""
        return False

    def reply_fields(self, job: Job, first: Output) -> Json:
        """Returns what a reply, or its first chunk, has beside `choices`."""
        return {}

    def longest_reply(self, default: int | None) -> int | None:
        if self.max_completion_tokens is not None:
            return self.max_completion_tokens
        return default if self.max_tokens is None else self.max_tokens

    def own_field(self, field: str) -> str:
        if field == "adapter":
            return "lora_path" if self.lora_path else "model"
        if field == "max_tokens" and self.max_completion_tokens is not None:
            return "max_completion_tokens"
        return super().own_field(field)


async def start_reply(
    service: Service, request: GenerationRequest, call: Call, *, default_seed: int | None = None
) -> "Reply":
    """Starts a chat's or a completion's reply."""
    stream = await submit(service, request, call, default_seed)
    id = request.rid or f"{request.id_prefix}-{call.id}"
    service.running[stream] = call.id, id
    return Reply(stream, request, id, request.model or service.names[0], service.engine.off_loop)


async def submit(
    service: Service,
    request: GenerationRequest,
    call: Call,
    default_seed: int | None,
    holds_reply: bool = False,
) -> AsyncStream:
    """Submits a request to the engine. `default_seed` is used if the request has no seed.

    A route that `holds_reply` keeps the logprobs that it has streamed.
    """
    call.id = request.rid or request.request_id or call.id

    def read() -> tuple[SamplingParams, Sequence[Prompt]]:
        return for_tenant(request.params(), call.tenant), request.prompts(service.template_defaults)

    try:
        params, prompts = await service.engine.off_loop(read) if call.is_large else read()
        if params.seed is None and default_seed is not None:
            params = replace(params, seed=default_seed)
        request.stream_options.refuse_unknown("stream_options.")
        return await service.engine.submit(
            prompts,
            params,
            request.stream,
            adapter=service.pick_adapter(request.model, request.lora_path),
            budget=LogprobBudget(len(prompts), holds_generated=holds_reply or not request.stream),
        )
    except RequestError as error:
        raise error.about(request.own_field(error.field)) from None


class Reply:
    """A running request's reply: its choices, wrapped with an id, the model and the usage."""

    def __init__(
        self,
        stream: AsyncStream,
        request: GenerationRequest,
        id: str,
        model: str,
        off_loop: OffLoop,
    ) -> None:
        self.stream = stream
        self._request = request
        self._off_loop = off_loop
        self._writer = request.writer(stream.job)
        self._begun: set[int] = set()  # The choices that have had an output.
        self._own_fields: Json | None = None  # Those of `reply_fields`, from the first output on.
        self._usage = _Usage(stream.job)
        self._envelope = {
            "id": id,
            "object": request.chunk_object if request.stream else request.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    def response(self) -> Response:
        if self._request.stream:
            return EventStreamResponse([self.stream], self._chunks())
        return WholeResponse([self.stream], self._encoded)

    async def whole(self) -> Json:
        """Waits for the reply, and returns it as a batch file stores it."""
        body: dict[str, Any] = from_json(bytes((await self._encoded()).body))
        del body["metadata"]
        return body

    async def _encoded(self) -> Response:
        """Encodes each choice as it ends, since objects take many times the room of JSON."""
        choices = await self._choices()
        head = self._head(self.stream.job.choices[0], is_last=True)
        envelope = {**head, **(self._own_fields or {})}
        before = (await encode_smoothly(envelope, self._off_loop))[:-1] + b',"choices":'
        return json_list(choices, before, b',"usage":%b}' % encode(self._usage.json()))

    def _head(self, choice: Choice, is_last: bool) -> Json:
        """Returns the envelope, with the weights that have written a choice so far."""
        fingerprint = self.stream.job.fingerprint()
        # OpenAI's clients take `metadata` for strings, so the list is there only if it says more.
        metadata = weight_fields(choice, is_last and len(choice.weight_versions) > 1)
        return {**self._envelope, "system_fingerprint": fingerprint, "metadata": metadata}

    async def _write(self, output: Output) -> Iterable[Json]:
        tokens = len(output.tokens)
        if self._own_fields is None:
            self._own_fields = self._request.reply_fields(self.stream.job, output)
        if self._request.repeats_prompt and output.choice not in self._begun:
            self._begun.add(output.choice)
            tokens += len(self.stream.job.prompts[output.choice // self.stream.job.params.n])
        if tokens > FEW_TOKENS:
            return await self._off_loop(lambda: list(self._writer(output)))
        return self._writer(output)

    async def _choices(self) -> list[bytes]:
        choices = {}
        async for output in self.stream:
            self._usage.add(output)
            [choice] = await self._write(output)  # Without a stream, an output is a whole choice.
            choices[output.choice] = await encode_smoothly(choice, self._off_loop)
        return [choices[i] for i in sorted(choices)]

    async def _chunks(self) -> AsyncIterator[Json]:
        usage, options = self._usage, self._request.stream_options
        head: Json = self._envelope
        async for output in self.stream:
            usage.add(output)
            head = self._head(self.stream.job.choices[output.choice], bool(output.finish_reason))
            for choice in await self._write(output):
                chunk = {**head, **(self._own_fields or {}), "choices": [choice]}
                self._own_fields = {}
                if options.continuous_usage_stats:
                    chunk["usage"] = usage.json()
                elif options.include_usage:
                    chunk["usage"] = None
                yield chunk
        if options.include_usage:
            yield {**head, "choices": [], "usage": usage.json()}


def weight_fields(choice: Choice, with_spans: bool) -> Json:
    """Names a choice's weights as SGLang does: the latest, and perhaps each with its tokens."""
    fields: dict[str, Any] = {"weight_version": choice.weight_version}
    if with_spans:
        fields["weight_versions"] = [
            {"version": version, "start": start, "end": end}
            for version, start, end in choice.weight_versions
        ]
    return fields


class _Usage:
    """Counts a reply's tokens as its outputs come."""

    def __init__(self, job: Job) -> None:
        self._n = job.params.n
        self._prompt = sum(map(len, job.prompts))
        self._truncated = job.truncated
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
            "prompt_tokens_details": {
                "cached_tokens": sum(self._cached.values()),
                **self._truncated,
            },
        }
