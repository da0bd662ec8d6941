"""Asks ops for the least that they must read and compute in a step."""

from collections.abc import Callable
from functools import reduce

from playhead.backends.contract import Layout
from playhead.backends.triton import tiles
from playhead.graph.ops import Cost, ExpandedAttention, Load, Op, Weight
from playhead.step import Span, Step


def op_cost(
    op: Op, rows: int, step: Step, layout: Layout, weight_bytes: Callable[[Weight], int]
) -> Cost:
    expands = any(isinstance(each, ExpandedAttention) for each in layout.graph.body)
    longest_absorbed = tiles.ABSORBED_SPAN if expands else None
    spans = [range(span.start, span.end) for span in step]
    return op.cost(Load(rows, spans, weight_bytes, layout.cache_dtype, longest_absorbed))


def decode_cost(layout: Layout, length: int, weight_bytes: Callable[[Weight], int]) -> Cost:
    """Returns the cost of a step in which one request computes the last of `length` tokens."""
    step = [Span(0, length - 1, length, 1, 0, ())]
    costs = (op_cost(op, 1, step, layout, weight_bytes) for op in layout.graph.ops)
    return reduce(Cost.plus, costs)
