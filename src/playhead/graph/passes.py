"""Rewrites of a graph. Only `quantise` changes its result."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from playhead.graph.ops import (
    BLOCK_INPUTS,
    Add,
    Elementwise,
    Embed,
    Gated,
    GatedLinear,
    GeluLinear,
    Graph,
    Linear,
    Module,
    Op,
    Packing,
    TakeRows,
    Value,
    Weight,
)

Uses = Counter[Value]
Merge = Callable[[Linear, Op, Uses], Op | None]

SPARE_IDS = 1024


def reserve_ids(graph: Graph) -> Graph:
    """Widens the logits, so that an adapter can add tokens with no new recording."""
    if graph.vector_width:
        return graph
    first = graph.head.index(graph.projection)
    # A drafter's head may have fewer ids. It widens its logits itself.
    logits = [v for op in graph.head[first:] for v in op.outputs if v.width == graph.vocab]
    wide = {value: replace(value, width=graph.vocab + SPARE_IDS) for value in logits}

    def widened(op: Op) -> Op:
        inputs, outputs = (tuple(wide.get(v, v) for v in some) for some in (op.inputs, op.outputs))
        return replace(op, inputs=inputs, outputs=outputs)

    return Graph(graph.body, tuple(map(widened, graph.head)))


def _tables(graph: Graph) -> set[Weight]:
    embeddings = [op for op in graph.body if isinstance(op, Embed)]
    last_linear = [op for op in graph.head if isinstance(op, Linear)][-1:]
    return {module.weight for op in (*embeddings, *last_linear) for module in op.modules}


def mark_tables(graph: Graph) -> Graph:
    """Marks the embedding and the head, whose rows are looked up and compared with adapters'."""
    tables = _tables(graph)

    def marked(module: Module) -> Module:
        return replace(module, weight=replace(module.weight, is_table=module.weight in tables))

    return graph.map_modules(marked)


def quantise(graph: Graph, dtype: str) -> Graph:
    """Has each matrix rounded at load. The embedding and the head keep 8 bits: they are a small
    part of the weights, and 4 bits there would be a large part of the error."""
    tables = _tables(graph)

    def rounded(module: Module) -> Module:
        weight = module.weight
        if weight.packing or not (weight.is_matrix and weight.rounds):
            return module
        depth = weight.shape[1] + -weight.shape[1] % BLOCK_INPUTS
        packing = Packing(BLOCK_INPUTS, depth, at_load=True)
        weight = replace(weight, dtype="int8" if weight in tables else dtype, packing=packing)
        return replace(module, weight=weight)

    return graph.map_modules(rounded)


def optimise(graph: Graph) -> Graph:
    return take_rows_early(fuse(graph))


def fuse(graph: Graph) -> Graph:
    """Merges neighbours into linears, so that threads meet less often and sums stay in cache."""
    return _merged(graph, _merge_siblings, _merge_gate, _merge_gelu, _merge_residual)


def merge_siblings(graph: Graph) -> Graph:
    return _merged(graph, _merge_siblings)


def take_rows_early(graph: Graph) -> Graph:
    """Moves what follows the last op that needs the body into the head, which has fewer rows."""
    cut = 1 + max(i for i, op in enumerate(graph.body) if op.needs_body)
    body, moved = graph.body[:cut], graph.body[cut:]
    take, *head = graph.head
    assert isinstance(take, TakeRows)
    if not take.picks or any(isinstance(op, TakeRows) for op in head):
        return graph
    made_in_body = {value for op in body for value in op.outputs}
    needed = dict.fromkeys(v for op in (*moved, take) for v in op.inputs if v in made_in_body)
    unused = 1 + max(value.index for op in graph.ops for value in op.outputs)
    rows = {value: Value(unused + i, value.width) for i, value in enumerate(needed)}
    takes = [replace(take, inputs=(value,), outputs=(row,)) for value, row in rows.items()]
    rows[take.outputs[0]] = rows.get(take.inputs[0], take.inputs[0])
    rest = [replace(op, inputs=tuple(rows.get(v, v) for v in op.inputs)) for op in (*moved, *head)]
    return Graph(body, (*takes, *rest))


def _merged(graph: Graph, *merges: Merge) -> Graph:
    uses = Counter(value for op in graph.ops for value in op.inputs)
    for merge in merges:
        body, head = (_merge_neighbours(ops, uses, merge) for ops in (graph.body, graph.head))
        graph = Graph(body, head)
    return graph


def _merge_neighbours(ops: tuple[Op, ...], uses: Uses, merge: Merge) -> tuple[Op, ...]:
    kept: list[Op] = []
    for op in ops:
        last = kept[-1] if kept else None
        if isinstance(last, Linear) and len(last.inputs) == 1 and (both := merge(last, op, uses)):
            kept[-1] = both
        else:
            kept.append(op)
    return tuple(kept)


def _merge_siblings(linear: Linear, op: Op, uses: Uses) -> Op | None:
    if type(op) is Linear and op.inputs == linear.inputs:
        return Linear(linear.inputs, linear.outputs + op.outputs, linear.modules + op.modules)
    return None


def _merge_gate(linear: Linear, op: Op, uses: Uses) -> Op | None:
    if isinstance(op, Gated) and op.inputs == linear.outputs and _used_once(linear, uses):
        return GatedLinear(linear.inputs, op.outputs, linear.modules, gelu=op.gelu, limit=op.limit)
    return None


def _merge_gelu(linear: Linear, op: Op, uses: Uses) -> Op | None:
    is_gelu = isinstance(op, Elementwise) and [s.kind for s in op.steps] == ["input", "exact_gelu"]
    if is_gelu and op.inputs == linear.outputs and _used_once(linear, uses):
        return GeluLinear(linear.inputs, op.outputs, linear.modules)
    return None


def _merge_residual(linear: Linear, op: Op, uses: Uses) -> Op | None:
    if isinstance(op, Add) and op.inputs[1:] == linear.outputs and _used_once(linear, uses):
        return Linear((*linear.inputs, op.inputs[0]), op.outputs, linear.modules)
    return None


def _used_once(op: Op, uses: Uses) -> bool:
    return all(uses[value] == 1 for value in op.outputs)
