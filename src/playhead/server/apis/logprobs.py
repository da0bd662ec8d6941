"""vLLM's fields for token ids and logprobs, and how replies write logprobs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from playhead.errors import RequestError
from playhead.frontend.job import Job
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.server.apis.fields import Ids, Wire
from playhead.server.http.encoding import Json, mapped
from playhead.step import MAX_TOP_LOGPROBS, ScoredToken

_LEAST_LOGPROB = -9999.0  # OpenAI's for a token that cannot be drawn. JSON has no infinity.


def finite(logprob: float) -> float:
    """Returns a logprob as a number that JSON can hold."""
    return max(logprob, _LEAST_LOGPROB)


class TokenFields(Wire):
    """The fields with which completions and chats ask for token ids and further logprobs."""

    logprob_token_ids: Ids = []
    prompt_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    def with_token_fields(self, params: SamplingParams, has_logprobs: bool) -> SamplingParams:
        """Adds these fields to the engine's parameters."""
        if self.logprob_token_ids and not has_logprobs:
            raise RequestError("logprob_token_ids", "needs logprobs to be set too")
        if not self.logprob_token_ids and self.prompt_logprobs is None:
            return params
        prompt_tops = self.prompt_logprobs
        if prompt_tops is not None and params.score_prompt:  # An echo has top logprobs of its own.
            prompt_tops = max(prompt_tops, params.top_logprobs)
        return replace(
            params,
            logprob_token_ids=self.logprob_token_ids,
            top_logprobs=0 if self.logprob_token_ids else params.top_logprobs,
            prompt_logprobs=prompt_tops,
        )

    def logprob_writer(self, job: Job) -> "LogprobWriter":
        as_ids = self.return_tokens_as_token_ids
        if as_ids is None:
            as_ids = job.served_model.settings.return_tokens_as_token_ids
        return LogprobWriter(job.served_model.tokenizer, as_ids, self.logprob_token_ids)

    def prompt_fields(self, job: Job, choice: int, scores: Sequence[ScoredToken]) -> Json:
        """Returns what a reply says once about a choice's prompt, which has those `scores`."""
        fields: dict[str, object] = {}
        if self.return_token_ids:
            fields["prompt_token_ids"] = job.prompts[choice // job.params.n]
        if self.prompt_logprobs is not None:
            entry = partial(_ranked, job.served_model.tokenizer, self.prompt_logprobs)
            fields["prompt_logprobs"] = mapped(entry, [None, *scores])
        return fields


class LogprobWriter:
    """Writes tokens and their alternatives as OpenAI's `logprobs` have them."""

    def __init__(
        self, tokenizer: Tokenizer, as_ids: bool = False, listed_ids: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._listed_ids = listed_ids
        self.name: Callable[[int], str] = "token_id:{}".format if as_ids else tokenizer.token_text

    def alternatives(self, token: ScoredToken) -> Iterable[tuple[int, float]]:
        """Returns the likeliest ids at a token's position, or it and the ids that were listed."""
        if not self._listed_ids:
            return token.top
        listed = dict(zip(self._listed_ids, token.listed, strict=True))
        return {token.id: token.logprob, **listed}.items()

    def chat_entry(self, token: ScoredToken) -> Json:
        """Returns a token's entry in a chat's `logprobs`."""
        tops = [self._entry(id, logprob) for id, logprob in self.alternatives(token)]
        return {**self._entry(token.id, token.logprob), "top_logprobs": tops}

    def _entry(self, id: int, logprob: float) -> Json:
        piece = self._tokenizer.token_bytes(id)
        return {"token": self.name(id), "logprob": finite(logprob), "bytes": list(piece)}


def _ranked(tokenizer: Tokenizer, tops: int, token: ScoredToken | None) -> Json | None:
    """Returns a position's entry in `prompt_logprobs`: its token, then the likeliest, by id."""
    if token is None:
        return None
    likeliest = ((id, logprob, rank) for rank, (id, logprob) in enumerate(token.top[:tops], 1))
    return {
        str(id): {
            "logprob": finite(logprob),
            "rank": rank,
            "decoded_token": tokenizer.token_text(id),
        }
        for id, logprob, rank in ((token.id, token.logprob, token.rank), *likeliest)
    }
