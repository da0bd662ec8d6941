"""Sparse attention: keys are stored, an indexer selects some, and attention reads only those."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from playhead.graph.ops.base import Op, ReplicatedOp
from playhead.graph.ops.cost import Cost, Load
from playhead.graph.ops.rank import Claims, Rank
from playhead.graph.ops.values import ITEM_BYTES, Value
from playhead.graph.state import Paged, Recurrent

PART_TAIL = 8  # The numbers after each head's result over a shard: two, and padding.
NO_MERIT = -(1 << 31)  # Below that of every score.


@dataclass(frozen=True)
class KeyCache:
    """A layer of the pages that holds a key for each `group` of positions, from `first` on.

    A key lies in the page of its group's last position, so no page depends on a later one.

    Under context parallelism, a rank has a `shard`: the keys whose index leaves that remainder by
    `shards`. No two of those end in the same run of `apart` positions, so each run has one row.
    """

    layer: str = field(compare=False)
    width: int
    group: int = 1
    first: int = 0
    window: int = 0  # Only the keys of this many last positions are read; 0 for all.
    is_index: bool = False  # An indexer's keys keep 16 bits, even in an 8-bit cache.
    scale: float = field(default=1.0, compare=False, repr=False)  # Keys are held divided by it.
    shard: int = 0
    shards: int = 1

    @property
    def apart(self) -> int:
        """The positions from one key that it holds to the next."""
        return self.group * self.shards

    @property
    def state(self) -> Paged:
        return Paged(self.width, self.window, self.apart, 2 if self.is_index else 1)

    def dtype(self, cache_dtype: str, activation_dtype: str) -> str:
        if ITEM_BYTES[cache_dtype] >= self.state.least_item_bytes:
            return cache_dtype
        return "bfloat16" if activation_dtype == "bfloat16" else "float16"

    def seen(self, span: range) -> NDArray[np.int64]:
        """Returns how many keys each position of a span may read."""
        whole = (np.arange(span.start, span.stop) + 1 - self.first).clip(0) // self.group
        return np.asarray(whole.clip(max=self.window or span.stop))

    def bytes(self, keys: int, load: Load) -> int:
        return keys * self.width * ITEM_BYTES[self.dtype(load.cache_dtype, "float16")]


class StoredKeys(NamedTuple):
    """What a model file passes from `StoreKeys` to the ops that read its keys."""

    marker: Value
    cache: KeyCache


class Selection(NamedTuple):
    """What a model file passes from `Select` to attention, in the same layer or a later one."""

    indices: Value
    group: int  # The positions that an index stands for.


@dataclass(frozen=True, kw_only=True)
class StoreKeys(ReplicatedOp):
    """Writes its inputs, side by side, to the cache. Only a token that ends a group writes.

    The output holds nothing. The ops that read the keys take it, so the graph shows the dependence.
    """

    cache: KeyCache

    @property
    def layer(self) -> str:
        return self.cache.layer

    @property
    def state(self) -> Paged:
        return self.cache.state

    def output_widths(self) -> tuple[int, ...]:
        self.require(len(self.inputs) in (1, 2), "a key has one part or two")
        self.require(self.cache.group == 1 or not self.cache.window, "a window has no groups")
        return (1,)


@dataclass(frozen=True, kw_only=True)
class Pool(ReplicatedOp):
    """Pools keys by their gates, at each token that ends a group. Other tokens get zeros.

    In each channel, the weights are the softmax over the group of the gates plus the module's
    [place in the group, channel] bias. If groups `overlap`, the inputs are twice as wide as the
    output, and one softmax covers the first halves of the group before and the second of this one.

    Its state is a ring of the last keys and gates, with a piece for each position.
    """

    layer: str = field(compare=False)
    overlap: bool = False
    first: int = 0  # Where the first group starts.
    lookahead: int = 0  # How many of a span's last positions may be computed again.

    @property
    def group(self) -> int:
        return self.modules[0].weight.shape[0]

    @property
    def state(self) -> Recurrent:
        ring = (1 + self.overlap) * self.group - 1 + self.lookahead
        return Recurrent(max(1, ring), 2 * self.inputs[0].width)

    def output_widths(self) -> tuple[int, ...]:
        width, parts = self.common_width(), 1 + self.overlap
        fits = self.modules[0].weight.shape[1] == width and width % parts == 0
        self.require(fits, "the bias does not match the keys")
        return (width // parts,)


@dataclass(frozen=True, kw_only=True)
class Select(ReplicatedOp):
    """The indexer. It takes queries, a weight for each of their heads, and the stored keys.

    A key's score is the sum over heads of weight * relu(query . key). A token gets the `count` best
    keys that it may read, or all if there are no more; of equal scores, the earlier wins.

    A row of the output starts with their indices, rising, as the bits of int32s. It is wide enough
    for those in a 16-bit arena, and only `SparseAttention` may read it.

    Over a shard, a row is for `MergeSelections`: `count` indices, and then their merits, which are
    int32s in the order of the scores. Places that are left over have 0 and `NO_MERIT`, as do all of
    a token that may read no more than `count` keys.
    """

    keys: KeyCache
    count: int
    as_first_draft: bool = False  # It skips every token but that, for `KeepSelection`.

    @property
    def heads(self) -> int:
        return self.inputs[1].width

    def output_widths(self) -> tuple[int, ...]:
        fits = self.inputs[0].width == self.heads * self.keys.width
        self.require(fits, f"each head has a weight, and a query of {self.keys.width}")
        self.require(self.count > 0 and not self.keys.window, "it must pick some of all the keys")
        return ((4 if self.keys.shards > 1 else 2) * self.count,)

    @property
    def needs_body(self) -> bool:
        return True

    def cost(self, load: Load) -> Cost:
        scored = [seen * (seen > self.count) for seen in map(self.keys.seen, load.spans)]
        keys, pairs = sum(int(s[-1]) for s in scored), sum(int(s.sum()) for s in scored)
        keys, pairs = keys // self.keys.shards, pairs // self.keys.shards
        return Cost(self.keys.bytes(keys, load), 2 * pairs * self.inputs[0].width)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Op):
    """Attention of all heads over one head of stored keys, whose first `value_dim` are the values.

    One softmax covers, in this order: the `keys` that a selection names, or without one all of
    them; the `recent` keys; and the module's sinks, if it has one. A token with no key gets zeros.

    It takes queries, their tails if keys are wider than values, the selection, and the markers.

    Over a shard, it reads only the keys that are held, for `MergeAttention`. Each head's result is
    then followed by two numbers whose sum is the logarithm of the sum of exp(score). One of 16 bits
    would be too coarse. The first is near the largest score, or -inf if there is no key.
    """

    scale: float
    value_dim: int
    keys: KeyCache | None
    count: int = 0  # The indices of a selection; 0 for none.
    group: int = 1  # The positions that an index stands for.
    # The keys of its window. Without one, those of the positions whose group is still open.
    recent: KeyCache | None = None
    as_first_draft: bool = False  # Each token counts its keys from its seat's `state_from`.
    was_latent: bool = False  # It stands for a `LatentAttention`.

    @property
    def heads(self) -> int:
        return self.inputs[0].width // self.value_dim

    @property
    def caches(self) -> list[KeyCache]:
        return [cache for cache in (self.keys, self.recent) if cache]

    @property
    def shards(self) -> int:
        return self.caches[0].shards

    @property
    def tail_dim(self) -> int:
        return self.caches[0].width - self.value_dim

    @property
    def tails(self) -> Value | None:
        return self.inputs[1] if self.tail_dim else None

    @property
    def selection(self) -> Value | None:
        return self.inputs[1 + bool(self.tail_dim)] if self.count else None

    @property
    def keys_per_index(self) -> int:
        return self.group // self.keys.group if self.keys else 0

    def most_keys(self, context: int) -> int:
        """Returns the most keys that a token reads."""
        indices = min(context // self.group, self.count or context)
        recent = (self.recent.window or self.group - 1) if self.recent else 0
        return indices * self.keys_per_index + recent

    def output_widths(self) -> tuple[int, ...]:
        q, keys, recent = self.inputs[0], self.keys, self.recent
        alike = len({(cache.width, cache.first, cache.scale) for cache in self.caches}) == 1
        self.require(alike, "it needs keys, all of one width, first position and scale")
        tails = self.tails.width if self.tails else 0
        fits = q.width % self.value_dim == 0 and tails == self.heads * self.tail_dim
        self.require(fits, f"each query, with its tail, must match keys of {self.caches[0].width}")
        self.require(not keys or keys.group in (1, self.group), "its selection has other groups")
        self.require(not (keys and keys.window), "only its recent keys may have a window")
        self.require(not recent or recent.group == 1, "its recent keys may not be pooled")
        self.require(all(m.weight.shape == (self.heads,) for m in self.modules), "a sink a head")
        return (q.width + self.heads * PART_TAIL * (self.shards > 1),)

    @property
    def needs_body(self) -> bool:
        return True

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, 1

    def claim(self, rank: Rank) -> Claims:
        by_head = self.inputs[0], self.tails, self.outputs[0]
        return {value: rank.even(value.width) for value in by_head if value}

    def shard(self, rank: Rank) -> Self:
        sinks = tuple(module.of_outputs(rank.even(self.heads)) for module in self.modules)
        return replace(self, modules=sinks)

    def cost(self, load: Load) -> Cost:
        """The least that a span reads is its last token's keys."""
        keys, pairs, cache = 0, 0, self.caches[0]
        for span in load.spans:
            positions = KeyCache("", 0, first=cache.first).seen(span)
            indices, open_group = np.divmod(positions, self.group)
            read = indices.clip(max=self.count or span.stop) * self.keys_per_index
            if self.recent:
                read += self.recent.seen(span) if self.recent.window else open_group
            keys, pairs = keys + int(read[-1]), pairs + int(read.sum())
        keys, pairs = keys // self.shards, pairs // self.shards
        by_pair = self.heads * (cache.width + self.value_dim)
        return Cost(cache.bytes(keys, load), 2 * pairs * by_pair)
