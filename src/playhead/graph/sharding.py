"""The pass that keeps one rank's share of a graph. Only it adds collectives.

A rank has some of the heads and some of each MLP's inner columns. The linears that make those keep
only their rows, and the linears that read them keep only their columns, which leaves partial sums
for the ranks to add. Each op's class has its own rule for this.

With expert parallelism the ranks form groups, each of which holds only some of the experts. Every
rank has every row already, so no row travels to an expert: the same sum joins the groups' results.

The embedding is cut along the hidden size. The head is cut by vocabulary, since gathering the
logits sends less than summing them. One that is tied, or whose logits do not divide, is cut as the
embedding is.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from playhead.errors import ModelError, SettingsError
from playhead.graph import ops
from playhead.graph.ops import Graph, Op, Rank, Value

_MOST_RANKS = 256
_NEW_INDICES = 1 << 20  # Above the graph's own values, and below those of its sibling.


def check_ranks(graph: Graph, ranks: int) -> None:
    """Refuses a number of ranks that does not divide the heads and the hidden size."""
    counts = dict.fromkeys(op.head_counts for op in graph.body if op.head_counts)
    width = graph.body[0].outputs[0].width

    def divides(n: int) -> bool:
        """With more ranks than key heads, several ranks hold the same one."""
        return width % n == 0 and all(
            heads % n == 0 and (keys % n == 0 or n % keys == 0) for heads, keys in counts
        )

    if not divides(ranks):
        listed = "".join(f"{heads} heads, {keys} key heads and " for heads, keys in counts)
        sizes = ", ".join(map(str, filter(divides, range(1, _MOST_RANKS + 1))))
        raise SettingsError(
            f"--tp-size {ranks} does not divide this model's {listed}hidden size of {width}; "
            f"these do: {sizes}"
        )


def shard(graph: Graph, rank: int, ranks: int, expert_groups: int = 1) -> Graph:
    used = {value for op in graph.ops for value in op.inputs}
    own = Rank(rank, ranks, _experts_in(graph), used, expert_groups=expert_groups)
    try:
        _settle_claims(graph, own)
        return _Sharder(graph, own).graph()
    except ModelError as error:
        raise SettingsError(f"--tp-size {ranks} cannot shard {error}; use --tp-size 1") from error


def _experts_in(graph: Graph) -> dict[Value, int]:
    """Finds the values that hold the results of a row's experts side by side, and counts those."""
    found: dict[Value, int] = {}
    for op in graph.ops:
        if isinstance(op, ops.Grouped) and op.is_routed:
            found[op.outputs[0]] = op.uses
        elif isinstance(op, ops.Elementwise) and len(op.inputs) == 1 and op.inputs[0] in found:
            found[op.outputs[0]] = found[op.inputs[0]]
    return found


def _settle_claims(graph: Graph, rank: Rank) -> None:
    """Spreads the ops' claims forwards and backwards, until no value gains any columns.

    Forwards comes first, so that a gate knows whether its input is already cut by head.
    """
    known = -1
    while known < len(rank.columns):
        known = len(rank.columns)
        for op in (*graph.ops, *reversed(graph.ops)):
            for value, columns in op.claim(rank).items():
                held = rank.columns.setdefault(value, columns)
                op.require(np.array_equal(held, columns), "its neighbours are cut another way")


class _Sharder:
    """Rewrites each op for a rank whose columns are settled."""

    def __init__(self, graph: Graph, rank: Rank) -> None:
        self._whole = graph
        self._projection = None if graph.vector_width else graph.projection
        self._rank = rank
        self._indices = count(graph.body[0].outputs[0].index + _NEW_INDICES)
        self._sums: dict[Value, Value] = {}

    def graph(self) -> Graph:
        body, head = (
            tuple(each for op in listed for each in self._rewritten(op))
            for listed in (self._whole.body, self._whole.head)
        )
        return Graph(body, head)

    def _rewritten(self, op: Op) -> Iterator[Op]:
        rank, inputs = self._rank, op.inputs
        if op.gives_partial_sums(rank):
            rank.partial_sums.update(op.outputs)
        else:
            yield from self._missing_sums(inputs)
            inputs = tuple(self._sums.get(value, value) for value in inputs)
        inputs, outputs = self._narrowed(inputs), self._narrowed(op.outputs)
        own = replace(op.shard(rank), inputs=inputs, outputs=outputs)

        if op is self._projection:
            yield from self._head(own)
        elif isinstance(op, ops.Embed):
            yield from self._gathered(own)
        elif op.needs_gathering(rank):
            yield from self._on_whole_rows(op, own)
        else:
            fits = own.output_widths() == tuple(value.width for value in outputs)
            own.require(fits, "its outputs are cut in a way that it cannot give")
            yield own

    def _missing_sums(self, inputs: tuple[Value, ...]) -> Iterator[Op]:
        for value in inputs:
            if value in self._rank.partial_sums and value not in self._sums:
                total = self._sums[value] = self._new(value.width)
                yield ops.Collective((value,), (total,), ranks=self._rank.count, gathers=False)

    def _gathered(self, op: Op) -> Iterator[Op]:
        """Yields an op that computes an even share of its output, and the gathering of those."""
        op.require(op.outputs[0].width % self._rank.count == 0, "the ranks do not divide its width")
        share = self._new(op.outputs[0].width // self._rank.count)
        yield replace(op, outputs=(share,))
        yield ops.Collective((share,), op.outputs, ranks=self._rank.count, gathers=True)

    def _on_whole_rows(self, whole: Op, own: Op) -> Iterator[Op]:
        """Gathers an op's input, runs it as one rank would, and keeps this rank's columns."""
        rank, [x], [y] = self._rank, whole.inputs, own.outputs
        is_even = np.array_equal(rank.columns[x], rank.even(x.width))
        whole.require(is_even and y.width * rank.count == x.width, "ranks hold the same columns")
        gathered, result = self._new(x.width), self._new(x.width)
        yield ops.Collective(own.inputs, (gathered,), ranks=rank.count, gathers=True)
        yield replace(own, inputs=(gathered,), outputs=(result,))
        parts = tuple(y if i == rank.index else self._new(y.width) for i in range(rank.count))
        yield ops.Split((result,), parts, sizes=(y.width,) * rank.count)

    def _head(self, op: Op) -> Iterator[Op]:
        rank, [x], [logits], [module] = self._rank, op.inputs, op.outputs, op.modules
        if self._divides_vocab(op):
            ids = rank.even(logits.width)
            own = module.of_outputs(ids[ids < self._whole.vocab])
            yield from self._gathered(replace(op, modules=(own,)))
            return
        sizes = (x.width // rank.count,) * rank.count
        parts = tuple(map(self._new, sizes))
        yield ops.Split((x,), parts, sizes=sizes)
        own = module.of_inputs(rank.even(x.width), with_bias=rank.index == 0)
        rank.partial_sums.add(logits)
        yield replace(op, inputs=(parts[rank.index],), modules=(own,))

    def _divides_vocab(self, head: Op) -> bool:
        """Whether the head is untied, and the last rank has real ids and all the spare ones."""
        share, left = divmod(head.outputs[0].width, self._rank.count)
        is_tied = head.modules[0].weight.name != f"{head.modules[0].name}.weight"
        return not (is_tied or left) and share * (self._rank.count - 1) < self._whole.vocab

    def _narrowed(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(replace(value, width=self._rank.width(value)) for value in values)

    def _new(self, width: int) -> Value:
        return Value(next(self._indices), width)
