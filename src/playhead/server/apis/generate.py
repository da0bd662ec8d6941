"""POST /generate: SGLang's native API."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Any, Self, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, model_validator

from playhead.errors import RequestError
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.job import Job, new_share
from playhead.frontend.limits import LogprobBudget
from playhead.frontend.outputs import Output
from playhead.frontend.params import MAX_CHOICES, SamplingParams
from playhead.frontend.prompts import naming_row
from playhead.server.apis.fields import IdLists, Ids, RequestId, Texts, described
from playhead.server.apis.sampling import Salted, SamplingFields, for_tenant
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import Json, encode, json_list, json_response
from playhead.server.service import Service
from playhead.step import ScoredToken

T = TypeVar("T")
PerPrompt = Annotated[
    T | Annotated[list[T], Field(fail_fast=True)],
    described("one valid value, or a list of one for each prompt"),
]
_DEFAULT_MAX_TOKENS = 128  # As SGLang has it.
_NO_MODEL = "unknown"  # What SGLang's router writes as `model` when its client gave none.


class GenerateParams(SamplingFields):
    """The `sampling_params` of a request."""

    max_new_tokens: int | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _default_length(cls, fields: object, validate: Callable[[object], Self]) -> Self:
        """Applies the default length only if the field is absent: null is no limit."""
        if isinstance(fields, dict):
            fields = {"max_new_tokens": _DEFAULT_MAX_TOKENS, **fields}
        return validate(fields)

    @property
    def choices(self) -> int:
        """The number of places to reserve in the queue. A wrong `n` gets its own error later."""
        return min(max(1, self.n), MAX_CHOICES)


class GenerateRequest(Salted):
    """A request with one prompt, or with a list of them."""

    text: Annotated[str | Texts | None, described("a string or a list of strings")] = None
    input_ids: Annotated[Ids | IdLists | None, described("token ids, or a list of those")] = None
    sampling_params: GenerateParams | Annotated[list[GenerateParams], Field(fail_fast=True)] = (
        GenerateParams()
    )
    lora_path: PerPrompt[str | None] = None
    rid: PerPrompt[RequestId | None] = None
    return_logprob: PerPrompt[bool] = False
    logprob_start_len: PerPrompt[int] = -1
    top_logprobs_num: PerPrompt[int] = 0
    return_text_in_logprobs: bool = False
    priority: int | None = None
    stream: bool = False
    model: str | None = None

    @property
    def is_batch(self) -> bool:
        if isinstance(self.text, list):
            return True
        return isinstance(self.input_ids[0], list) if self.input_ids else False

    def count_choices(self) -> int:
        """Returns the number of places that the request needs in the queue."""
        count, listed = self._lists()
        given = listed.get("sampling_params") or [self.sampling_params] * count
        return sum(each.choices for each in given)

    def each(self) -> list["GenerateRequest"]:
        """Splits a batch into a request for each prompt."""
        count, listed = self._lists()
        requests = [
            self.model_copy(update={name: values[i] for name, values in listed.items()})
            for i in range(count)
        ]
        if not any(each.return_logprob for each in requests):
            for name in ("top_logprobs_num", "logprob_start_len"):
                if any(getattr(each, name) > 0 for each in requests):
                    raise RequestError(name, "needs return_logprob to be true")
        return requests

    def _lists(self) -> tuple[int, dict[str, list[Any]]]:
        """Returns the number of prompts, and the fields that have a value for each."""
        self.refuse_unknown()
        field = "input_ids" if self.text is None else "text"
        if not getattr(self, field) or (self.text and self.input_ids):
            raise RequestError("text", "give either text or input_ids")
        count = len(getattr(self, field)) if self.is_batch else 1
        listed = {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, list) and (name != "input_ids" or self.is_batch)
        }
        for name, values in listed.items():
            if len(values) != count:
                raise RequestError(name, f"has {len(values)} entries for {count} prompts")
        return count, listed


class _Row:
    """One prompt of a request, with its own value of each field that may be a list."""

    def __init__(self, request: Any, id: str) -> None:
        self.request = request
        self.id = request.rid or id
        self.first_scored = request.logprob_start_len if request.return_logprob else -1

    def params(self) -> SamplingParams:
        request = self.request
        fields: GenerateParams = request.sampling_params
        tops = request.top_logprobs_num if request.return_logprob else 0
        if request.priority is not None:
            fields = fields.model_copy(update={"priority": request.priority})
        return fields.sampling_params(
            fields.max_new_tokens, tops, self.first_scored >= 0, request.salt
        )

    async def prepare(
        self, service: Service, tenant: str, budget: LogprobBudget, share: int
    ) -> Callable[[], AsyncStream]:
        """Checks and encodes the prompt, and returns the function that starts it."""
        request = self.request
        prompt = "input_ids" if request.text is None else "text"
        model = request.model
        if model == _NO_MODEL and not service.engine.has_adapter(model):
            model = None
        try:
            return await service.engine.prepare(
                [getattr(request, prompt)],
                for_tenant(self.params(), tenant),
                request.stream,
                adapter=service.pick_adapter(model, request.lora_path),
                model_defaults=False,
                budget=budget,
                share=share,
            )
        except RequestError as error:
            names = {
                "prompt": prompt,
                "adapter": "lora_path" if request.lora_path else "model",
                "max_tokens": "max_new_tokens",
                "top_logprobs": "top_logprobs_num",
            }
            field = names.get(error.field) or request.sampling_params.own_field(error.field)
            raise error.about(field) from None


async def _start_all(service: Service, rows: Sequence[_Row], tenant: str) -> list[AsyncStream]:
    """Starts every prompt, or none if any is invalid."""
    budget = LogprobBudget(len(rows), holds_generated=True)
    starts, share = [], new_share()
    for number, row in enumerate(rows):
        with naming_row(number, len(rows)):
            starts.append(await row.prepare(service, tenant, budget, share))
    return [start() for start in starts]


def generate_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/generate")
    @router.put("/generate", include_in_schema=False)
    async def generate(request: GenerateRequest, http: Request) -> Response:
        call = http.scope["call"]
        if isinstance(request.rid, str):
            call.id = request.rid
        async with service.engine.reserve(request.count_choices()):
            rows = [
                _Row(each, f"{call.id}_{i}" if request.is_batch else call.id)
                for i, each in enumerate(request.each())
            ]
            streams = await _start_all(service, rows, call.tenant)
        for row, stream in zip(rows, streams, strict=True):
            service.running[stream] = call.id, row.id
        listed = request.is_batch or len(streams[0].job.choices) > 1
        if request.stream:
            return EventStreamResponse(streams, _chunks(rows, streams, listed))
        return WholeResponse(streams, lambda: _whole(rows, streams, listed))

    return router


class _ChoiceReply:
    """Collects a choice's outputs. Each chunk of a stream holds all of them so far."""

    def __init__(self, row: _Row, job: Job) -> None:
        self._row = row
        self._job = job
        self._text = ""
        self._tokens: list[ScoredToken] = []
        self._scores: list[ScoredToken] = []
        self._meta: dict[str, Any] = {"id": row.id, "prompt_tokens": len(job.prompts[0])}
        self._meta |= job.truncated

    def add(self, output: Output) -> None:
        self._text += output.text
        self._tokens += output.tokens
        self._scores += output.prompt_scores
        self._meta |= {
            "finish_reason": output.finish_reason and self._ending(output),
            "completion_tokens": len(self._tokens),
            "cached_tokens": output.cached_tokens,
        }
        if output.finish_reason:
            self._meta["e2e_latency"] = time.monotonic() - self._job.arrived

    def json(self) -> Json:
        meta = self._meta | (self._logprobs() if self._row.request.return_logprob else {})
        return {"text": self._text, "output_ids": [t.id for t in self._tokens], "meta_info": meta}

    def _ending(self, output: Output) -> Json:
        if output.finish_reason == "stop":
            stop = self._job.choices[output.choice].stop_string
            return {"type": "stop", "matched": stop or self._tokens[-1].id}
        if output.finish_reason == "length":
            return {"type": "length", "length": len(self._tokens)}
        return {"type": "abort", "message": "Aborted"}

    def _logprobs(self) -> dict[str, Any]:
        start, request = self._row.first_scored, self._row.request
        unscored = self._job.prompts[0][start : start + 1] if start >= 0 else []
        scores, found = self._scores[max(0, start) :], {}
        for side, first, tokens in (("input", unscored, scores), ("output", [], self._tokens)):
            pairs = [*((id, None) for id in first), *(token[:2] for token in tokens)]
            found[f"{side}_token_logprobs"] = self._entries(pairs)
            if request.top_logprobs_num:
                tops: list[Any] = [self._entries(token.top) for token in tokens]
                found[f"{side}_top_logprobs"] = [None for _ in first] + tops
        return found

    def _entries(self, pairs: Sequence[tuple[int, float | None]]) -> list[Any]:
        named = self._row.request.return_text_in_logprobs
        name = self._job.served_model.tokenizer.token_text
        return [(logprob, id, name(id) if named else None) for id, logprob in pairs]


async def _whole(rows: Sequence[_Row], streams: Sequence[AsyncStream], listed: bool) -> Response:
    """Encodes each choice as it ends, since objects take many times the room of JSON."""
    bodies = {}
    for place, (row, stream) in enumerate(zip(rows, streams, strict=True)):
        async for output in stream:
            reply = _ChoiceReply(row, stream.job)
            reply.add(output)
            if not listed:
                return json_response(reply.json())
            bodies[place, output.choice] = encode(reply.json())
    return json_list(bodies[key] for key in sorted(bodies))


async def _chunks(
    rows: Sequence[_Row], streams: Sequence[AsyncStream], indexed: bool
) -> AsyncIterator[Json]:
    replies = [
        [_ChoiceReply(row, stream.job) for _ in stream.job.choices]
        for row, stream in zip(rows, streams, strict=True)
    ]
    index = {reply: i for i, reply in enumerate(each for choices in replies for each in choices)}
    async for place, output in _merged(streams):
        reply = replies[place][output.choice]
        reply.add(output)
        yield {**reply.json(), "index": index[reply]} if indexed else reply.json()


async def _merged(streams: Sequence[AsyncStream]) -> AsyncIterator[tuple[int, Output]]:
    """Yields the streams' outputs as they come, each with its stream's index."""
    waiting = {asyncio.ensure_future(anext(each, None)): i for i, each in enumerate(streams)}
    try:
        while waiting:
            done, _ = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                place = waiting.pop(task)
                if output := task.result():
                    yield place, output
                    waiting[asyncio.ensure_future(anext(streams[place], None))] = place
    finally:
        for task in waiting:
            if not task.cancel():
                task.exception()  # Or asyncio would log that nobody has seen it.
