"""Rewrites for a device, where each launch costs microseconds and the matmul is the vendor's."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

from playhead.graph import ops
from playhead.graph.ops import Graph, Module, Op, Value
from playhead.graph.passes import merge_siblings, take_rows_early

# The second of each pair can do the work of the first, in the same pass over the residual.
_SUMS_AND_READERS = ((ops.Add, ops.RmsNorm), (ops.WriteStreams, ops.ReadStreams))


def cast(graph: Graph, dtype: str) -> Graph:
    """Has each matrix that is not quantised held in the type of the activations."""

    def held(module: Module) -> Module:
        weight = module.weight
        if weight.packing or not weight.is_matrix:
            return module
        return replace(module, weight=replace(weight, dtype=dtype))

    return graph.map_modules(held)


def fuse(graph: Graph, expands: bool) -> Graph:
    """Merges ops into those that the Triton kernels compute."""
    graph = _merge_rotations(_merge_splits(merge_siblings(graph)))
    graph = take_rows_early(_with_expansion(graph) if expands else graph)
    return _with_packed_inputs(Graph(_merge_sums(graph.body), _merge_sums(graph.head)))


def _with_packed_inputs(graph: Graph) -> Graph:
    """Copies an output of merged linears, whose rows have gaps, for a kernel that takes none."""
    merged = (op for op in graph.ops if isinstance(op, ops.Linear) and len(op.outputs) > 1)
    strided = {value for op in merged for value in op.outputs}
    indices = count(1 + max(value.index for op in graph.ops for value in op.outputs))

    def packed(listed: tuple[Op, ...]) -> Iterator[Op]:
        for op in listed:
            inputs = list(op.inputs)
            for i, value in enumerate(op.inputs):
                if value in strided and not _takes_stride(op, i):
                    inputs[i] = Value(next(indices), value.width)
                    yield ops.Join((value,), (inputs[i],))
            yield replace(op, inputs=tuple(inputs))

    return Graph(tuple(packed(graph.body)), tuple(packed(graph.head)))


def _takes_stride(op: Op, index: int) -> bool:
    """Whether the kernel reads that input with any stride. A new op is safe until it is listed."""
    if isinstance(op, ops.Attention):
        return index < 3
    if isinstance(op, ops.PoolRows):
        return False
    return isinstance(
        op,
        ops.Add
        | ops.Conv
        | ops.DeltaRule
        | ops.Elementwise
        | ops.Gated
        | ops.Join
        | ops.Mamba2
        | ops.RmsNorm
        | ops.Rope
        | ops.LayerNorm
        | ops.Pool
        | ops.Select
        | ops.SparseAttention
        | ops.Split
        | ops.StoreKeys
        | ops.TakeRows,
    )


def _with_expansion(graph: Graph) -> Graph:
    """Gives each absorbed attention its `ExpandedAttention`, or none if one has another form."""
    makers = {value: op for op in graph.body for value in op.outputs}
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in graph.ops:
        for value in op.inputs:
            users[value].append(op)

    def is_by_head(op: Op) -> bool:
        return isinstance(op, ops.Grouped) and all(module.weight.cut for module in op.modules)

    added: dict[int, Op] = {}
    for op in graph.body:
        if isinstance(op, ops.Attention) and users[op.outputs[0]]:
            keys, (values, *others) = makers[op.inputs[0]], users[op.outputs[0]]
            absorbs = is_by_head(keys) and is_by_head(values)
            absorbs = absorbs and not (others or op.window or op.has_sinks)
            if not (isinstance(op, ops.LatentAttention) and absorbs):
                return graph
            added[id(values)] = ops.ExpandedAttention(
                (keys.inputs[0], op.inputs[3], values.outputs[0]),
                (),
                heads=op.heads,
                absorbed=op,
                keys=tuple(module.weight for module in keys.modules),
                values=tuple(module.weight for module in values.modules),
            )
    body = (each for op in graph.body for each in (op, added.get(id(op))) if each)
    return Graph(tuple(body), graph.head)


def _merge_splits(graph: Graph) -> Graph:
    """Merges a `Split` into the linear before it, whose outputs lie side by side anyway."""
    uses = Counter(value for op in graph.ops for value in op.inputs)
    kept: list[Op] = []
    for op in graph.body:
        follows = kept and isinstance(kept[-1], ops.Linear) and op.inputs == kept[-1].outputs[-1:]
        if follows and isinstance(op, ops.Split) and op.heads == uses[op.inputs[0]] == 1:
            kept[-1] = replace(kept[-1], outputs=kept[-1].outputs[:-1] + op.outputs)
        else:
            kept.append(op)
    return Graph(tuple(kept), graph.head)


def _merge_rotations(graph: Graph) -> Graph:
    """Gives each RoPE its own angles. The usual kind moves into attention, with the head norms."""
    makers = {value: op for op in graph.body for value in op.outputs}
    uses = Counter(value for op in graph.ops for value in op.inputs)

    def sole(value: Value) -> Op | None:
        return makers[value] if uses[value] == 1 else None

    def fused(rope: ops.Rope) -> ops.FusedRope:
        angles = makers[rope.inputs[1]]
        assert isinstance(angles, ops.Angles)
        fields: dict[str, Any] = vars(rope) | {"inputs": rope.inputs[:1]}
        return ops.FusedRope(
            **fields,
            frequencies=angles.frequencies,
            magnitude=angles.scale,
            shift=angles.shift,
            axes=angles.axes,
        )

    def merged(op: Op) -> Op:
        if isinstance(op, ops.Rope):
            return fused(op)
        ropes = [fused(rope) for rope in map(sole, op.inputs[:2]) if isinstance(rope, ops.Rope)]
        if type(op) is not ops.Attention or len(ropes) < 2:
            return op
        is_partial = 2 * len(ropes[0].frequencies[0]) < op.head_dim
        if ropes[0].interleaved or ropes[0].shift or ropes[0].axes or is_partial:
            return op
        sources: list[Op] = [*ropes]
        norms = [norm for each in ropes if isinstance(norm := sole(each.inputs[0]), ops.RmsNorm)]
        if len(norms) == 2:
            sources = [*norms]
        inputs = (*(source.inputs[0] for source in sources), op.inputs[2])
        modules = tuple(module for source in (*sources, op) for module in source.modules)
        fields: dict[str, Any] = vars(op) | {"inputs": inputs, "modules": modules}
        return ops.RotaryAttention(
            **fields,
            frequencies=ropes[0].frequencies,
            magnitude=ropes[0].magnitude,
            eps=norms[0].eps if norms else 0,
        )

    return Graph(tuple(map(merged, graph.body)), graph.head).pruned()


def _merge_sums(listed: tuple[Op, ...]) -> tuple[Op, ...]:
    kept: list[Op] = []
    for op in listed:
        last = kept[-1] if kept else None
        if last and (type(last), type(op)) in _SUMS_AND_READERS and op.inputs == last.outputs:
            kept[-1] = replace(op, inputs=last.inputs, outputs=op.outputs + last.outputs)
        else:
            kept.append(op)
    return tuple(kept)
