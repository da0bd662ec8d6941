"""Rewrites for a device, where each launch costs microseconds and the matmul is the vendor's."""

from collections import Counter
from dataclasses import replace

from playhead.graph.ops import (
    Add,
    Angles,
    Attention,
    Graph,
    Module,
    Op,
    RmsNorm,
    Rope,
    RotaryAttention,
    Value,
)
from playhead.graph.passes import merge_siblings, take_rows_early


def cast(graph: Graph, dtype: str) -> Graph:
    """Has each matrix that is not quantised held in the type of the activations."""

    def held(module: Module) -> Module:
        weight = module.weight
        if weight.packing or len(weight.shape) == 1:
            return module
        return replace(module, weight=replace(weight, dtype=dtype))

    return graph.map_modules(held)


def fuse(graph: Graph) -> Graph:
    graph = take_rows_early(_merge_rotations(merge_siblings(graph)))
    return Graph(_merge_sums(graph.body), _merge_sums(graph.head))


def _merge_rotations(graph: Graph) -> Graph:
    """Moves RoPE, and the head norms before it, into the attention that follows."""
    makers = {value: op for op in graph.body for value in op.outputs}
    uses = Counter(value for op in graph.ops for value in op.inputs)

    def sole(value: Value) -> Op | None:
        return makers[value] if uses[value] == 1 else None

    def merged(op: Op) -> Op:
        ropes = [*map(sole, op.inputs[:2])]
        if not isinstance(op, Attention) or not all(isinstance(rope, Rope) for rope in ropes):
            return op
        (q, turns), (k, _) = (rope.inputs for rope in ropes if rope)
        angles, norms = makers[turns], [n for n in map(sole, (q, k)) if isinstance(n, RmsNorm)]
        assert isinstance(angles, Angles)
        if len(norms) == 2:
            q, k = (norm.inputs[0] for norm in norms)
        return RotaryAttention(
            (q, k, op.inputs[2]),
            op.outputs,
            tuple(norm.modules[0] for norm in norms) if len(norms) == 2 else (),
            key_heads=op.key_heads,
            scale=op.scale,
            window=op.window,
            frequencies=angles.frequencies,
            magnitude=angles.scale,
            eps=norms[0].eps if norms else 0,
        )

    kept: list[Op] = []
    needed = {value for op in graph.head for value in op.inputs}
    for op in map(merged, reversed(graph.body)):
        if needed.intersection(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return Graph(tuple(reversed(kept)), graph.head)


def _merge_sums(ops: tuple[Op, ...]) -> tuple[Op, ...]:
    kept: list[Op] = []
    for op in ops:
        last = kept[-1] if kept else None
        if isinstance(op, RmsNorm) and isinstance(last, Add) and op.inputs == last.outputs:
            kept[-1] = replace(op, inputs=last.inputs, outputs=op.outputs + last.outputs)
        else:
            kept.append(op)
    return tuple(kept)
