"""What is asked about each row, and the columns that its answer fills."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from playhead.errors import SettingsError
from playhead.frontend.text.schema.keywords import SchemaError
from playhead.frontend.text.schema.reading import SchemaReader, branches, given, unwrap
from playhead.server.batch.tables.prompt import PromptTemplate

_MOST_BRANCHES = 1024  # Of a schema's alternatives, whose fields become columns.
# A schema with only these has no use for a key that it does not list.
_PLAIN = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Answer(NamedTuple):
    """The model's answer about one row, as the journal stores it."""

    text: str = ""  # The label, or the reply.
    probabilities: Sequence[float] = ()  # In the order of the labels.
    error: str | None = None
    tokens: int = 0  # Of a reply.
    is_cut: bool = False  # The reply reached --max-tokens.


@dataclass(frozen=True)
class Task:
    """One question for every row: a choice among labels, a JSON value, or a free reply."""

    prompt: PromptTemplate
    system: PromptTemplate | None = None
    chat: bool | None = None  # None: if the model has a chat template.
    choices: Sequence[str] = ()
    schema: Mapping[str, Any] | None = None
    max_tokens: int = 256
    temperature: float | None = None
    seed: int | None = None
    template_variables: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def wanted(self) -> list[str]:
        """The columns that the prompts name, in the order in which the model reads them."""
        return [*dict.fromkeys((self.system.columns if self.system else []) + self.prompt.columns)]

    @cached_property
    def fields(self) -> list[str]:
        """The properties of the schema's object. There are none if it may be another value."""
        if self.schema is None:
            return []
        try:
            root = SchemaReader(unwrap(dict(self.schema), None)[0], True, False).read()
            ways = [given(way, "properties") for way in islice(branches([root]), _MOST_BRANCHES)]
        except (SchemaError, ValueError, RecursionError) as error:
            raise SettingsError(f"--json-schema: {error}") from error
        names = [name for way in ways for properties in way for name in properties]
        return [*dict.fromkeys(names)] if all(ways) else []

    @cached_property
    def enforced_schema(self) -> Mapping[str, Any] | None:
        """The schema, closed to keys that get no column: a model may ramble on in those."""
        if self.schema is None or not self.fields:
            return self.schema
        schema, strict = unwrap(dict(self.schema), None)
        lists_all = schema.keys() <= _PLAIN and set(schema.get("required", ())) <= set(self.fields)
        if not lists_all or strict is False:
            return self.schema
        return schema | {"additionalProperties": False}

    def columns(self, nests: bool) -> list[str]:
        """Names the columns that an answer fills. A format that `nests` can hold a map in one."""
        if not self.choices:
            return self.fields or ["reply"]
        shares = ["probabilities"] if nests else [f"probability_{each}" for each in self.choices]
        return ["choice", *shares]

    def cells(self, answer: Answer, nests: bool) -> list[Any]:
        """Returns the cells of `columns`."""
        if answer.error is not None:
            return [None] * len(self.columns(nests))
        if self.choices and nests:
            return [answer.text, dict(zip(self.choices, answer.probabilities, strict=True))]
        if self.schema is None:
            return [answer.text, *answer.probabilities]
        value = json.loads(answer.text, parse_float=Decimal)
        if not self.fields:
            return [value]
        return [value.get(name) if isinstance(value, dict) else None for name in self.fields]

    def holds(self, answer: Answer) -> bool:
        """Returns whether an earlier answer is the one that this task would get.

        A reply that ended by itself is the same under any limit that it fits, so raising
        --max-tokens asks again only for those that were cut.
        """
        if answer.error is not None:
            return False
        if answer.is_cut:
            return answer.tokens == self.max_tokens
        return answer.tokens <= self.max_tokens
