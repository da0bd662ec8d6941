"""The ops that choose a row's experts and add up their results. `Grouped` runs them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from playhead.graph.ops.base import ReplicatedOp
from playhead.graph.ops.rank import Rank

T = TypeVar("T")

ID_BASE = 256  # An expert's id is two digits, which any type of float holds.


@dataclass(frozen=True)
class Routing:
    """How a router's logits become scores, and among which groups of experts it chooses."""

    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # Or softmax. A group's merit is then its best two, not its best one.
    normalises: bool = False
    scale: float = 1
    softplus: bool = False  # The scores are neither, but the square roots of softplus.

    @property
    def has_bias(self) -> bool:
        return self.sigmoid or self.softplus


@dataclass(frozen=True, kw_only=True)
class Route(ReplicatedOp):
    """Chooses experts by their scores, among the best groups of them.

    It gives their scores, and their ids as all the low digits and then all the high ones. Unless
    scores are a softmax, its first module is a bias that counts in the choice only. A further one
    has a factor for each expert's score, which is applied last.

    If it goes `by_token`, its one module has a row of experts for each token id instead. An id that
    only an adapter has takes the last row.
    """

    chosen: int
    routing: Routing
    by_token: bool = False

    @property
    def needs_body(self) -> bool:
        return self.by_token

    def bias_and_scales(self, vectors: Sequence[T]) -> tuple[T | None, T | None]:
        """Tells apart its modules' weights, in whatever form a backend holds them."""
        if self.by_token:
            return None, None
        has_bias = self.routing.has_bias
        return vectors[0] if has_bias else None, vectors[-1] if len(vectors) > has_bias else None

    def output_widths(self) -> tuple[int, ...]:
        self.require(self.chosen <= self.inputs[0].width, f"it cannot choose {self.chosen}")
        return self.chosen, 2 * self.chosen


@dataclass(frozen=True)
class Combine(ReplicatedOp):
    """Adds up the runs of the first input, weighted by the second."""

    def output_widths(self) -> tuple[int, ...]:
        width, left = divmod(self.inputs[0].width, self.inputs[1].width)
        self.require(not left, "the weights do not divide the row")
        return (width,)

    def gives_partial_sums(self, rank: Rank) -> bool:
        return [value in rank.partial_sums for value in self.inputs] == [True, False]
