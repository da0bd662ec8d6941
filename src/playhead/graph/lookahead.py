"""The pass that gives recurrent layers a log for drafts."""

from dataclasses import replace

from playhead.graph.ops import Graph


def with_lookahead(graph: Graph, drafts: int) -> Graph:
    """Lets every op that has a `lookahead` run so many positions ahead of its stored state."""
    body = (replace(op, lookahead=drafts) if hasattr(op, "lookahead") else op for op in graph.body)  # type: ignore[call-arg]
    return replace(graph, body=tuple(body))
