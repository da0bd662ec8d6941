"""The text side of one request: its tokens become text, which a stop token or string may end."""

import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from playhead.errors import RequestError
from playhead.frontend.generation import GenerationConfig
from playhead.frontend.outputs import Output
from playhead.frontend.params import SamplingParams
from playhead.frontend.text.detokenizer import Detokenizer
from playhead.frontend.text.reply_shape import ReplyShape
from playhead.frontend.text.stops import AnswerStopScanner, ReasoningSplitter, StopScanner
from playhead.frontend.text.tokenizer import Tokenizer
from playhead.messages import FIRST_WEIGHT_VERSION, Ban
from playhead.step import ScoredToken, ScoredTokens


@dataclass(frozen=True)
class Stops:
    """The tokens and strings that end a reply."""

    ids: frozenset[int]  # These end it anywhere.
    answer_ids: frozenset[int]  # These end it only after the reasoning.
    silent_ids: frozenset[int]  # Those among both that add no text when they end it.
    strings: tuple[str, ...]
    special: Collection[str]  # The strings that are special tokens.
    special_ids: frozenset[int]
    keeps_stop: bool

    @property
    def all_ids(self) -> frozenset[int]:
        return self.ids | self.answer_ids | self.special_ids

    def scanner(self, shape: ReplyShape, min_tokens: int) -> StopScanner:
        """Makes the scanner that looks for the stop strings in one choice's text."""
        thinking = shape.thinking
        if not (thinking and (self.strings or self.answer_ids)) or shape.starts_in_answer:
            return StopScanner(self.strings, self.keeps_stop, min_tokens)
        # Callers stop at the closing tag to get the reasoning alone.
        closer = thinking.closer
        early = [s for s in self.strings if s in self.special or s.rstrip().endswith(closer)]
        splitter = ReasoningSplitter(*thinking.before_answer, shape.starts_in_thought)
        return AnswerStopScanner(self.strings, self.keeps_stop, min_tokens, early, splitter)


def resolve_stops(
    params: SamplingParams,
    generation: GenerationConfig,
    tokenizer: Tokenizer,
    shape: ReplyShape,
    has_grammar: bool,
) -> Stops:
    """Combines a request's stops with the model's own."""
    asked = frozenset(params.stop_token_ids)
    # A complete grammar allows nothing but the end.
    end_ids = generation.end_ids if has_grammar or not params.ignore_eos else frozenset()
    answer_ids: frozenset[int] = frozenset()
    if shape.thinking:
        closer = tokenizer.token_id(shape.thinking.closer)
        answer_ids = asked.difference(end_ids, tokenizer.special_ids, [closer])
    silent = asked | end_ids
    if params.include_stop_str_in_output:
        silent = end_ids - asked if has_grammar else frozenset()
    strings = params.stops
    if not (params.ignore_eos or params.constraints):
        strings += generation.stop_strings
    # Half of a surrogate pair is in no token, and the tokenizer would raise for it.
    special = tokenizer.special_among(filter(str.isprintable, strings))
    return Stops(
        ids=(asked | end_ids) - answer_ids,
        answer_ids=answer_ids,
        silent_ids=silent,
        strings=strings,
        special=special.keys(),
        special_ids=frozenset(special.values()),
        keeps_stop=params.include_stop_str_in_output,
    )


def resolve_bans(
    generation: GenerationConfig, stops: Stops, min_tokens: int, max_tokens: int, vocab: int
) -> list[Ban]:
    """Returns the model's suppressed tokens, and the stops that `min_tokens` holds off."""
    wanted = [
        (generation.suppressed, max_tokens),
        (generation.suppressed_at_start, 1),
        (stops.all_ids, min_tokens),
    ]
    return [
        Ban(np.array([id for id in ids if 0 <= id < vocab], np.uint32), length)
        for ids, length in wanted
        if ids and length
    ]


def resolve_allowed(params: SamplingParams, stops: Stops) -> NDArray[np.uint32] | None:
    """Returns the only ids that a reply may hold. Raises if `min_tokens` rules them all out."""
    if params.allowed_token_ids is None:
        return None
    allowed = np.unique(np.array(params.allowed_token_ids, np.uint32))
    if params.min_tokens and np.isin(allowed, [*stops.all_ids]).all():
        raise RequestError(
            "allowed_token_ids", "holds only tokens that end the reply, which min_tokens forbids"
        )
    return allowed


class Choice:
    """One reply in the making. Once its job has started, only the dispatcher changes it."""

    def __init__(
        self,
        index: int,
        tokenizer: Tokenizer,
        detokenizer: Detokenizer,
        stops: Stops,
        scanner: StopScanner,
        prompt_scores: list[ScoredToken],
        new_tokens: int | None = None,
    ) -> None:
        """A prompt's choices share `prompt_scores`, which whichever is furthest on extends.

        A healed reply ends after `new_tokens`, beyond those that only spell its prompt again.
        """
        self.generated = 0
        self.cached_tokens = 0
        self._versions: list[tuple[str, int]] = []  # Of the weights, each with its first token.
        self.first_token_time: float | None = None
        self.vector: NDArray[np.float32] | None = None  # In place of tokens, if it is pooled.
        self.stopped = False  # By a stop token or a stop string, or since it `is_full`.
        self.is_full = False
        self._new_tokens = new_tokens
        self._index = index
        self._tokenizer = tokenizer
        self._detokenizer = detokenizer
        self._stops = stops
        self._stop_ids = stops.ids | stops.answer_ids
        self._scanner = scanner
        self._prompt_scores = prompt_scores
        self._scored = 0  # How many of those this choice has reached since its last output.
        self._tokens: list[ScoredToken] = []
        self._text: list[str] = []

    @property
    def stop_string(self) -> str:
        """The stop string that ended the reply, if any did."""
        return self._scanner.stopped

    @property
    def weight_versions(self) -> list[tuple[str, int, int]]:
        """Each version of the weights that has written tokens, with their start and end."""
        first, *later = self._versions or [(FIRST_WEIGHT_VERSION, 0)]
        used = [first, *(each for each in later if each[1] < self.generated)]
        ends = [*(start for _, start in used[1:]), self.generated]
        return [(*each, end) for each, end in zip(used, ends, strict=True)]

    @property
    def weight_version(self) -> str:
        """The version of the weights that wrote its last token."""
        versions = self._versions
        return versions[0][0] if len(versions) == 1 else self.weight_versions[-1][0]

    def note_weights(self, version: str) -> None:
        """Records the version of the weights that write its next tokens."""
        earlier = [each for each in self._versions if each[1] < self.generated]
        is_new = not earlier or earlier[-1][0] != version
        self._versions = earlier + [(version, self.generated)] * is_new

    def add_scores(self, scores: ScoredTokens) -> None:
        new = range(len(self._prompt_scores) - self._scored, len(scores))
        self._prompt_scores += scores.pick(new)
        self._scored += len(scores)

    def drop_scores(self) -> None:
        """Lets go of its prompt's scores. The prompt's other choices keep theirs."""
        self._prompt_scores, self._scored = [], 0

    def add(self, token: ScoredToken) -> None:
        """Adds the next token and its text, unless it comes after a stop."""
        if self.stopped:
            return
        if not self.generated:
            self.first_token_time = time.monotonic()
        self.generated += 1
        self._tokens.append(token)
        id = token.id
        if self._new_tokens and not self._detokenizer.only_repeats(id):
            self._new_tokens -= 1
        is_last = id in self._stop_ids and self._ends_reply(id)
        if not (is_last and id in self._stops.silent_ids):
            self._text.append(self._scanner.add(self._detokenizer.add(id)))
        if is_last or self._scanner.stopped:
            self.stopped = True
        elif self._new_tokens == 0:
            self.flush()
            self.is_full, self.stopped = not self.stopped, True

    def flush(self) -> None:
        """Takes the text that was held back, since no token follows. It may hold a stop."""
        if not self._scanner.stopped:
            self._text.append(self._scanner.add(self._detokenizer.flush()))
            self._text.append(self._scanner.flush())
            self.stopped = self.stopped or bool(self._scanner.stopped)

    def take_output(self, finish: str | None = None) -> Output:
        """Returns what has been added since the last output."""
        scores: tuple[ScoredToken, ...] = ()
        if self._scored:  # The job outlives this choice, and must not keep the scores.
            scores = tuple(self._prompt_scores[: self._scored])
            self.drop_scores()
        text, tokens = "".join(self._text), tuple(self._tokens)
        self._text, self._tokens = [], []
        return Output(self._index, text, tokens, finish, scores, self.cached_tokens)

    def _ends_reply(self, id: int) -> bool:
        return id in self._stops.ids or self._scanner.is_answer(self._tokenizer.token_text(id))
