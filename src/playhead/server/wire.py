"""The request fields that chat and plain completions share."""

from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from playhead.engine.params import SamplingParams
from playhead.errors import RequestError

# Bookkeeping that changes no reply.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "request_id", "rid"),
}
# Features that Playhead lacks, with the values that ask nothing of them.
_INERT: dict[str, list[Any]] = {
    "best_of": [1],
    "use_beam_search": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "include_stop_str_in_output": [False],
    "continue_final_message": [False],
}


def described(expected: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", "must be {kinds}", {"kinds": expected}) from None

    return WrapValidator(validate)


class Wire(BaseModel):
    """A null field is an absent one."""

    model_config = ConfigDict(extra="allow", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


class StreamOptions(Wire):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Wire):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    model: str | None = None
    lora_path: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = None
    max_completion_tokens: Annotated[int, Field(ge=0, le=2**31)] | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] = {}
    seed: int | None = None
    stop: Annotated[str | list[str], described("a string or a list of strings")] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = None

    def own_field(self, field: str) -> str:
        """The name under which this request gave one of the engine's fields."""
        if field == "adapter":
            return "lora_path" if self.lora_path else "model"
        renamed = field == "max_tokens" and self.max_completion_tokens is not None
        return "max_completion_tokens" if renamed else field

    def sampling_params(
        self, default_max_tokens: int | None, top_logprobs: int, score_prompt: bool = False
    ) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name not in _IGNORED and value not in _INERT.get(name, []):
                raise RequestError(name, "is not supported; leave it out")
        try:
            logit_bias = {int(token): bias for token, bias in self.logit_bias.items()}
        except ValueError:
            raise RequestError("logit_bias", "its keys must be token ids") from None
        limits = (self.max_completion_tokens, self.max_tokens, default_max_tokens)
        return SamplingParams(
            max_tokens=next((limit for limit in limits if limit is not None), None),
            n=self.n,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=logit_bias,
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            top_logprobs=top_logprobs,
            score_prompt=score_prompt,
            cache_salt=self.cache_salt,
        )
