"""The base class and field types of request bodies, and the rules for unknown fields."""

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

from playhead.errors import UnsupportedFieldError
from playhead.server.http.guard import REQUEST_ID

# Without fail_fast, a long list of the wrong type would make an error for each of its items.
Ids = Annotated[list[int], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
IdLists = Annotated[list[Ids], Field(fail_fast=True)]
RequestId = Annotated[str, Field(pattern=f"^{REQUEST_ID.pattern}$")]

# Bookkeeping, and hints on how to do the work. None of them changes a reply.
_IGNORED = {
    *("user", "metadata", "store", "safety_identifier", "conversation_id", "session_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
    *("service_tier", "routing_key", "prediction", "guided_decoding_backend"),
    *("stream_interval", "include_obfuscation", "keep_alive", "custom_labels"),
    *("data_parallel_rank", "routed_dp_rank"),  # Routers add these.
    *("bootstrap_host", "bootstrap_port", "bootstrap_room"),  # disaggregation.py reads these.
    "reasoning_summary_delivery",  # Codex CLI's. Reasoning has no summary here.
    "no_logs",  # No prompt or reply is ever logged.
    "spaces_between_special_tokens",  # Transformers ignores it too, for a tokenizer.json.
    # Only a chat has calls or reasoning, and there these are fields.
    *("parallel_tool_calls", "stream_reasoning", "separate_reasoning"),
}
# Features that Playhead lacks, with the values that ask nothing of them.
_INERT: dict[str, list[Any]] = {
    "use_beam_search": [False],
    "length_penalty": [1],
    "early_stopping": [False],
    "typical_p": [1],
    "top_a": [0],
    "tfs_z": [1],
    "mirostat": [0],
    "repeat_penalty": [1],
    "num_beams": [1],
    "no_repeat_ngram_size": [0],
    "suffix": [""],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "modalities": [["text"], []],
    "bad_words": [[]],
    "stop_regex": [[]],
    "documents": [[]],
    "logits_processors": [[]],
    "mm_processor_kwargs": [{}],
    "media_io_kwargs": [{}],
    "kv_transfer_params": [{}],
    "extra_body": [{}],
    "vllm_xargs": [{}],
    "custom_params": [{}],
    "log_metrics": [True],
    "cache_prompt": [True],
    "echo": [False],
    "background": [False],
    "continue_final_message": [False],
}


def described(expected: str) -> WrapValidator:
    """Returns a validator that gives a union one plain error, and not one for each member."""

    def validate(value: object, handler: ValidatorFunctionWrapHandler) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise PydanticCustomError("union", "must be {kinds}", {"kinds": expected}) from None

    return WrapValidator(validate)


class Wire(BaseModel):
    """A request's body, or a part of one. A null field is absent, and 40.0 is a whole number."""

    model_config = ConfigDict(extra="allow", strict=True)
    inert: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        declared = cls.model_fields
        return {
            name: _whole_floats_as_ints(value) if name in declared else value
            for name, value in fields.items()
            if value is not None
        }

    def refuse_unknown(self, prefix: str = "") -> None:
        """Raises for an undeclared field that asks for something. `prefix` is this part's path."""
        for name, value in (self.model_extra or {}).items():
            inert = self.inert.get(name, _INERT.get(name, []))
            if name.startswith("return_"):
                inert = [False]
            if name not in _IGNORED and value not in inert:
                raise UnsupportedFieldError(prefix + name[:100], "is not supported; leave it out")


def _whole_floats_as_ints(value: object) -> object:
    """Reads 40.0 as 40, since many JSON writers have one type of number. Floats take ints too."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and {float, list} & {*map(type, value)}:
        return [*map(_whole_floats_as_ints, value)]
    return value
