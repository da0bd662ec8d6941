"""The ops in which each row of the output comes from one row of the inputs."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from playhead.graph.ops.base import Op, ReplicatedOp
from playhead.graph.ops.rank import Claims, Rank


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """Normalises each run of the input that is as long as the weight.

    A second input is added to the first beforehand, and their sum is a second output.
    """

    eps: float

    takes_adapters = True

    @property
    def size(self) -> int:
        return self.modules[0].weight.size

    def output_widths(self) -> tuple[int, ...]:
        width = self.common_width()
        self.require(width % self.size == 0, f"runs of {self.size} do not divide the row")
        return (width,) * len(self.inputs)

    def claim(self, rank: Rank) -> Claims:
        return rank.alike(*self.inputs, *self.outputs)

    def gives_partial_sums(self, rank: Rank) -> bool:
        """With whole experts, one rank has all of an expert's result. The others' zeros stay so."""
        x = self.inputs[0]
        is_whole = x in rank.experts_in and rank.in_expert_group.count == 1
        return is_whole and x in rank.partial_sums and x.width // rank.experts_in[x] == self.size

    def needs_gathering(self, rank: Rank) -> bool:
        own = rank.columns.get(self.inputs[0])
        return own is not None and len(own) < len(np.unique(own // self.size)) * self.size

    def shard(self, rank: Rank) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class LayerNorm(ReplicatedOp):
    """Centres and normalises a row, then applies the module's weight and bias."""

    eps: float

    def output_widths(self) -> tuple[int, ...]:
        self.require(self.modules[0].weight.size == self.inputs[0].width, "the weight differs")
        return (self.inputs[0].width,)


@dataclass(frozen=True)
class Add(Op):
    """The sum of two inputs. Passes fuse it into a linear or a norm."""

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    def claim(self, rank: Rank) -> Claims:
        return rank.alike(*self.inputs, *self.outputs)

    def gives_partial_sums(self, rank: Rank) -> bool:
        return rank.partial_sums.issuperset(self.inputs)

    def shard(self, rank: Rank) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class Gated(Op):
    """silu(gate) * up, or the same with the tanh form of GELU."""

    gelu: bool = False
    limit: float = math.inf  # The most that `gate` may be, and the size of `up`.

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    def claim(self, rank: Rank) -> Claims:
        """Unless its inputs are cut by head, it is an MLP, whose columns the ranks share out."""
        values = (*self.inputs, *self.outputs)
        return rank.alike(*values) or rank.inner(*values)

    def shard(self, rank: Rank) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class Split(Op):
    """Cuts each head of the input into a part for each output."""

    sizes: tuple[int, ...]  # Of the parts of one head.
    heads: int = 1

    def output_widths(self) -> tuple[int, ...]:
        widths = tuple(self.heads * size for size in self.sizes)
        self.require(sum(widths) == self.inputs[0].width, f"its parts are {list(widths)}")
        return widths

    def claim(self, rank: Rank) -> Claims:
        return rank.joined(self.inputs[0], self.outputs, self.heads)

    def shard(self, rank: Rank) -> Self:
        if (own := rank.columns.get(self.inputs[0])) is None:
            return self
        heads = len(np.unique(own // sum(self.sizes)))
        return replace(self, heads=heads, sizes=tuple(rank.width(v) // heads for v in self.outputs))


@dataclass(frozen=True)
class Join(Op):
    """Lays its inputs side by side."""

    def output_widths(self) -> tuple[int, ...]:
        return (sum(value.width for value in self.inputs),)

    def claim(self, rank: Rank) -> Claims:
        return rank.joined(self.outputs[0], self.inputs)

    def shard(self, rank: Rank) -> Self:
        return self
