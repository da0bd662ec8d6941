"""The ops of trained drafters, such as EAGLE-3 and DFlash. `mtp.py` has two more that they use."""

from dataclasses import dataclass, field, replace
from typing import Self

from playhead.graph.ops.attention import Attention
from playhead.graph.ops.base import Op, ReplicatedOp
from playhead.graph.ops.edges import Sample
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.state import Paged

MOST_CANDIDATES = 64
ABSENT_LOGIT = -30_000.0  # It is never drawn, and every type of float holds it.


@dataclass(frozen=True, kw_only=True)
class FillPages(Op):
    """Writes keys and values to its layer's part of the pages, for another graph's `Attention`."""

    layer: str = field(compare=False)
    key_heads: int
    window: int = 0

    @property
    def reader(self) -> Attention:
        """An attention with the same part of the pages, by which a backend finds and writes it."""
        k, v = self.inputs
        heads, window = self.key_heads, self.window
        return Attention((k, k, v), layer=self.layer, scale=1, key_heads=heads, window=window)

    def output_widths(self) -> tuple[int, ...]:
        fits = self.common_width() % self.key_heads == 0
        self.require(fits, f"it has {self.key_heads} key heads")
        return ()

    @property
    def state(self) -> Paged:
        return self.reader.state

    def claim(self, rank: Rank) -> Claims:
        return dict.fromkeys(self.inputs, rank.heads(self.key_heads, self.reader.head_dim))

    def shard(self, rank: Rank) -> Self:
        return replace(self, key_heads=rank.head_count(self.key_heads))


@dataclass(frozen=True, kw_only=True)
class Shift(ReplicatedOp):
    """Gives each token the row of the one `by` places before it in its span, or zeros."""

    by: int  # Below 0 for a later token.

    def output_widths(self) -> tuple[int, ...]:
        return (self.common_width(),)

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True)
class WidenLogits(ReplicatedOp):
    """Turns the logits of a drafter's smaller vocabulary into those of the model's.

    For each of the model's ids, its module has the input's column, or -1 for `ABSENT_LOGIT`.
    """

    def output_widths(self) -> tuple[int, ...]:
        return (self.modules[0].weight.size,)


@dataclass(frozen=True, kw_only=True)
class ChoosePath(Sample):
    """DFlash2's selector, which draws a span's rows in turn, each given the token before it.

    It takes logits and a row h. Its modules are two codebooks, P and S, with a row for each id. Of
    the `candidates` ids with the largest logits, id i scores logit[i] + sum(P[before] * h * S[i]).
    The draw has the seat's temperature and `Sample`'s noise, and its logprob is among those ids.
    """

    candidates: int

    @property
    def vocab(self) -> int:
        return self.modules[0].weight.shape[0]

    def output_widths(self) -> tuple[int, ...]:
        shape = self.vocab, self.inputs[1].width
        self.require(all(m.weight.shape == shape for m in self.modules), "a codebook is misshapen")
        most = min(MOST_CANDIDATES, self.vocab)
        self.require(0 < self.candidates <= most, f"it takes at most {most} candidates")
        return ()
