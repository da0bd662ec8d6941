"""What an architecture's file returns."""

from dataclasses import dataclass

from playhead.graph.ops import Graph


@dataclass(frozen=True)
class Model:
    graph: Graph
    context: int  # The most positions that it was made for.
