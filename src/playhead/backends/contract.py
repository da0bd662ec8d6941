"""What the layers above may ask of a backend."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from playhead.adapters.patch import Adapter
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Array, Floats, Tensor
from playhead.graph.arena import Arena
from playhead.graph.ops import Graph, Weight
from playhead.step import Capacity, StepBuffers

# A weight that has a packing and is read as floats is for the backend to round.
ReadWeight = Callable[[Weight], Tensor | Quantised]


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

    def timed_replay(self) -> list[float]:
        """The same. Returns the clock, in seconds, before each launch and after the last."""

    def launch(self, index: int, /) -> None:
        """Runs one."""


class AdapterSlots(Protocol):
    """Tables that the recordings read at replay. Only `set` needs the steps to stand still."""

    def base_rows(self, weight: Weight, first: int, end: int) -> Floats:
        """A weight's rows as the kernels compute with them."""

    def prepare(self, adapter: Adapter) -> object:
        """Puts an adapter into the backend's own form."""

    def set(self, slot: int, prepared: Any) -> None:
        """None empties the slot."""


@dataclass(frozen=True)
class Program:
    buffers: StepBuffers
    body: Recording
    head: Recording
    arena: Array
    cache: Array
    adapters: AdapterSlots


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

    def page_bytes(self, size: int) -> int:
        """What a page of `size` bytes of keys and values takes."""

    def record(self, layout: Layout, read: ReadWeight) -> Program:
        """Reads each weight once."""
