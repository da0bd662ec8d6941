"""What the wire types are made of, and what becomes of a field that none of them has."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticCustomError
from pydantic_core.core_schema import ValidatorFunctionWrapHandler

from playhead.errors import RequestError
from playhead.server.guard import REQUEST_ID

# Without fail_fast, a long list of the wrong type would make an error for each of its items.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
IdLists = Annotated[list[Ids], Field(fail_fast=True)]
RequestId = Annotated[str, Field(pattern=f"^{REQUEST_ID.pattern}$")]

# These change no reply.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"),
    *("prompt_cache_key", "prompt_cache_retention", "prediction", "priority", "stream_interval"),
    *("guided_decoding_backend", "stream_reasoning", "spaces_between_special_tokens"),
    *("log_metrics", "no_logs", "custom_labels", "routing_key", "conversation_id"),
}
# Features that Playhead lacks, with the values that ask nothing of them.
_INERT: dict[str, list[Any]] = {
    "best_of": [1],
    "use_beam_search": [False],
    "length_penalty": [1],
    "min_tokens": [0],
    "min_new_tokens": [0],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "modalities": [["text"], []],
    "bad_words": [[]],
    "echo": [False],
    "background": [False],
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
    inert: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    def refuse_unknown(self) -> None:
        for name, value in (self.model_extra or {}).items():
            inert = [False] if name.startswith("return_") else (_INERT | self.inert).get(name, [])
            if name not in _IGNORED and value not in inert:
                raise RequestError(name[:100], "is not supported; leave it out")
