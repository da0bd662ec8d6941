"""Checks and encodes a call that embeds texts or scores pairs, and finishes its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from playhead.errors import RequestError
from playhead.frontend.choice import Choice, resolve_stops
from playhead.frontend.core_client import CoreClient, ModelInfo
from playhead.frontend.job import Job
from playhead.frontend.params import SamplingParams
from playhead.frontend.pooled_texts import Encoded, Text, TextEncoder, with_template_for_pairs
from playhead.frontend.prompts import as_list
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.truncation import Cut
from playhead.messages import CoreRequest
from playhead.models.model import Pooling
from playhead.step import Sampling

Floats = NDArray[np.float32]

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # As sentence-transformers tries them.
_LONGEST_INSTRUCTION = 1 << 14  # It is copied for each text.
_GREEDY = Sampling()


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How texts are embedded or scored. None leaves a setting to the model."""

    dimensions: int | None = None  # Keeps a vector's first numbers, before it is normalised.
    use_activation: bool | None = None  # Normalises a vector, or gives a score its sigmoid.
    prompt_name: str | None = None  # One of the model's prompts, such as "query".
    instruction: str | None = None  # A prompt of the caller's own.
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # -1: as many as fit.
    truncation_side: str = "right"
    max_tokens_per_doc: int | None = None  # Cuts each document that is scored.
    cache_salt: str | None = None
    priority: int | None = None

    def __post_init__(self) -> None:
        self.as_sampling()
        for name in ("dimensions", "max_tokens_per_doc"):
            size = getattr(self, name)
            is_whole = isinstance(size, Integral) and not isinstance(size, bool)
            if size is not None and not (is_whole and size >= 1):
                raise RequestError(name, "must be a whole number from 1")
        for name in ("use_activation", "add_special_tokens"):
            if getattr(self, name) not in (True, False, None):
                raise RequestError(name, "must be True or False")
        for name in ("prompt_name", "instruction"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(name, "must be a string")
        if len(self.instruction or "") > _LONGEST_INSTRUCTION:
            raise RequestError("instruction", f"may have {_LONGEST_INSTRUCTION:,} characters")
        if self.prompt_name is not None and self.instruction is not None:
            raise RequestError("prompt_name", "give either this or an instruction")

    def as_sampling(self) -> SamplingParams:
        """Returns the fields that it shares with generation, which are checked as those are."""
        return SamplingParams(
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )


@dataclass(eq=False)
class PoolingJob(Job):
    """A job with a request for each text or pair. Each of its choices gets a vector."""

    dimensions: int | None = None
    activates: bool = False
    similarity: str = ""  # If its first `queries` vectors are scored against the others.
    queries: int = 0
    is_score: bool = False
    width: int = 0

    def result(self) -> Floats:
        """Returns a row for each text or a score for each pair, once every output has come."""
        if any(choice.vector is None for choice in self.choices):
            raise RequestError("input", "the request was aborted before each text had its result")
        rows = np.array([choice.vector for choice in self.choices], np.float64)
        rows = rows.reshape(-1, self.width)[:, : self.dimensions]
        if self.is_score:
            scores = np.exp(-np.logaddexp(0, -rows[:, 0])) if self.activates else rows[:, 0]
            return scores.astype(np.float32)
        if self.activates or self.similarity == "cosine":
            rows = rows / np.sqrt(np.square(rows).sum(1, keepdims=True)).clip(1e-12)
        if self.similarity:
            rows = _similarities(self.similarity, rows[: self.queries], rows[self.queries :])
        return rows.astype(np.float32)


class PoolingBuilder:
    """Builds a pooling job. It may block, so it runs off the event loop."""

    def __init__(
        self, core: CoreClient, params: PoolingParams, adapter: str | None, tenant: str = ""
    ) -> None:
        if not isinstance(params, PoolingParams):
            raise RequestError("params", f"must be one PoolingParams, not {type(params).__name__}")
        if not isinstance(adapter, str | None):
            raise RequestError("adapter", f"must be one name, not {type(adapter).__name__}")
        self._info, self._params, self._tenant = core.info, params, tenant
        self._pooling = require_pooling(core.info)
        self._adapter = None if adapter is None else core.registry.find(adapter)
        self._model = core.served_model
        if self._adapter:
            self._model = with_template_for_pairs(self._adapter.served_model, self._model)
            self._pooling = self._model.own_pooling or self._pooling
        self._encoder = TextEncoder(
            self._model, core.info, params.as_sampling(), params.add_special_tokens
        )

    def build(self, texts: Sequence[Text], documents: Sequence[Text] | None) -> PoolingJob:
        """Embeds the texts, or with `documents` scores each of those against its text."""
        return self._embed(texts) if documents is None else self._score(texts, documents)

    def _embed(self, texts: Sequence[Text]) -> PoolingJob:
        if self._pooling.task == "score":
            raise RequestError(
                "model",
                "is a reranker, which scores pairs and has no embeddings; use /v1/rerank, "
                "/v1/score or score(), or start it with --convert embed",
            )
        return self._job(self._encoder.texts("input", texts, self._prompt()))

    def _score(self, queries: Sequence[Text], documents: Sequence[Text]) -> PoolingJob:
        """Pairs each document with its own query, or with the only one."""
        if len(queries) not in (1, len(documents)):
            raise RequestError("query", f"give one, or one for each of {len(documents)} documents")
        lost = [0] * len(documents)
        if keep := self._params.max_tokens_per_doc:
            documents, lost = self._encoder.shortened(documents, keep)
        if self._pooling.task == "score":
            if self._params.dimensions:
                raise RequestError("dimensions", "a reranker's score has none; leave it out")
            job = self._job(self._encoder.pairs(queries, documents, self._prompt()))
        else:  # An embedding model compares their vectors.
            job = self._job(
                self._encoder.texts("query", queries, self._prompt(("query",)))
                + self._encoder.texts("documents", documents, self._first_prompt(_DOCUMENT_PROMPTS))
            )
            job.similarity, job.queries = self._pooling.similarity, len(queries)
        job.cuts += map(Cut, lost)
        return job

    def _prompt(self, usual: Sequence[str] = ()) -> str:
        """Returns the prompt that the call asks for, or the first `usual` one, or the default."""
        name, prompts = self._params.prompt_name, self._pooling.prompts
        if self._params.instruction is not None:
            return self._params.instruction
        if name is None:
            return self._first_prompt(usual)
        if name not in prompts:
            known = f"are {', '.join(prompts)}" if prompts else "are none; give an instruction"
            raise RequestError(
                "prompt_name", f"{name!r:.100} is not known; the model's prompts {known}"
            )
        return prompts[name]

    def _first_prompt(self, names: Sequence[str]) -> str:
        prompts = self._pooling.prompts
        return next(filter(None, map(prompts.get, names)), self._pooling.default_prompt)

    def _job(self, encoded: list[Encoded]) -> PoolingJob:
        model, params, pooling, info = self._model, self._params, self._pooling, self._info
        if (params.dimensions or 0) > info.vector_width:
            raise RequestError("dimensions", f"may be at most the model's {info.vector_width}")
        job = PoolingJob(
            model,
            params.as_sampling(),
            dimensions=params.dimensions or pooling.dimensions,
            activates=pooling.activates if params.use_activation is None else params.use_activation,
            is_score=pooling.task == "score",
            width=info.vector_width,
        )
        # No token ever comes, so the choices can share what would turn one into text.
        stops = resolve_stops(job.params, model.generation, model.tokenizer, ReplyShape(), False)
        detokenizer = Detokenizer(model.tokenizer, False, True, frozenset())
        scanner = stops.scanner(ReplyShape(), 0)
        for index, (ids, parts, cut) in enumerate(encoded):
            request = CoreRequest(
                prompt=ids,
                max_tokens=1,
                sampling=_GREEDY,
                stop_ids=frozenset(),
                cache_salt=params.cache_salt,
                score_prompt=False,
                vocab=model.vocab,
                bans=(),
                watched=False,
                adapter=self._adapter.weights if self._adapter else None,
                media=(),
                matcher=None,
                uncut=((0, len(ids)),) if info.whole_texts else (),
                tenant=self._tenant,
                priority=params.priority,
                parts=parts,
            )
            job.prompts.append(ids)
            job.cuts.append(Cut(cut))
            job.requests.append(request)
            job.choices.append(Choice(index, model.tokenizer, detokenizer, stops, scanner, []))
        return job


def require_pooling(info: ModelInfo) -> Pooling:
    if not info.pooling:
        raise RequestError(
            "model",
            "generates text, and gives no embeddings or scores; serve an embedding or reranking "
            "model, or start this one with --runner pooling",
        )
    return info.pooling


def as_texts(name: str, given: object) -> list[Text]:
    """Returns a string, or any collection of strings or of lists of ids, as a list."""
    if isinstance(given, str):
        return [given]
    rows = as_list(name, given, "a string or a list of them")
    kinds = "strings or lists of token ids"
    return [row if isinstance(row, str) else as_list(name, row, kinds) for row in rows]


def _similarities(
    kind: str, queries: NDArray[np.float64], documents: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Scores each document against its query. No BLAS, whose order of sums depends on the shape."""
    if kind == "euclidean":
        return np.asarray(-np.sqrt(np.square(queries - documents).sum(1)))
    terms = -np.abs(queries - documents) if kind == "manhattan" else queries * documents
    return np.asarray(terms.sum(1))
