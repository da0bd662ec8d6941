"""The least that an op must read and compute, from its shapes alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from playhead.backends.contract import Layout
from playhead.backends.device.sizes import ITEM_BYTES
from playhead.backends.triton import tiles
from playhead.graph import ops
from playhead.graph.ops import Op, Weight
from playhead.step import Span, Step


class Cost(NamedTuple):
    """Activations are left out of the bytes, because they stay in the CPU's caches."""

    bytes: float = 0
    flops: float = 0
    integer_ops: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*(a + b for a, b in zip(self, other, strict=True)))


def op_cost(
    op: Op, rows: int, step: Step, layout: Layout, weight_bytes: Callable[[Weight], int]
) -> Cost:
    cost = Cost()
    if isinstance(op, ops.Linear | ops.GatedLinear | ops.Grouped):
        used = op.uses / len(op.modules) if isinstance(op, ops.Grouped) else 1
        read = 1 - (1 - used) ** rows  # If experts are chosen at random.
        for weight in (module.weight for module in op.modules):
            work, integer = 2 * rows * used * weight.size, weight.dtype in ("int4", "int8")
            cost = cost.plus(
                Cost(read * weight_bytes(weight), work * (not integer), work * integer)
            )
    elif isinstance(op, ops.Attention | ops.ExpandedAttention):
        expands = any(isinstance(each, ops.ExpandedAttention) for each in layout.graph.body)
        for span in step:
            is_expanded = expands and span.end - span.start > tiles.ABSORBED_SPAN
            if is_expanded == isinstance(op, ops.ExpandedAttention):
                cost = cost.plus(_attention_cost(op, span, layout.cache_dtype))
    return cost


def _attention_cost(
    op: ops.Attention | ops.ExpandedAttention, span: Span, cache_dtype: str
) -> Cost:
    cached = op.absorbed if isinstance(op, ops.ExpandedAttention) else op
    seen = np.arange(span.start + 1, span.end + 1).clip(max=cached.window or span.end)
    keys, pairs = int(seen[0]) + len(seen) - 1, int(seen.sum())
    if isinstance(op, ops.ExpandedAttention):  # Its inputs are queries, their tails and results.
        products = pairs * sum(value.width for value in op.inputs)
        products += keys * sum(weight.size for weight in (*op.keys, *op.values))
    else:  # Only MLA has a fourth input, the queries' tails.
        products = pairs * sum(value.width for value in (op.inputs[0], *op.inputs[3:], *op.outputs))
    return Cost(keys * cached.cached_per_token * ITEM_BYTES[cache_dtype], 2 * products)
