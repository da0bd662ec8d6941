"""Hyper-connections: a residual of several streams, which each block reads from and writes to."""

from dataclasses import dataclass

from playhead.graph.ops.base import ReplicatedOp
from playhead.graph.ops.cost import Cost, Load

MOST_STREAMS = 8


@dataclass(frozen=True)
class Mixing:
    """How a model's hyper-connections turn their logits into gates."""

    streams: int
    iterations: int  # Of Sinkhorn's normalisation.
    eps: float
    norm_eps: float

    @property
    def gates(self) -> int:
        """For each new stream, the factor of each old one and then that of the block's result."""
        return self.streams * (self.streams + 1)


@dataclass(frozen=True, kw_only=True)
class ReadStreams(ReplicatedOp):
    """Gives a block its input, a weighted sum of the n streams, and the gates of its way back.

    In float32, (a, b, M) = scales * (matrix @ rms(streams)) + bias, of sizes n, n and n x n. The
    weights are sigmoid(a) + eps, and the block's result is to be added 2 sigmoid(b) times. Row i of
    M shares out stream i: it gets a softmax and + eps, and then Sinkhorn's iteration divides by the
    columns' sums + eps, and `iterations` - 1 times by the rows' and the columns'.

    A matrix of only n rows gives no gates. A gate is held as two numbers that add up to it, all the
    leading parts first: in 16 bits the streams' shares would not add up to 1, layer after layer.

    With the three inputs of a `WriteStreams` it does that first, and has its output last.
    """

    mixing: Mixing

    @property
    def width(self) -> int:
        """The width of one stream."""
        return self.inputs[0].width // self.mixing.streams

    @property
    def logits(self) -> int:
        return self.modules[0].weight.shape[0]

    @property
    def gives_gates(self) -> bool:
        return self.logits > self.mixing.streams

    def output_widths(self) -> tuple[int, ...]:
        count, whole = self.mixing.streams, self.inputs[0].width
        self.require(count <= MOST_STREAMS and whole % count == 0, f"it has {count} streams")
        gates = (2 * self.mixing.gates,) if self.gives_gates else ()
        return (self.width, *gates, whole) if self.inputs[1:] else (self.width, *gates)

    def cost(self, load: Load) -> Cost:
        return load.products(self.modules[:1])


@dataclass(frozen=True)
class WriteStreams(ReplicatedOp):
    """Takes the streams, a block's result and the gates of `ReadStreams`, and gives new streams."""

    @property
    def streams(self) -> int:
        return self.inputs[0].width // self.inputs[1].width

    def output_widths(self) -> tuple[int, ...]:
        whole, added, gates = (value.width for value in self.inputs)
        fits = whole % added == 0 and gates == 2 * self.streams * (self.streams + 1)
        self.require(fits, "the gates do not match the streams")
        return (whole,)
