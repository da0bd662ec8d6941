"""The pass that shards by position the caches which tensor parallelism leaves copied.

It takes a rank's share of a graph. Ranks form groups of `--dcp-size` neighbours, and the ranks of a
group take turns to hold a sequence's keys. So each has an even part of every page, and a page's
number means the same to all.

Each attends with all the group's heads over its own keys, and sends each head's part to the rank
that has that head. Each indexer selects among its own keys, and all merge those lists.
"""

from collections.abc import Set
from dataclasses import replace
from itertools import count

from playhead.graph import ops
from playhead.graph.ops import ElementwiseStep, Graph, KeyCache, Op, Value

_WIDEST_HEAD = 256  # A GPU's shared memory holds no tile of wider keys beside their values.
_TIMES_ZERO = (
    ElementwiseStep("input"),
    ElementwiseStep("constant"),
    ElementwiseStep("multiply", 0, 1),
)


def has_latents(graph: Graph) -> bool:
    """Whether all the heads of some layer read the same keys, so that any ranks can share them."""
    return any(isinstance(op, ops.LatentAttention | ops.SparseAttention) for op in graph.body)


def is_context_sharded(graph: Graph) -> bool:
    return any(isinstance(op, ops.StoreKeys) and op.cache.shards > 1 for op in graph.body)


def copied_layers(graph: Graph, drafting: Graph | None, ranks: int, size: int) -> set[str]:
    """Names a whole model's `Attention` layers of which a group's ranks would hold the same keys.

    It leaves out those that only `Attention` can read: two-way, very wide, or a trained drafter's.
    """

    def is_shared_out(op: ops.Attention) -> bool:
        fits = isinstance(op, ops.LatentAttention) or op.head_dim <= _WIDEST_HEAD
        return fits and ranks % (op.key_heads * size) == 0 and not op.two_way

    listed = graph.body + (drafting.body if drafting else ())
    copied = {op.layer for op in listed if isinstance(op, ops.Attention) and is_shared_out(op)}
    return copied - {op.layer for op in listed if isinstance(op, ops.FillPages)}


def shard_context(graph: Graph, layers: Set[str], rank: int, size: int) -> Graph:
    """Shards those `layers`, and every cache of sparse attention's."""
    if not (layers or has_latents(graph)):
        return graph
    sharder = _ContextSharder(graph, rank % size, size)
    for op in graph.body:
        if isinstance(op, ops.Attention) and op.layer in layers:
            sharder.add_attention(op)
        else:
            sharder.add(op)
    # The model's own step only fills an MTP layer's pages, which takes no queries.
    return replace(graph, body=tuple(sharder.body)).pruned()


class _ContextSharder:
    """Builds the new body, an op at a time."""

    def __init__(self, graph: Graph, shard: int, shards: int) -> None:
        self.body: list[Op] = []
        self._shard = shard
        self._shards = shards
        self._indices = count(1 + max(value.index for op in graph.ops for value in op.outputs))

    def add(self, op: Op) -> None:
        if isinstance(op, ops.StoreKeys):
            self.body.append(replace(op, cache=self._own(op.cache)))
        elif isinstance(op, ops.Select):
            lists = self._exchanged(replace(op, keys=self._own(op.keys)), gathers=True)
            self.body.append(ops.MergeSelections(lists, op.outputs, ranks=self._shards))
        elif isinstance(op, ops.SparseAttention):
            queries = op.inputs[: 1 + bool(op.tails)]
            self._attend(op, self._gathered(queries), op.inputs[len(queries) :])
        elif isinstance(op, ops.DeltaRule):  # Or its pieces would keep the blocks from shrinking.
            self.body.append(op.cut(self._shards))
        else:
            self.body.append(op)

    def add_attention(self, op: ops.Attention) -> None:
        """Adds it as sparse attention that selects nothing, whose kernels find keys anywhere."""
        q, k, v, *tails = op.inputs
        queries, stored = self._gathered((q, *tails)), (k, v)
        if not tails:  # A stored key starts with its value, which here must add nothing to a score.
            zeros = self._record(ops.Elementwise(queries, steps=_TIMES_ZERO))
            queries, stored = (*zeros, *queries), (v, k)
        scale = max(op.cache_scales, default=1.0)
        cache = KeyCache(op.layer, k.width + v.width, 1, op.first_key, op.window, scale=scale)
        marker = self._record(ops.StoreKeys(stored, cache=self._own(cache)))
        sparse = ops.SparseAttention(
            (),
            op.outputs,
            op.modules,
            scale=op.scale,
            value_dim=op.head_dim,
            keys=None if op.window else cache,
            recent=cache if op.window else None,
            was_latent=bool(tails),
        )
        self._attend(sparse, queries, marker)

    def _attend(
        self, op: ops.SparseAttention, queries: tuple[Value, ...], others: tuple[Value, ...]
    ) -> None:
        keys, recent = (cache and self._own(cache) for cache in (op.keys, op.recent))
        own = replace(op, inputs=(*queries, *others), modules=(), keys=keys, recent=recent)
        parts, ranks = self._exchanged(own, gathers=False), self._shards
        merge = ops.MergeAttention(
            parts, op.outputs, op.modules, ranks=ranks, value_dim=op.value_dim
        )
        self.body.append(merge)

    def _gathered(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        """Returns each value with the columns of the whole group, by one collective for all."""
        joined = self._record(ops.Join(values)) if len(values) > 1 else values
        gathered = self._record(ops.AllToAll(joined, ranks=self._shards, gathers=True))
        if len(values) == 1:
            return gathered
        sizes = tuple(value.width for value in values)
        return self._record(ops.Split(gathered, sizes=sizes, heads=self._shards))

    def _exchanged(self, op: Op, gathers: bool) -> tuple[Value, ...]:
        return self._record(ops.AllToAll(self._record(op), ranks=self._shards, gathers=gathers))

    def _own(self, cache: KeyCache) -> KeyCache:
        return replace(cache, shard=self._shard, shards=self._shards)

    def _record(self, op: Op) -> tuple[Value, ...]:
        """Adds an op with new outputs, and returns them."""
        outputs = tuple(Value(next(self._indices), width) for width in op.output_widths())
        self.body.append(replace(op, outputs=outputs))
        return outputs
