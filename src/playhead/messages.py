"""The messages between a front end and the core. All are plain data, and can be pickled.

A front end sends a `Submission` of requests, then any `Control` calls about them, and gets a
`Report` for each step. It chooses its own request ids.

The core knows no text, so a request that a stop string can end is *watched*: its front end answers
each report of its tokens with `StopsChecked`. Until then the core neither counts those tokens nor
says that the request has ended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.errors import EngineError
from playhead.step import Sampling, ScoredTokens, TextParts

Finish = Literal["stop", "length", "abort", "cancelled", "error"]
# The host and any port of the prefill server that a router has chosen for a request.
PrefillHint = tuple[str, int | None]
# What a pause does to running requests: ends them now, lets them end, or freezes them without or
# with their KV cache.
PauseMode = Literal["abort", "wait", "retract", "in_place"]

FIRST_WEIGHT_VERSION = "default"  # As SGLang and vLLM have it.


@dataclass(frozen=True)
class Handle:
    """The key of an object that stays in the core's process, such as a grammar's matcher.

    The core keeps the object for as long as the handle that it gave out is alive.
    """

    key: int

    def __reduce__(self) -> tuple[object, ...]:
        return Handle, (self.key,)


class AdapterRef(NamedTuple):
    """One version of a LoRA adapter's weights."""

    digest: str
    handle: Handle


class MediaRef(NamedTuple):
    """An encoded image or clip, whose tokens begin at position `start` of a prompt."""

    start: int
    handle: Handle


# For each way in which a healed reply may have begun, the tokens that may come next. A reply
# whose tokens are not listed is free.
Spellings = Mapping[tuple[int, ...], NDArray[np.uint32]]


class Ban(NamedTuple):
    """Tokens that may not be among the first `length` of a reply."""

    ids: NDArray[np.uint32]
    length: int


class Segment(NamedTuple):
    """Tokens that follow those of another segment, in a tree of continuations to score.

    Its scores are the logprobs of its last `rows` - 1 tokens, and then of each of `following`.
    """

    parent: int  # The index of an earlier one, or -1 if it starts with the prompt's first token.
    tokens: Sequence[int]
    following: Sequence[int]  # Each as the token after its last.
    rows: int
    first_score: int  # Where its scores start in the request's vector.


@dataclass(frozen=True)
class CoreRequest:
    """A request for one choice of a reply, in token ids and numbers."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int]
    cache_salt: str | None
    score_prompt: bool
    vocab: int
    bans: Sequence[Ban]
    watched: bool
    adapter: AdapterRef | None
    media: Sequence[MediaRef]
    matcher: Handle | None  # Of its grammar, for this request alone.
    spellings: Spellings | None = None  # Of the prompt's end, if token healing has taken that off.
    # Ranges of the prompt, rising, that are computed in one step. None may be longer than a step.
    uncut: Sequence[tuple[int, int]] = ()
    tenant: str = ""  # Tenants get equal shares of the engine.
    priority: int | None = None  # As the client gave it.
    parts: TextParts | None = None  # If it is pooled: its one row then gives a vector, not a token.
    score_from: int = 0  # With `score_prompt`, only the tokens after this position are scored.
    allowed: NDArray[np.uint32] | None = None  # The only ids that it may draw.
    segments: Sequence[Segment] = ()  # With any it draws nothing, and their scores are its vector.
    prefill_hint: PrefillHint | None = None


class Submission(NamedTuple):
    """The requests of one job. If one of them fails, they all do."""

    request_ids: range
    arrived: float  # By `time.monotonic`, which the processes of one machine share.
    requests: Sequence[CoreRequest]
    share: int  # The submissions of one call have the same, and get one fair share together.


class Cancel(NamedTuple):
    """Ends requests whose replies nobody wants."""

    request_ids: range


class Abort(NamedTuple):
    """Ends requests, each with a last output."""

    request_ids: range


class StopsChecked(NamedTuple):
    """The answer to the oldest report that needs a check for stop strings."""

    stops: Mapping[int, int]  # For each request that its text has ended, the tokens that it keeps.
    full: Sequence[int] = ()  # Those among them that have reached their length: healed ones.


Control = Cancel | Abort | StopsChecked


class End(NamedTuple):
    """How a request has ended. The metrics and the queue's count already include it."""

    reason: Finish
    error: EngineError | None = None


@dataclass(slots=True)
class Report:
    """A step's outputs for one front end, or what has happened between two steps."""

    cached_tokens: dict[int, int] = field(default_factory=dict)  # Of requests that have started.
    rescored: list[int] = field(default_factory=list)  # Their prompts' scores so far are void.
    prompt_scores: dict[int, ScoredTokens] = field(default_factory=dict)
    vectors: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    request_ids: Sequence[int] = ()  # The request of each of `tokens`.
    tokens: ScoredTokens | None = None
    needs_check: bool = False
    closing: list[int] = field(default_factory=list)  # Watched, and with no more tokens to come.
    ends: dict[int, End] = field(default_factory=dict)
    weight_version: str | None = None  # Of this report and all later ones, if that has changed.
    failure: EngineError | None = None  # The step loop has stopped, and this is its last report.

    def add_prompt_scores(self, id: int, scores: ScoredTokens) -> None:
        earlier = self.prompt_scores.get(id)
        self.prompt_scores[id] = ScoredTokens.join([earlier, scores]) if earlier else scores


class ServedWeights(NamedTuple):
    """Which weights an engine serves."""

    version: str = FIRST_WEIGHT_VERSION
    path: str = ""  # Empty until they have been updated.


class Status(NamedTuple):
    """The step loop's health and load."""

    closed: EngineError | None  # What a request gets, once the loop has stopped.
    fault: str | None
    unfinished: int
    running: int
    waiting: int
    waiting_tokens: int
    used_tokens: int
    capacity_tokens: int
    is_paused: bool = False
    weights: ServedWeights = ServedWeights()
    split_problems: Sequence[str] = ()  # What keeps a prefill or decode server from its role.


class Sample(NamedTuple):
    """One line of Prometheus's text format."""

    name: str
    labels: dict[str, str]
    value: float


class Table(NamedTuple):
    """Series of one metric, by columns. Thousands are quick to collect and to pickle this way."""

    labels: Mapping[str, Sequence[str]]
    values: Sequence[float]


class MetricFamily(NamedTuple):
    """A Prometheus metric with its present samples."""

    name: str
    meaning: str
    kind: str
    samples: list[Sample]
    table: Table | None = None  # More of them.
