"""Embeddings as OpenAI serves them, reranking as Cohere and Jina do, and vLLM's scores."""

import base64
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field
from starlette.responses import Response

from playhead.errors import RequestError
from playhead.frontend.dispatcher import AsyncStream
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Text
from playhead.frontend.pooling import Floats, PoolingJob, PoolingParams
from playhead.frontend.workers import yield_point
from playhead.server.apis.fields import IdLists, Ids, RequestId, Texts, Wire, described
from playhead.server.apis.sampling import Salted, for_tenant
from playhead.server.http.client_routes import client_router
from playhead.server.http.delivery import WholeResponse
from playhead.server.http.encoding import Json, encode, json_list
from playhead.server.http.guard import Call
from playhead.server.service import Service

MAX_INPUTS = 2048  # As OpenAI allows.
_MOST_REPEATED = 1 << 24  # Characters of a query, which is copied for each document.
_SMALL_REPLY = 1 << 14  # In numbers. A larger one is written off the event loop.

_Inputs = Annotated[
    str | Texts | Ids | IdLists, described("a string, token ids, or a list of either")
]


class PoolingRequest(Salted):
    """A request to any of the routes. A subclass gives its texts, and writes its results."""

    id_prefix: ClassVar[str]
    listed_as: ClassVar[str] = "data"
    inert: ClassVar[dict[str, list[Any]]] = {
        "stream": [False],
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "padding": ["do_not_pad"],
        "rank_fields": [["text"]],
    }

    model: str | None = None
    lora_path: str | None = None
    rid: RequestId | None = None
    request_id: RequestId | None = None
    priority: int | None = None
    dimensions: int | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize")
    )
    prompt_name: str | None = None
    instruction: str | None = Field(None, validation_alias=AliasChoices("instruction", "instruct"))
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    max_tokens_per_doc: int | None = None

    def texts(self) -> tuple[list[Text], list[Text] | None]:
        """Returns what to embed and None, or the queries and the documents to score."""
        raise NotImplementedError

    def items(self, results: Floats) -> Iterator[Json]:
        raise NotImplementedError

    def own_field(self, field: str) -> str:
        if field == "adapter":
            return "lora_path" if self.lora_path else "model"
        return field

    def params(self, tenant: str) -> PoolingParams:
        self.refuse_unknown()
        return PoolingParams(
            dimensions=self.dimensions,
            use_activation=self.use_activation,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            max_tokens_per_doc=self.max_tokens_per_doc or None,  # vLLM's default is 0.
            priority=self.priority,
            cache_salt=for_tenant(SamplingParams(cache_salt=self.salt), tenant).cache_salt,
        )


class EmbeddingRequest(PoolingRequest):
    id_prefix = "embd"

    input: _Inputs
    encoding_format: Literal["float", "base64"] = "float"

    def texts(self) -> tuple[list[Text], None]:
        return _listed("input", self.input), None

    def items(self, results: Floats) -> Iterator[Json]:
        for index, row in enumerate(results.astype("<f4", copy=False)):
            packs = self.encoding_format == "base64"
            embedding = base64.b64encode(row.tobytes()).decode() if packs else row.tolist()
            yield {"object": "embedding", "index": index, "embedding": embedding}


class _Document(Wire):
    text: str


class RerankRequest(PoolingRequest):
    id_prefix, listed_as = "rerank", "results"

    query: str
    documents: Annotated[
        str | Annotated[list[str | _Document], Field(fail_fast=True)],
        described("a list of strings, or of objects that have a text"),
    ]
    top_n: Annotated[int, Field(ge=0)] = 0  # 0 for all.
    return_documents: bool = True

    def texts(self) -> tuple[list[Text], list[Text]]:
        listed = [self.documents] if isinstance(self.documents, str) else self.documents
        texts = [each if isinstance(each, str) else each.text for each in listed]
        return [self.query], _listed("documents", texts)

    def items(self, results: Floats) -> Iterator[Json]:
        _, documents = self.texts()
        for index in np.argsort(-results, kind="stable")[: self.top_n or None].tolist():
            shown = {"document": {"text": documents[index]}} if self.return_documents else {}
            yield {"index": index, "relevance_score": float(results[index]), **shown}


class ScoreRequest(PoolingRequest):
    id_prefix = "score"

    queries: _Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1", "query"))
    documents: _Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )

    def texts(self) -> tuple[list[Text], list[Text]]:
        return _listed("queries", self.queries), _listed("documents", self.documents)

    def items(self, results: Floats) -> Iterator[Json]:
        for index, score in enumerate(results.tolist()):
            yield {"object": "score", "index": index, "score": score}

    def own_field(self, field: str) -> str:
        return "queries" if field == "query" else super().own_field(field)


def pooling_routes(service: Service) -> APIRouter:
    router = client_router()

    async def respond(request: PoolingRequest, http: Request) -> Response:
        reply = await start_pooling(service, request, http.scope["call"])
        return WholeResponse([reply.stream], reply.encoded)

    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingRequest, http: Request) -> Response:
        return await respond(request, http)

    @router.post("/rerank", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/v1/rerank")
    async def rerank(request: RerankRequest, http: Request) -> Response:
        return await respond(request, http)

    @router.post("/score", include_in_schema=False)
    @router.post("/v1/score")
    async def score(request: ScoreRequest, http: Request) -> Response:
        return await respond(request, http)

    return router


async def start_pooling(service: Service, request: PoolingRequest, call: Call) -> "PoolingReply":
    """Submits a request to the engine."""
    call.id = request.rid or request.request_id or call.id
    try:
        params = request.params(call.tenant)
        adapter = service.pick_adapter(request.model, request.lora_path)
        texts, documents = request.texts()
        if documents and len(texts) == 1 and len(texts[0]) * len(documents) > _MOST_REPEATED:
            problem = f"its length times the documents is over {_MOST_REPEATED:,}; send fewer"
            raise RequestError("query", problem)
        stream = await service.engine.submit_pooling(texts, documents, params, adapter=adapter)
    except RequestError as error:
        raise error.about(request.own_field(error.field)) from None
    id = request.rid or f"{request.id_prefix}-{call.id}"
    service.running[stream] = call.id, id
    return PoolingReply(service, stream, request, id)


class PoolingReply:
    """A running request's reply: its results, wrapped with an id, the model and the usage."""

    def __init__(
        self, service: Service, stream: AsyncStream, request: PoolingRequest, id: str
    ) -> None:
        assert isinstance(stream.job, PoolingJob)
        self.stream, self._job, self._request = stream, stream.job, request
        self._engine, model = service.engine, request.model or service.names[0]
        self._envelope = {"id": id, "object": "list", "created": int(time.time()), "model": model}

    async def whole(self) -> Json:
        """Waits for the reply, and returns it as JSON values."""
        head = await self._head()
        return {**head, self._request.listed_as: [*self._request.items(self._job.result())]}

    async def encoded(self) -> Response:
        before = encode(await self._head())[:-1] + b',"%b":' % self._request.listed_as.encode()

        def write() -> Response:
            items = []
            for item in self._request.items(self._job.result()):
                yield_point()
                items.append(encode(item))
            return json_list(items, before, b"}")

        is_small = len(self._job.choices) * self._job.width <= _SMALL_REPLY
        return write() if is_small else await self._engine.off_loop(write)

    async def _head(self) -> Json:
        cached = sum([output.cached_tokens async for output in self.stream])
        tokens = sum(map(len, self._job.prompts))
        details = {"cached_tokens": cached}
        if self._job.params.truncates or self._request.max_tokens_per_doc:
            details["truncated_tokens"] = sum(cut.tokens for cut in self._job.cuts)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
        weights = {"system_fingerprint": self._job.fingerprint(), **self._job.updated}
        return {**self._envelope, **weights, "usage": usage}


def _listed(field: str, given: str | Sequence[Any]) -> list[Text]:
    texts: list[Text] = [given] if isinstance(given, str) else [*given]
    if texts and isinstance(given, list) and isinstance(given[0], int):
        texts = [given]
    if not 0 < len(texts) <= MAX_INPUTS:
        raise RequestError(field, f"must have from 1 to {MAX_INPUTS:,} texts, not {len(texts):,}")
    return texts
