"""POST /v1/completions: OpenAI's Completions API."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, cast

from fastapi import APIRouter, Request, Response
from pydantic import Field

from playhead.errors import RequestError
from playhead.frontend.job import Job
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.prompts import Infill, Prompt
from playhead.frontend.text.detokenizer import Detokenizer, detokenize
from playhead.frontend.workers import yield_point
from playhead.server.apis.fields import IdLists, Ids, Texts, described
from playhead.server.apis.logprobs import TokenFields, finite
from playhead.server.apis.openai_base import GenerationRequest, WriteChoice, start_reply
from playhead.server.http.client_routes import client_router
from playhead.server.http.encoding import Json, mapped
from playhead.server.service import Service
from playhead.step import MAX_TOP_LOGPROBS, ScoredToken

_DEFAULT_MAX_TOKENS = 16  # As OpenAI has it.
MAX_ECHOED = 1 << 25  # Characters or token ids, over all prompts and choices.

PromptField = Annotated[
    str | Ids | Texts | IdLists, described("a string, a list of token ids, or a list of either")
]


def listed_prompts(field: PromptField) -> Sequence[str | list[int]]:
    """Returns the one or more prompts that a request's `prompt` holds."""
    if not isinstance(field, str) and not field:
        raise RequestError("prompt", "must not be empty")
    single = isinstance(field, str) or isinstance(field[0], int)
    return cast(Sequence[str | list[int]], [field] if single else field)


class CompletionRequest(GenerationRequest, TokenFields):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    inert: ClassVar[dict[str, list[Any]]] = {"add_special_tokens": [True]}

    prompt: PromptField
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    suffix: str = ""

    def prompts(self, template_defaults: object = None) -> Sequence[Prompt]:
        given = listed_prompts(self.prompt)
        if not self.suffix:
            return given
        if self.echo:
            raise RequestError("echo", "cannot be combined with suffix; leave one of them out")
        texts = [each for each in given if isinstance(each, str)]
        if len(texts) < len(given):
            raise RequestError("suffix", "needs a prompt that is text, and not token ids")
        return [Infill(text, self.suffix) for text in texts]

    def params(self) -> SamplingParams:
        longest = self.longest_reply(_DEFAULT_MAX_TOKENS)
        scored = self.echo and self.logprobs is not None
        params = self.sampling_params(longest, self.logprobs or 0, scored, self.salt)
        length = sum(map(len, listed_prompts(self.prompt))) if self.repeats_prompt else 0
        if params.n * length > MAX_ECHOED:
            problem = f"would repeat more than {MAX_ECHOED:,} characters or tokens; lower n"
            raise RequestError("echo" if self.echo else "n", problem)
        return self.with_token_fields(params, self.logprobs is not None)

    @property
    def repeats_prompt(self) -> bool:
        return self.echo or self.return_token_ids or self.prompt_logprobs is not None

    def own_field(self, field: str) -> str:
        return "logprobs" if field == "top_logprobs" else super().own_field(field)

    def writer(self, job: Job) -> WriteChoice:
        return _ChoiceWriter(job, self)


def completion_routes(service: Service) -> APIRouter:
    router = client_router()

    @router.post("/v1/completions")
    async def create_completion(request: CompletionRequest, http: Request) -> Response:
        reply = await start_reply(service, request, http.scope["call"])
        return reply.response()

    return router


class _ChoiceWriter:
    """Turns the engine's outputs into choices, with any echo of the prompt and logprobs."""

    def __init__(self, job: Job, request: CompletionRequest) -> None:
        self._job = job
        self._request = request
        self._tokenizer = job.served_model.tokenizer
        self._logprob_writer = request.logprob_writer(job)
        self._offsets: dict[int, _TextOffsets] = {}

    def __call__(self, output: Output) -> Iterator[Json]:
        text, tokens, first = output.text, output.tokens, None
        fields = {"token_ids": output.token_ids} if self._request.return_token_ids else {}
        if output.choice not in self._offsets:
            fields |= self._request.prompt_fields(self._job, output.choice, output.prompt_scores)
            echoed, echoed_tokens = "", 0
            index = output.choice // self._job.params.n
            if self._request.echo:
                ids = self._job.prompts[index]
                echoed, echoed_tokens, first = self._prompt_text(index), len(ids), ids[0]
                text = echoed + text
                tokens = output.prompt_scores + tokens
            self._offsets[output.choice] = _TextOffsets(
                self._job, self._job.healed[index], echoed, echoed_tokens
            )
        wanted = self._request.logprobs is not None
        yield {
            "index": output.choice,
            "text": text,
            "logprobs": self._logprobs(output.choice, first, tokens) if wanted else None,
            "finish_reason": output.finish_reason,
            **fields,
        }

    def _prompt_text(self, index: int) -> str:
        prompt = listed_prompts(self._request.prompt)[index]
        job = self._job
        if isinstance(prompt, str) and not job.cuts[index].tokens:
            return prompt
        kept = detokenize(self._tokenizer, job.prompts[index], job.params.skip_special_tokens)
        return kept + job.healed[index]

    def _logprobs(self, choice: int, first: int | None, tokens: Sequence[ScoredToken]) -> Json:
        """Returns a choice's `logprobs`. `first` is an echoed prompt's first id, which has none."""
        writer, top_count = self._logprob_writer, self._job.params.top_logprobs
        name = writer.name
        ids = [token.id for token in tokens]
        unscored: list[None] = []
        if first is not None:
            ids.insert(0, first)
            unscored.append(None)

        def tops(token: ScoredToken | None) -> Json | None:
            if token is None:
                return None
            found: dict[str, float] = {}
            others = writer.alternatives(token) if token.listed else token.top[:top_count]
            for id, logprob in (*others, (token.id, token.logprob)):
                found.setdefault(name(id), finite(logprob))  # Two ids can have one text.
            return found

        return {
            "tokens": [*map(name, ids)],
            "token_logprobs": [*unscored, *(token.logprob for token in tokens)],
            "top_logprobs": mapped(tops, [*unscored, *tokens]),
            "text_offset": [*map(self._offsets[choice].next, ids)],
        }


class _TextOffsets:
    """Finds where each token starts in a choice's text."""

    def __init__(self, job: Job, healed: str, echoed: str, echoed_tokens: int) -> None:
        tokenizer = job.served_model.tokenizer
        self._prompt = Detokenizer(tokenizer, starts_text=True, skip_special=False)
        # An echo ends with the text that a healed reply repeats, so its tokens start in there.
        repeated = "" if echoed else healed
        self._reply = Detokenizer(tokenizer, False, job.params.skip_special_tokens, (), repeated)
        self._echoed = echoed.removesuffix(healed)
        self._echoed_tokens = echoed_tokens
        self._length = 0

    def next(self, id: int) -> int:
        yield_point()
        start = self._length
        if not self._echoed_tokens:
            self._length += len(self._reply.add(id))
            return start
        piece = self._prompt.add(id)
        if self._echoed.startswith(piece, start):  # An added BOS is not in the text.
            self._length += len(piece)
        self._echoed_tokens -= 1
        if not self._echoed_tokens:
            self._length = len(self._echoed)
        return start
