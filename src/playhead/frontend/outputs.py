"""The results that an engine returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from playhead.errors import ParseError
from playhead.frontend.text.python_types import parse_json
from playhead.messages import FIRST_WEIGHT_VERSION
from playhead.step import ScoredToken


class Output(NamedTuple):
    """One choice of a reply; in a stream, what one step has added to it."""

    choice: int  # From 0 to n - 1; in a stream of several prompts it counts on through them.
    text: str
    tokens: tuple[ScoredToken, ...]
    finish_reason: str | None  # "stop", "length" or "abort", on a choice's last output.
    prompt_scores: tuple[ScoredToken, ...] = ()  # With `score_prompt`: all tokens but the first.
    cached_tokens: int = 0

    @property
    def token_ids(self) -> list[int]:
        return [token.id for token in self.tokens]


@dataclass(frozen=True)
class Completion:
    """The whole reply to one prompt."""

    prompt_ids: Sequence[int]
    choices: Sequence[Output]
    system_fingerprint: str | None = None  # The digest of the adapter that wrote it.
    truncated_tokens: int = 0  # Of the prompt as it was given.
    truncated_messages: int = 0
    weight_version: str = FIRST_WEIGHT_VERSION  # Of the weights that wrote its last token.
    prompt: str = field(default="", kw_only=True)  # As text: a chat as its template rendered it.
    # For `parse`: the request's schema, and each choice's text after any reasoning.
    _schema: object = field(default=None, kw_only=True, repr=False, compare=False)
    _answers: Sequence[str] = field(default=(), kw_only=True, repr=False, compare=False)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def cached_tokens(self) -> int:
        return self.choices[0].cached_tokens

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> str | None:
        return self.choices[0].finish_reason

    @property
    def parsed(self) -> Any:
        return self.parse()

    def parse(self, choice: int = 0) -> Any:
        """Returns a choice as an instance of the `json_schema` if that is a type, or as data."""
        output = self.choices[choice]
        # Even if it parses: a number that was cut short is another number.
        if output.finish_reason != "stop":
            cut = f"the reply was cut short after {len(output.tokens)} tokens"
            raise ParseError(f"{cut}; raise max_tokens, or bound the schema's strings and lists")
        try:
            return parse_json(self._answers[choice] if self._answers else output.text, self._schema)
        except ValueError as error:
            fault = "is not JSON" if self._schema is None else "does not fit its json_schema"
            raise ParseError(f"the reply {fault}: {error}") from error


@dataclass(frozen=True)
class AdapterInfo:
    """A loaded LoRA adapter: its name, where it came from, and whether it stays in memory."""

    name: str
    path: str
    digest: str  # SHA-256 of all in it that changes the computation.
    pinned: bool
