"""Structured output, as OpenAI, SGLang and vLLM each spell it."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from playhead.errors import RequestError
from playhead.server.apis.fields import Texts, Wire, described

Schema = Annotated[dict[str, Any] | str, described("a JSON schema, as an object or as text")]

_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    """A request's grammar, with the field that it came in as `spelling`."""

    spelling: str
    field: str  # Of `SamplingParams`.
    value: Any


class NamedSchema(Wire):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None
    name: str | None = None
    description: str | None = None


class ResponseFormat(NamedSchema):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()

    def wanted(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the reply must fit, or None for plain text."""
        named = self if self.json_schema.schema_ is None else self.json_schema
        if self.type == "json_schema" and named.schema_ is None:
            raise RequestError("response_format", "needs json_schema.schema")
        self.refuse_unknown("response_format.")
        self.json_schema.refuse_unknown("response_format.json_schema.")
        if named.schema_ is None:
            return _ANY_OBJECT if self.type == "json_object" else None
        if self.type == "text":
            raise RequestError("response_format", "has a schema, so its type must be json_schema")
        strict = self.strict if named.strict is None else named.strict
        return {"schema": named.schema_, "strict": strict}


class StructuredOutputs(Wire):
    """vLLM's `structured_outputs`."""

    json_: Schema | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Texts | None = None
    grammar: str | None = None


class Constrained(Wire):
    """Every field that can ask for structured output."""

    response_format: ResponseFormat | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Texts | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        """Returns the one constraint that the request gives, if any. Two are refused."""
        nested = self.structured_outputs
        for name, value in (nested.model_extra or {}).items():
            if value is not False:
                raise RequestError(f"structured_outputs.{name}", "is not supported; leave it out")
        formatted = self.response_format.wanted() if self.response_format else None
        any_object = _ANY_OBJECT if nested.json_object else None
        spelt = [
            ("response_format", "json_schema", formatted),
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("ebnf", "grammar", self.ebnf),
            ("structured_outputs.json", "json_schema", nested.json_),
            ("structured_outputs.json_object", "json_schema", any_object),
            ("structured_outputs.regex", "regex", nested.regex),
            ("structured_outputs.choice", "choice", nested.choice),
            ("structured_outputs.grammar", "grammar", nested.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        given = [Constraint(*each) for each in spelt if each[2] not in (None, "")]
        if len(given) > 1 and all(each.field == "json_schema" for each in given):
            # Clients often ask for JSON mode beside their schema.
            given = [each for each in given if each.value is not _ANY_OBJECT] or given[:1]
        if len(given) > 1:
            raise RequestError(given[1].spelling, f"cannot be combined with {given[0].spelling}")
        return given[0] if given else None
