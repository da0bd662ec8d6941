"""The pass that cuts a graph by layer into the stages of a pipeline.

It runs last, on a rank's lowered graph, so each op is the one that a single process would run.
Whatever is live at a cut crosses it: the residual, and also shared keys and values, a shared
selection, per-layer inputs or a drafter's taps. The last stage has the head and all that drafts.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from playhead.errors import SettingsError
from playhead.graph.ops import Angles, Embed, Graph, Op, StoreKeys, Value

_NUMBERED = re.compile(r"((?:[^.]+\.)*?)(\d+)(?:\.|$)")  # As in model.layers.7.mlp.


def choose_cuts(graph: Graph, drafting: Graph | None, stages: int) -> tuple[int, ...]:
    """Returns the first layer of each stage but the first, so that their weights are most even.

    The embedding does not count, since a step reads only a few of its rows.
    """
    if stages == 1:
        return ()
    sizes: Counter[int] = Counter()
    for op, layer in zip(graph.body, _layers(graph, drafting), strict=True):
        if layer is not None:
            sizes[layer] += _size([op])
    layers = sorted(sizes)
    if len(layers) < stages:
        raise SettingsError(f"--pp-size {stages} is more than this model's {len(layers)} layers")
    sizes[layers[-1]] += _size(graph.head) + _size(drafting.body if drafting else ())
    before = [0, *accumulate(sizes[layer] for layer in layers)]

    @cache
    def best(count: int, end: int) -> tuple[int, tuple[int, ...]]:
        """Divides the layers before `end`. Returns the sum of the sizes' squares, and the cuts."""
        if count == 1:
            return before[end] ** 2, ()
        starts = ((start, *best(count - 1, start)) for start in range(count - 1, end))
        return min(
            (squares + (before[end] - before[start]) ** 2, (*cuts, layers[start]))
            for start, squares, cuts in starts
        )

    return best(stages, len(layers))[1]


def count_layers(graph: Graph, drafting: Graph | None) -> int:
    """Returns the most stages that the graph can be cut into."""
    return len({*_layers(graph, drafting)} - {None})


def cut_into_stages(graph: Graph, drafting: Graph | None, cuts: Sequence[int]) -> list[Graph]:
    """Returns each stage's graph. One `sent` is the next one's `received`."""
    if not cuts:
        return [graph]
    placed = [*zip(graph.body, _stage_of_each(graph, drafting, cuts), strict=True)]
    stages, head, sent = list[Graph](), graph.head, tuple[Value, ...]()
    for stage in reversed(range(len(cuts) + 1)):
        needed = {*sent, *(value for op in head for value in op.inputs)}
        needed -= {value for op in head for value in op.outputs}
        body = []
        for op, own in reversed(placed):
            if own == stage or (_is_repeated(op) and needed.intersection(op.outputs)):
                needed = needed.difference(op.outputs).union(op.inputs)
                body.append(op)
        received = tuple(sorted(needed, key=lambda value: value.index))
        stages.append(Graph(tuple(reversed(body)), head, received, sent, graph))
        head, sent = (), received
    return stages[::-1]


def _is_repeated(op: Op) -> bool:
    """Whether each stage that reads its output runs it too.

    Angles follow from the step. The output of `StoreKeys` stands for keys in the stage's own pages.
    """
    return isinstance(op, Angles | StoreKeys)


def _stage_of_each(graph: Graph, drafting: Graph | None, cuts: Sequence[int]) -> Iterator[int]:
    made_in: dict[Value, int] = {}
    for op, layer in zip(graph.body, _layers(graph, drafting), strict=True):
        stage = len(cuts) if layer is None else bisect_right(cuts, layer)
        stage = max([stage, *(made_in[value] for value in op.inputs)])
        made_in |= dict.fromkeys(op.outputs, stage)
        yield stage


def _layers(graph: Graph, drafting: Graph | None) -> Iterator[int | None]:
    """Yields each op's layer, which is the last that a module has named.

    It is None for one whose state or weights the graph for drafting uses too.
    """
    drafts = [op for op in drafting.body if not isinstance(op, Embed)] if drafting else []
    shared = {name for op in drafts for name in _names(op)}
    stack, layer = None, 0
    for op in graph.body:
        if shared.intersection(_names(op)):
            yield None
            continue
        if op.modules and (found := _NUMBERED.match(op.modules[0].name)):
            stack = found[1] if stack is None else stack
            layer = max(layer, int(found[2])) if found[1] == stack else layer
        yield layer


def _names(op: Op) -> Iterator[str]:
    """Yields the names of its modules, and of the state that it reads or writes."""
    yield from (module.name for module in op.modules)
    if layer := getattr(op, "layer", None):
        yield layer


def _size(listed: Sequence[Op]) -> int:
    return sum(m.weight.size for op in listed if not isinstance(op, Embed) for m in op.modules)
