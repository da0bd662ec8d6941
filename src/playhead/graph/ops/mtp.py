"""The ops that carry hidden states and selections from one step to the next, for an MTP layer."""

from dataclasses import dataclass, field

from playhead.graph.ops.base import ReplicatedOp
from playhead.graph.state import Recurrent

_LAYER = "hidden"  # A model and its graph for drafting share one ring.


@dataclass(frozen=True, kw_only=True)
class SaveHidden(ReplicatedOp):
    """Saves the input at each sequence's last few positions, for a later `PreviousHidden`."""

    positions: int
    layer: str = field(default=_LAYER, compare=False)

    def output_widths(self) -> tuple[int, ...]:
        return ()

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.positions, self.inputs[0].width)


@dataclass(frozen=True, kw_only=True)
class PreviousHidden(ReplicatedOp):
    """The input at the position before each token, or what was saved of it. Zeros at position 0."""

    width: int
    layer: str = field(default=_LAYER, compare=False)  # Of the `SaveHidden` that it reads.

    def output_widths(self) -> tuple[int, ...]:
        self.require(all(x.width == self.width for x in self.inputs), f"it gives {self.width}")
        return (self.width,)

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class KeepSelection(ReplicatedOp):
    """Gives each token the first draft's row of a `Select`, which it saves for the next steps.

    The first draft is the token at its seat's `state_from`, where drafts leave the state.
    """

    layer: str = field(compare=False)

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    @property
    def state(self) -> Recurrent:
        return Recurrent(1, self.inputs[0].width // 2)
