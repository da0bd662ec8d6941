"""The pass that lets a round of MTP's drafts share one selection of keys."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from playhead.graph.ops import Graph, KeepSelection, Op, Select, SparseAttention, Value


def share_selection(drafting: Graph) -> Graph:
    """Has the indexer run for the first draft only. Later ones attend to exactly its keys."""
    indices = count(1 + max(value.index for op in drafting.ops for value in op.outputs))

    def rewritten(op: Op) -> Iterator[Op]:
        if isinstance(op, Select):
            fresh = (Value(next(indices), op.outputs[0].width),)
            yield replace(op, outputs=fresh, as_first_draft=True)
            yield KeepSelection(fresh, op.outputs, layer=f"{op.keys.layer}.selection")
        else:
            yield replace(op, as_first_draft=True) if isinstance(op, SparseAttention) else op

    return replace(drafting, body=tuple(each for op in drafting.body for each in rewritten(op)))
