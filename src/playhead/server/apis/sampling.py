"""The sampling fields and cache salts that every route which generates has."""

import hashlib
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from playhead.errors import RequestError, UnsupportedFieldError
from playhead.frontend.params import MAX_SALT_LENGTH, SamplingParams
from playhead.server.apis.constraints import Constrained
from playhead.server.apis.fields import Ids, Texts, Wire, described

# SGLang's names for some of the engine's fields.
_SYNONYMS = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}


class SamplingFields(Constrained):
    """The sampling parameters as a request spells them, in any of the three APIs."""

    n: int = 1
    best_of: int = 1
    min_tokens: int | None = None
    min_new_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    sampling_seed: int | None = None
    stop: Annotated[str | Texts, described("a string or a list of strings")] = []
    stop_token_ids: Ids = []
    allowed_token_ids: Ids | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    priority: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str = "left"
    truncation: str = "disabled"
    token_healing: bool = False

    def own_field(self, field: str) -> str:
        """Returns the name under which this request gave one of the engine's fields."""
        if field in _SYNONYMS and getattr(self, field) is None:
            return _SYNONYMS[field]
        constraint = self.constraint()
        return constraint.spelling if constraint and constraint.field == field else field

    def sampling_params(
        self, max_tokens: int | None, top_logprobs: int, score_prompt: bool, salt: str | None
    ) -> SamplingParams:
        """Makes the engine's parameters. The arguments are those that each route spells its way."""
        self.refuse_unknown()
        if self.best_of not in (1, self.n):
            raise UnsupportedFieldError("best_of", "is not supported; leave it out, and set n")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "its keys must be token ids") from None
        constraint = self.constraint()
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self._either_spelling("min_tokens"),
            n=self.n,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=logit_bias,
            seed=self._either_spelling("seed"),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            allowed_token_ids=self.allowed_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            include_stop_str_in_output=self.include_stop_str_in_output or self.no_stop_trim,
            top_logprobs=top_logprobs,
            score_prompt=score_prompt,
            cache_salt=salt,
            priority=self.priority,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            truncation=self.truncation,
            token_healing=self.token_healing,
            **({constraint.field: constraint.value} if constraint else {}),
        )

    def _either_spelling(self, field: str) -> int | None:
        given: set[int] = {getattr(self, name) for name in (field, _SYNONYMS[field])} - {None}
        if len(given) > 1:
            raise RequestError(_SYNONYMS[field], f"differs from {field}; give only one of them")
        return given.pop() if given else None


class Salted(Wire):
    """The fields that keep a request's prefix cache apart from others'."""

    cache_salt: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] | None = None
    # SGLang's second salt.
    extra_key: Annotated[str, Field(max_length=MAX_SALT_LENGTH)] | None = None

    @property
    def salt(self) -> str | None:
        if not self.extra_key:
            return self.cache_salt
        both = ascii((self.cache_salt, self.extra_key)).encode()
        return hashlib.sha256(both).hexdigest()


def for_tenant(params: SamplingParams, tenant: str) -> SamplingParams:
    """Confines a request to its tenant's prefix cache.

    Every salt is hashed, so none that a client chooses can equal what another tenant's becomes.
    """
    both = ascii((tenant, params.cache_salt)).encode()
    return replace(params, cache_salt=hashlib.sha256(both).hexdigest())
