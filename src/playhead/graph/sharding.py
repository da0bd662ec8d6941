"""One rank's share of a graph. Only this pass adds collectives.

A rank has some of the heads and some of each MLP's inner columns. The linears that make those keep
only their rows, and the linears that read them keep only their columns, which leaves partial sums
for the ranks to add. The embedding is cut along the hidden size, so that every rank knows every id.
The head is cut by vocabulary, since gathering the logits sends less than summing them. One that is
tied, or whose logits do not divide, is cut as the embedding is.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from playhead.errors import SettingsError
from playhead.graph import ops
from playhead.graph.ops import Graph, Module, Op, Shard, Value, Weight
from playhead.step import ceil_div

Columns = NDArray[np.int64]

_MOST_RANKS = 256
_NEW_INDICES = 1 << 20  # Above the graph's own values, and below those of its sibling.


def check_ranks(graph: Graph, ranks: int) -> None:
    if not _divides(graph, ranks):
        sizes = ", ".join(str(n) for n in range(1, _MOST_RANKS + 1) if _divides(graph, n))
        op = next(op for op in graph.body if isinstance(op, ops.Attention))
        raise SettingsError(
            f"--tp-size {ranks} does not divide this model's {op.heads} heads, {op.key_heads} "
            f"key heads and hidden size of {graph.body[0].outputs[0].width}; these do: {sizes}"
        )


def shard(graph: Graph, rank: int, ranks: int) -> Graph:
    return _Sharder(graph, rank, ranks).graph()


def _divides(graph: Graph, ranks: int) -> bool:
    """With more ranks than key heads, several ranks hold the same one."""
    layers = (op for op in graph.body if isinstance(op, ops.Attention))
    return graph.body[0].outputs[0].width % ranks == 0 and all(
        op.heads % ranks == 0 and (op.key_heads % ranks == 0 or ranks % op.key_heads == 0)
        for op in layers
    )


class _Sharder:
    def __init__(self, graph: Graph, rank: int, ranks: int) -> None:
        self._whole = graph
        self._rank = rank
        self._ranks = ranks
        self._indices = count(graph.body[0].outputs[0].index + _NEW_INDICES)
        self._own: dict[Value, Columns] = {}  # Of the values that a rank has only part of.
        self._partial: set[Value] = set()
        self._sums: dict[Value, Value] = {}
        makers = {value: op for op in graph.ops for value in op.outputs}
        for op in reversed(graph.ops):
            self._claim(op, makers)

    def graph(self) -> Graph:
        body, head = (
            tuple(each for op in listed for each in self._rewritten(op))
            for listed in (self._whole.body, self._whole.head)
        )
        return Graph(body, head)

    def _claim(self, op: Op, makers: dict[Value, Op]) -> None:
        """Goes backwards from attention and from the gates, as far as the linears."""
        own, values = self._own, (*op.inputs, *op.outputs)
        match op:
            case ops.LatentAttention():
                own |= {value: self._even(value.width) for value in (values[0], *values[3:])}
            case ops.Attention():
                own |= {value: self._even(value.width) for value in (values[0], values[3])}
                first = self._rank * op.key_heads // self._ranks * op.head_dim
                keys = first + np.arange(max(1, op.key_heads // self._ranks) * op.head_dim)
                own |= dict.fromkeys(values[1:3], keys)
            case ops.Grouped(inputs=(_,)):
                own |= {value: self._even(value.width) for value in values}
            case ops.Gated():
                uses = maker.uses if isinstance(maker := makers[values[0]], ops.Grouped) else 1
                inner = values[0].width // uses
                columns = (np.arange(uses)[:, None] * inner + self._aligned(inner)).ravel()
                own |= dict.fromkeys(values, columns)
            case ops.Rope() | ops.RmsNorm() if op.outputs[0] in own:
                own[values[0]] = own[op.outputs[0]]
            case ops.Split() if op.outputs[0] in own:
                parts, start, stride = [], 0, values[0].width // op.heads
                for value in op.outputs:
                    head, within = np.divmod(own[value], value.width // op.heads)
                    parts.append(head * stride + start + within)
                    start += value.width // op.heads
                own[values[0]] = np.sort(np.concatenate(parts))

    def _rewritten(self, op: Op) -> Iterator[Op]:
        passes_on = isinstance(op, ops.Add | ops.Scale | ops.Combine)
        summed = op.inputs[:1] if isinstance(op, ops.Combine) else op.inputs
        if passes_on and self._partial.issuperset(summed):
            self._partial.update(op.outputs)
            yield op
            return
        for value in op.inputs:
            if value in self._partial and value not in self._sums:
                self._sums[value] = self._new(value.width)
                yield ops.Collective((value,), (self._sums[value],), gathers=False)
        inputs, outputs = (tuple(map(self._here, some)) for some in (op.inputs, op.outputs))
        here = replace(op, inputs=inputs, outputs=outputs)

        if isinstance(op, ops.Embed):
            mine = self._new(len(columns := self._even(outputs[0].width)))
            yield replace(op, outputs=(mine,), modules=(self._of_inputs(op.modules[0], columns),))
            yield ops.Collective((mine,), outputs, gathers=True)
        elif op is self._whole.projection and self._divides_vocab(op):
            mine = self._new(len(ids := self._even(outputs[0].width)))
            module = _of_outputs(op.modules[0], ids[ids < self._whole.vocab])
            yield replace(here, outputs=(mine,), modules=(module,))
            yield ops.Collective((mine,), outputs, gathers=True)
        elif op is self._whole.projection:
            parts = tuple(self._new(inputs[0].width // self._ranks) for _ in range(self._ranks))
            yield ops.Split(inputs, parts, heads=1)
            module = self._of_inputs(op.modules[0], self._even(inputs[0].width))
            self._partial.update(outputs)
            yield replace(here, inputs=(parts[self._rank],), modules=(module,))
        else:
            yield replace(here, **self._changes(op))

    def _divides_vocab(self, head: Op) -> bool:
        """The logits' spare columns must all fall to the last rank, after some real ones."""
        share, left = divmod(head.outputs[0].width, self._ranks)
        is_tied = head.modules[0].weight.name == self._whole.body[0].modules[0].weight.name
        return not (is_tied or left) and share * (self._ranks - 1) < self._whole.vocab

    def _changes(self, op: Op) -> dict[str, Any]:
        own = self._own
        match op:
            case ops.Attention():
                return {"key_heads": max(1, op.key_heads // self._ranks)}
            case ops.Split() if op.heads > 1 and op.inputs[0] in own:
                return {"heads": op.heads // self._ranks}
            case ops.Grouped(inputs=(_,)):
                return {"modules": tuple(op.modules[i] for i in self._even(len(op.modules)))}
            case ops.Linear() | ops.Grouped() if op.outputs[0] in own:
                rows = own[op.outputs[0]]
                rows = rows[rows < op.modules[0].weight.shape[0]]  # The first expert's.
                return {"modules": tuple(_of_outputs(module, rows) for module in op.modules)}
            case ops.Linear() | ops.Grouped() if op.inputs[0] in own:
                self._partial.update(op.outputs)
                columns = own[op.inputs[0]]
                columns = columns[columns < op.modules[0].weight.shape[1]]
                return {"modules": tuple(self._of_inputs(each, columns) for each in op.modules)}
        return {}

    def _of_inputs(self, module: Module, columns: Columns) -> Module:
        """Only one rank's partial sum has the bias."""
        bias = module.bias if self._rank == 0 else None
        return Module(module.name, _cut(module.weight, 1, columns), bias)

    def _here(self, value: Value) -> Value:
        if value in self._own:
            return replace(value, width=len(self._own[value]))
        return self._sums.get(value, value)

    def _new(self, width: int) -> Value:
        return Value(next(self._indices), width)

    def _even(self, size: int) -> Columns:
        return np.arange(self._rank * size // self._ranks, (self._rank + 1) * size // self._ranks)

    def _aligned(self, size: int) -> Columns:
        """In whole groups of a quantised matrix where that is nearly even. Rank 0 has the most."""
        if size < self._ranks:
            raise SettingsError(f"--tp-size {self._ranks} is more than an MLP's {size} columns")
        fits = (
            u for u in (128, 32) if size % (u * self._ranks) == 0 or size >= 8 * u * self._ranks
        )
        unit = next(fits, 1)
        units = np.array_split(np.arange(ceil_div(size, unit)), self._ranks)[self._rank]
        return np.arange(units[0] * unit, min(size, (units[-1] + 1) * unit))


def _of_outputs(module: Module, rows: Columns) -> Module:
    return Module(
        module.name, _cut(module.weight, 0, rows), module.bias and _cut(module.bias, 0, rows)
    )


def _cut(weight: Weight, axis: int, kept: Columns) -> Weight:
    runs = np.split(kept, np.flatnonzero(np.diff(kept) != 1) + 1)
    part = Shard(weight.shape, axis, tuple(range(run[0], run[-1] + 1) for run in runs))
    shape = (*weight.shape[:axis], len(kept), *weight.shape[axis + 1 :])
    return replace(weight, shape=shape, shard=part)
