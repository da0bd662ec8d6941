"""Asks an op for the least that it must read and compute in a step."""

from collections.abc import Callable

from playhead.backends.contract import Layout
from playhead.backends.triton import tiles
from playhead.graph.ops import Cost, ExpandedAttention, Load, Op, Weight
from playhead.step import Step


def op_cost(
    op: Op, rows: int, step: Step, layout: Layout, weight_bytes: Callable[[Weight], int]
) -> Cost:
    expands = any(isinstance(each, ExpandedAttention) for each in layout.graph.body)
    longest_absorbed = tiles.ABSORBED_SPAN if expands else None
    spans = [range(span.start, span.end) for span in step]
    return op.cost(Load(rows, spans, weight_bytes, layout.cache_dtype, longest_absorbed))
