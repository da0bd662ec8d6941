"""The ops that choose a row's experts and add up their results. `Grouped` runs them."""

from dataclasses import dataclass

from playhead.graph.ops.base import ReplicatedOp
from playhead.graph.ops.rank import Rank

ID_BASE = 256  # An expert's id is two digits, which any type of float holds.


@dataclass(frozen=True)
class Routing:
    """How a router's logits become scores, and among which groups of experts it chooses."""

    groups: int = 1
    kept_groups: int = 1
    sigmoid: bool = False  # Or softmax. A group's merit is then its best two, not its best one.
    normalises: bool = False
    scale: float = 1


@dataclass(frozen=True, kw_only=True)
class Route(ReplicatedOp):
    """Chooses experts by their scores plus the module's weight, among the best groups of them.

    It gives their scores, and their ids as all the low digits and then all the high ones.
    """

    chosen: int
    routing: Routing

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
