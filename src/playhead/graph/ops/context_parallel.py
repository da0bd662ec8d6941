"""The ops that merge what the ranks of a context-parallel group have found among their own keys."""

from dataclasses import dataclass

from playhead.graph.ops.base import Op
from playhead.graph.ops.sparse import PART_TAIL


@dataclass(frozen=True, kw_only=True)
class MergeAttention(Op):
    """Finishes attention from each rank's `SparseAttention` over its shard of the keys.

    The input has each rank's part of every head, in the ranks' order, in which they are added. The
    module's sinks, if it has one, join the softmax. A token with no key gets zeros.
    """

    ranks: int
    value_dim: int

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.ranks // (self.value_dim + PART_TAIL)

    def output_widths(self) -> tuple[int, ...]:
        fits = self.inputs[0].width % (self.ranks * (self.value_dim + PART_TAIL)) == 0
        self.require(fits, "each rank must give a part of each head")
        return (self.heads * self.value_dim,)


@dataclass(frozen=True, kw_only=True)
class MergeSelections(Op):
    """Gives what `Select` would over all the keys, from each rank's best of its own shard."""

    ranks: int

    @property
    def count(self) -> int:
        return self.inputs[0].width // self.ranks // 4

    def output_widths(self) -> tuple[int, ...]:
        self.require(self.inputs[0].width % (4 * self.ranks) == 0, "each rank must give a list")
        return (2 * self.count,)

    @property
    def needs_body(self) -> bool:
        return True
