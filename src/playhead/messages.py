"""What passes between the step loop and its readers, which may be in other processes.

A reader numbers its own requests. The loop knows no text, so a request that a stop string can end
is *watched*: its reader answers each report of its tokens with `Checked`, and until then the loop
neither counts those tokens nor says that the request has ended.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from playhead.core.scheduler.request import Finish
from playhead.errors import EngineError
from playhead.step import Sampling, ScoredTokens, Supplied


class Ban(NamedTuple):
    """Tokens that may not be among the first `length` of a reply."""

    ids: NDArray[np.uint32]
    length: int


@dataclass(frozen=True)
class Order:
    """A request for one choice of a reply."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int]
    cache_salt: str | None
    score_prompt: bool
    adapter: str | None  # By digest.
    vocab: int
    supplied: Sequence[Supplied]
    bans: Sequence[Ban]
    watched: bool


class Submission(NamedTuple):
    """The requests of one job. If one of them fails, they all do."""

    numbers: range
    arrived: float  # By `time.monotonic`, which the processes of one machine share.
    orders: Sequence[Order]


class Cancel(NamedTuple):
    """Ends requests whose replies nobody wants."""

    numbers: range


class Abort(NamedTuple):
    """Ends requests, each with a last output."""

    numbers: range


class Checked(NamedTuple):
    """The answer to the oldest report that needs a check."""

    stops: Mapping[int, int]  # For each request that its text has ended, the tokens that it keeps.


Control = Cancel | Abort | Checked


class End(NamedTuple):
    """The last word on a request. The metrics and the queue's count have taken it in already."""

    reason: Finish
    error: EngineError | None = None


@dataclass(slots=True)
class Report:
    """All that has happened to one reader's requests in a step, or between two steps."""

    cached_tokens: dict[int, int] = field(default_factory=dict)  # Of those that have started.
    prompt_scores: dict[int, ScoredTokens] = field(default_factory=dict)
    numbers: Sequence[int] = ()  # The request of each of `tokens`.
    tokens: ScoredTokens | None = None
    needs_check: bool = False
    closing: list[int] = field(default_factory=list)  # Watched, and with no more tokens to come.
    ends: dict[int, End] = field(default_factory=dict)
    failure: EngineError | None = None  # The loop has stopped, and this is its last report.
