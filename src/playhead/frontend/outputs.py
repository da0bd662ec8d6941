"""The results that an engine returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def cached_tokens(self) -> int:
        return self.choices[0].cached_tokens


@dataclass(frozen=True)
class AdapterInfo:
    """A loaded LoRA adapter: its name, where it came from, and whether it stays in memory."""

    name: str
    path: str
    digest: str  # SHA-256 of all in it that changes the computation.
    pinned: bool
