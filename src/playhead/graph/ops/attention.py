"""RoPE, and the forms of attention over the KV cache."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from playhead.graph.ops.base import Op, ReplicatedOp
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.ops.values import ITEM_BYTES, Module, Weight
from playhead.graph.state import Paged

# RoPE's one set, or LongRoPE's short and long ones, between which a seat's `long_rope` chooses.
FrequencySets = tuple[tuple[float, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Angles(ReplicatedOp):
    """scale * (cos | sin) of each token's position times each frequency."""

    frequencies: FrequencySets
    scale: float
    short_context: int = 0  # With two sets, the longest sequence that takes the first.
    shift: int = 0  # Is added to each position.
    # For each frequency, which of the token's `rope_offsets` is added too. Empty for none.
    axes: tuple[int, ...] = ()

    def output_widths(self) -> tuple[int, ...]:
        pairs = len(self.frequencies[0])
        self.require(len(self.axes) in (0, pairs), "each frequency has an axis, or none has")
        return (2 * pairs,)

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Rope(Op):
    """Rotates the start of each head by the second input's n angles, as the pairs (i, i + n).

    If `interleaved`, they are read from the places (2i, 2i + 1). With `at_end` as well, those are
    among the head's last 2n places, and stay there.
    """

    head_dim: int
    interleaved: bool
    at_end: bool = False

    def output_widths(self) -> tuple[int, ...]:
        x, *angles = self.inputs
        fits = x.width % self.head_dim == 0 and all(a.width <= self.head_dim for a in angles)
        self.require(fits, f"its heads have {self.head_dim} dimensions")
        self.require(self.interleaved or not self.at_end, "pairs at the end are interleaved")
        return (x.width,)

    def claim(self, rank: Rank) -> Claims:
        return rank.alike(self.inputs[0], self.outputs[0])

    def shard(self, rank: Rank) -> Self:
        return self


@dataclass(frozen=True, kw_only=True)
class FusedRope(Rope):
    """`Rope` with its `Angles` inside."""

    frequencies: FrequencySets
    magnitude: float
    shift: int = 0
    axes: tuple[int, ...] = ()

    @property
    def needs_body(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class Attention(Op):
    """Writes keys and values to its layer's part of the pages, then attends over the past.

    Several that have one `layer`, and the same keys and values, share that part.

    With sinks, its last module has a score for each query head, which joins the softmax unscaled
    and has no value.
    """

    layer: str = field(compare=False)
    scale: float
    key_heads: int = 1
    window: int = 0  # The keys that a token sees, its own included; 0 for all.
    first_key: int = 0  # Earlier positions are never seen.
    has_sinks: bool = False
    # An FP8 cache holds each number over its scale. They are each key head's for keys and then for
    # values, or one for a latent and its tail. Empty for ones.
    cache_scales: tuple[float, ...] = field(default=(), compare=False, repr=False)
    # A token also sees the `token_ahead` keys after its own. A window bounds only its past.
    two_way: bool = False

    @property
    def sinks(self) -> Weight | None:
        return self.modules[-1].weight if self.has_sinks else None

    @property
    def head_dim(self) -> int:
        return self.inputs[1].width // self.key_heads

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.head_dim

    def output_widths(self) -> tuple[int, ...]:
        q, k, v = (value.width for value in self.inputs)
        self.require(k == v and k % self.key_heads == 0, f"it has {self.key_heads} key heads")
        self.require(q % k == 0, "the key heads do not divide the query heads")
        return (q,)

    @property
    def state(self) -> Paged:
        return Paged(self.inputs[1].width + self.inputs[2].width, self.window)

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.key_heads

    def claim(self, rank: Rank) -> Claims:
        q, k, v = self.inputs
        queries, keys = rank.even(q.width), rank.heads(self.key_heads, self.head_dim)
        return {q: queries, k: keys, v: keys, self.outputs[0]: queries}

    def shard(self, rank: Rank) -> Self:
        modules = self.modules
        if self.has_sinks:
            modules = (*modules[:-1], modules[-1].of_outputs(rank.even(self.heads)))
        scales, own = self.cache_scales, rank.heads(self.key_heads, 1)
        if len(scales) > 1:
            scales = tuple(scales[i] for i in (*own, *own + self.key_heads))
        return replace(self, key_heads=len(own), modules=modules, cache_scales=scales)

    def cost(self, load: Load) -> Cost:
        keys, pairs = self.keys_and_pairs([s for s in load.spans if not load.is_expanded(s)])
        # Only MLA has a fourth input, the queries' tails.
        by_query = sum(value.width for value in (self.inputs[0], *self.inputs[3:], *self.outputs))
        return Cost(keys * self.state.numbers * ITEM_BYTES[load.cache_dtype], 2 * pairs * by_query)

    def keys_and_pairs(self, spans: list[range]) -> tuple[int, int]:
        """Returns how many keys the spans read, and how many times a token meets a key."""
        keys = pairs = 0
        for span in spans:
            seen = np.arange(span.start + 1, span.stop + 1).clip(max=self.window or span.stop)
            keys, pairs = keys + int(seen[0]) + len(seen) - 1, pairs + int(seen.sum())
        return keys, pairs


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """MLA, absorbed. It takes queries, a latent, the rest of the key, and the rest of each query.

    Every head has the latent as its value, and as the start of its key.
    """

    def output_widths(self) -> tuple[int, ...]:
        q, latent, k_tail, q_tail = (value.width for value in self.inputs)
        fits = q % latent == 0 and q_tail == self.heads * k_tail
        self.require(fits, "each query must match the latent, and its tail the key's")
        return (q,)

    def claim(self, rank: Rank) -> Claims:
        by_head = self.inputs[0], self.inputs[3], self.outputs[0]
        return {value: rank.even(value.width) for value in by_head}


@dataclass(frozen=True, kw_only=True)
class RotaryAttention(Attention):
    """Attention that first applies its two `norms`, if any, and RoPE to queries and keys.

    It may overwrite the queries.
    """

    frequencies: FrequencySets
    magnitude: float
    eps: float

    takes_adapters = True

    @property
    def norms(self) -> tuple[Module, ...]:
        return self.modules[: len(self.modules) - self.has_sinks]


@dataclass(frozen=True, kw_only=True)
class ExpandedAttention(Op):
    """MLA without absorption, for the long spans that its `LatentAttention` then leaves out.

    It takes queries and their tails, expands the cached latents into each head's keys and values,
    and writes those spans' rows of its third input, in which the other spans have their results.
    """

    heads: int
    absorbed: LatentAttention = field(compare=False)
    keys: tuple[Weight, ...] = field(compare=False)  # For each head.
    values: tuple[Weight, ...] = field(compare=False)

    @property
    def key_dim(self) -> int:
        return self.inputs[0].width // self.heads

    @property
    def value_dim(self) -> int:
        return self.inputs[2].width // self.heads

    def output_widths(self) -> tuple[int, ...]:
        return ()

    @property
    def needs_body(self) -> bool:
        return True

    def cost(self, load: Load) -> Cost:
        keys, pairs = self.absorbed.keys_and_pairs([*filter(load.is_expanded, load.spans)])
        products = pairs * sum(value.width for value in self.inputs)
        products += keys * sum(weight.size for weight in (*self.keys, *self.values))
        return Cost(keys * self.absorbed.state.numbers * ITEM_BYTES[load.cache_dtype], 2 * products)
