"""The ops at a step's edges: what comes in with it, the way to the head, other ranks, the draw."""

from dataclasses import dataclass

from playhead.graph.ops.base import Op, ReplicatedOp


@dataclass(frozen=True)
class InputEmbeddings(ReplicatedOp):
    """Replaces the rows of the tokens whose embeddings come with the step, such as audio's."""

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True)
class TakeRows(ReplicatedOp):
    """Brings the tokens that need logits from the body into the head."""

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    @property
    def picks(self) -> bool:
        """Whether a row is one token's, so that the ops before it may as well come after it."""
        return True


@dataclass(frozen=True, kw_only=True)
class Collective(Op):
    """The sum of every rank's input, or if it `gathers`, those inputs side by side."""

    ranks: int
    gathers: bool

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width() * (self.ranks if self.gathers else 1),)


@dataclass(frozen=True, kw_only=True)
class AllToAll(Collective):
    """A collective within each group of `ranks` neighbouring ranks, which changes no bit.

    The input has an equal part for each of them, or if it `gathers`, one that is for all. The
    output is what each has for this rank, side by side.
    """


@dataclass(frozen=True)
class Sample(ReplicatedOp):
    """Scores or draws the next token of each row."""

    def output_widths(self) -> tuple[int, ...]:
        return ()
