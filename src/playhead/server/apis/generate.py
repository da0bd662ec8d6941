"""POST /generate: SGLang's native API."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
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
from playhead.server.apis.logprobs import finite
from playhead.server.apis.openai_base import weight_fields
from playhead.server.apis.sampling import Salted, SamplingFields, for_tenant
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import EventStreamResponse, WholeResponse
from playhead.server.http.encoding import (
    FEW_TOKENS,
    Json,
    OffLoop,
    encode,
    json_list,
    json_response,
    mapped,
)
from playhead.server.service import Service
from playhead.step import ScoredToken

T = TypeVar("T")
PerPrompt = Annotated[
    T | Annotated[list[T], Field(fail_fast=True)],
    described("one valid value, or a list of one for each prompt"),
]
_DEFAULT_MAX_TOKENS = 128  # As SGLang has it.
_LARGE_CHUNK = 1 << 18  # In bytes. One that is larger is skipped if the next is due already.
NO_MODEL = "unknown"  # What SGLang's router writes as `model` when its client gave none.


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
    token_ids_logprob: Annotated[
        Ids | Annotated[list[Ids | None], Field(fail_fast=True)] | None,
        described("token ids, or a list of those for each prompt"),
    ] = None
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
            if any(each.token_ids_logprob for each in requests):
                raise RequestError("token_ids_logprob", "needs return_logprob to be true")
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
        if all(isinstance(id, int) for id in self.token_ids_logprob or ()):
            listed.pop("token_ids_logprob", None)  # The same ids for every prompt.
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
        self.listed_ids = (request.return_logprob and request.token_ids_logprob) or ()

    def params(self) -> SamplingParams:
        request = self.request
        fields: GenerateParams = request.sampling_params
        tops = request.top_logprobs_num if request.return_logprob else 0
        if request.priority is not None:
            fields = fields.model_copy(update={"priority": request.priority})
        start = self.first_scored
        params = fields.sampling_params(fields.max_new_tokens, tops, start >= 0, request.salt)
        return replace(params, logprob_start_len=max(0, start), logprob_token_ids=self.listed_ids)

    async def prepare(
        self, service: Service, tenant: str, budget: LogprobBudget, share: int
    ) -> Callable[[], AsyncStream]:
        """Checks and encodes the prompt, and returns the function that starts it."""
        request = self.request
        prompt = "input_ids" if request.text is None else "text"
        model = request.model
        if model == NO_MODEL and not service.engine.has_adapter(model):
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
                "logprob_token_ids": "token_ids_logprob",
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
    router = client_router()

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
        off_loop = service.engine.off_loop
        if request.stream:
            return EventStreamResponse(streams, _chunks(rows, streams, listed, off_loop))
        return WholeResponse(streams, lambda: _whole(rows, streams, listed, off_loop))

    return router


class _ChoiceReply:
    """Collects a choice's outputs. A chunk holds all of them so far, but each is encoded once."""

    def __init__(self, row: _Row, job: Job) -> None:
        self._row = row
        self._job = job
        self._generated = 0
        self._last_id: int | None = None
        self._text = bytearray()
        self._ids = bytearray()
        self._meta: dict[str, Any] = {"id": row.id, "prompt_tokens": len(job.prompts[0])}
        self._meta |= job.truncated
        self._lists: dict[str, bytearray] = {}  # Those of `meta_info`, without their brackets.
        if row.request.return_logprob:
            start = row.first_scored
            self._add_logprobs("output", ())
            self._add_logprobs("input", (), job.prompts[0][start : start + 1] if start >= 0 else ())

    @property
    def size(self) -> int:
        return sum(map(len, [self._text, self._ids, *self._lists.values()]))

    async def add(self, output: Output, off_loop: OffLoop) -> None:
        if len(output.tokens) + len(output.prompt_scores) > FEW_TOKENS:
            await off_loop(partial(self._add, output))
        else:
            self._add(output)

    def encoded(self, index: int | None = None) -> bytes:
        pieces: list[bytes | bytearray]
        pieces = [b'{"text":"', self._text, b'","output_ids":[', self._ids, b'],"meta_info":']
        pieces.append(encode(self._meta).removesuffix(b"}"))
        for name, items in self._lists.items():
            pieces += [b',"%b":[' % name.encode(), items, b"]"]
        return b"".join([*pieces, b"}}" if index is None else b'},"index":%d}' % index])

    def _add(self, output: Output) -> None:
        self._generated += len(output.tokens)
        self._text += encode(output.text)[1:-1]
        _extend(self._ids, output.token_ids)
        if self._lists:
            self._add_logprobs("input", output.prompt_scores)
            self._add_logprobs("output", output.tokens)
        self._last_id = output.tokens[-1].id if output.tokens else self._last_id
        self._meta |= {
            "finish_reason": output.finish_reason and self._ending(output),
            "completion_tokens": self._generated,
            "cached_tokens": output.cached_tokens,
            **weight_fields(self._job.choices[output.choice], bool(output.finish_reason)),
        }
        if output.finish_reason:
            self._meta["e2e_latency"] = time.monotonic() - self._job.arrived

    def _ending(self, output: Output) -> Json:
        if output.finish_reason == "stop":
            stop = self._job.choices[output.choice].stop_string
            return {"type": "stop", "matched": stop or self._last_id}
        if output.finish_reason == "length":
            return {"type": "length", "length": self._generated}
        return {"type": "abort", "message": "Aborted"}

    def _add_logprobs(
        self, side: str, tokens: Sequence[ScoredToken], unscored: Sequence[int] = ()
    ) -> None:
        own = self._lists.setdefault(f"{side}_token_logprobs", bytearray())
        _extend(own, [self._entry(id, None) for id in unscored])
        _extend(own, mapped(lambda token: self._entry(token.id, token.logprob), tokens))
        if self._row.request.top_logprobs_num:
            tops = self._lists.setdefault(f"{side}_top_logprobs", bytearray())
            _extend(tops, [None for _ in unscored])
            _extend(tops, mapped(lambda token: [self._entry(*each) for each in token.top], tokens))
        if self._row.listed_ids:
            listed = self._lists.setdefault(f"{side}_token_ids_logprobs", bytearray())
            _extend(listed, [None for _ in unscored])
            _extend(listed, mapped(self._listed_entries, tokens))

    def _listed_entries(self, token: ScoredToken) -> object:
        return [*map(self._entry, self._row.listed_ids, token.listed)]

    def _entry(self, id: int, logprob: float | None) -> object:
        named = self._row.request.return_text_in_logprobs
        text = self._job.served_model.tokenizer.token_text(id) if named else None
        return logprob and finite(logprob), id, text


def _extend(encoded: bytearray, items: Iterable[object]) -> None:
    """Adds to the JSON of a list's items."""
    if items:
        encoded += b"," * bool(encoded) + encode(items)[1:-1]


async def _whole(
    rows: Sequence[_Row], streams: Sequence[AsyncStream], listed: bool, off_loop: OffLoop
) -> Response:
    bodies = {}
    for place, (row, stream) in enumerate(zip(rows, streams, strict=True)):
        async for output in stream:
            reply = _ChoiceReply(row, stream.job)
            await reply.add(output, off_loop)
            if not listed:
                return json_response(reply.encoded())
            bodies[place, output.choice] = reply.encoded()
    return json_list(bodies[key] for key in sorted(bodies))


async def _chunks(
    rows: Sequence[_Row], streams: Sequence[AsyncStream], indexed: bool, off_loop: OffLoop
) -> AsyncIterator[bytes]:
    replies = [
        [_ChoiceReply(row, stream.job) for _ in stream.job.choices]
        for row, stream in zip(rows, streams, strict=True)
    ]
    index = {reply: i for i, reply in enumerate(each for choices in replies for each in choices)}
    async for place, output in _merged(streams):
        reply = replies[place][output.choice]
        await reply.add(output, off_loop)
        is_behind = streams[place].unread >= len(replies[place]) and reply.size > _LARGE_CHUNK
        if output.finish_reason or not is_behind:
            yield reply.encoded(index[reply] if indexed else None)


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
