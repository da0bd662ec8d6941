"""The ops of embedding and reranking models, whose steps give vectors and not tokens."""

from dataclasses import dataclass
from typing import Literal

from playhead.graph.ops.base import ReplicatedOp
from playhead.graph.ops.edges import TakeRows

PoolMode = Literal["first", "max", "mean", "sqrt_mean", "weighted_mean"]


@dataclass(frozen=True, kw_only=True)
class AddPlaces(ReplicatedOp):
    """Adds an encoder's learnt rows for each token's position and type, from its two modules.

    A token's type is 1 from its seat's `second_text` on, if the table has such a row.
    """

    shift: int = 0  # The row of position 0.

    def output_widths(self) -> tuple[int, ...]:
        width = self.common_width()
        self.require(all(m.weight.shape[1] == width for m in self.modules), "the tables differ")
        return (width,)

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class PoolRows(TakeRows):
    """Pools each row's text, from its seat's `pool_from` to the row's token, in order.

    The text must be whole in the step. A `weighted_mean` counts position i as i + 1 times, and a
    `sqrt_mean` divides the sum by the square root of the count.
    """

    mode: PoolMode

    @property
    def picks(self) -> bool:
        return self.mode == "first"


@dataclass(frozen=True)
class Emit(ReplicatedOp):
    """Ends the head in place of `Sample`: each row is the step's result, in float32."""

    def output_widths(self) -> tuple[int, ...]:
        return ()
