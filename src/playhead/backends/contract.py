"""What the layers above may ask of a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from playhead.checkpoint.tensors import Array, Tensor
from playhead.graph.arena import Arena
from playhead.graph.ops import Graph, Weight
from playhead.step import Capacity, StepBuffers

ReadWeight = Callable[[Weight], Tensor]


@dataclass(frozen=True)
class Layout:
    """All that is fixed when a graph is recorded."""

    graph: Graph
    capacity: Capacity
    arena: Arena
    cache_dtype: str


class Recording(Protocol):
    """A list of launches over fixed buffers."""

    def __len__(self) -> int: ...

    def replay(self) -> None:
        """Runs them all on what the step buffers hold now."""

    def launch(self, index: int, /) -> None:
        """Runs one."""


@dataclass(frozen=True)
class Program:
    buffers: StepBuffers
    body: Recording
    head: Recording
    arena: Array
    cache: Array


class Backend(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def pads_steps(self) -> bool:
        """Whether its recordings have fixed shapes, to which steps are padded."""

    @property
    def steps_in_flight(self) -> int:
        """How many steps may be scheduled before the first of them is committed."""

    def weight_bytes(self, weight: Weight) -> int: ...

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        """Reads each weight once."""
