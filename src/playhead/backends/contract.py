"""What the layers above may ask of a backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from playhead.adapters.patch import Adapter, BaseRows
from playhead.backends.platforms import Platform
from playhead.checkpoint.quantised import Quantised
from playhead.checkpoint.tensors import Floats, Tensor
from playhead.graph.arena import Arena
from playhead.graph.blocks import Blocks, lay_out_blocks, lay_out_stage
from playhead.graph.ops import ITEM_BYTES, AllToAll, Collective, Graph, Module, Op, Weight
from playhead.graph.state import State
from playhead.step import Capacity, DraftBlock
from playhead.step_buffers import Draws, StepBuffers

# A weight that has a packing and is read as floats is for the backend to round.
ReadWeight = Callable[[Weight], Tensor | Quantised]
BlockBytes = NDArray[np.uint8]  # A row for each block.


class Exchange(Protocol):
    """Runs a `Collective` on the live rows of its input and output."""

    def __call__(self, gathers: bool, x: Any, out: Any, among: int = 0) -> None:
        """With `among`, it is an `AllToAll` of so many ranks."""


def bind_exchange(op: Collective, exchange: Exchange | None) -> Callable[[Any, Any], None]:
    """Returns what runs the op, given its input and its output."""
    assert exchange, "a sharded graph needs the other ranks"
    if isinstance(op, AllToAll):
        return partial(exchange, op.gathers, among=op.ranks)
    return partial(exchange, op.gathers)


class DeviceMemory(NamedTuple):
    """The bytes that a device has."""

    total: int
    free: int


@dataclass(frozen=True)
class Layout:
    """All that is fixed when a graph is recorded."""

    graph: Graph
    capacity: Capacity
    arena: Arena
    cache_dtype: str
    dtype: str = "float32"  # Of the arena.
    drafting: Graph | None = None  # Shares the graph's weights, arena, cache and step buffers.
    block: DraftBlock | None = None  # If that takes a block, and not a token, of a request.
    whole_blocks: Blocks | None = None  # Of all the stages together, if this is one.

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.graph, self.drafting) if self.drafting else (self.graph,)

    @property
    def ops(self) -> list[Op]:
        return [op for graph in self.graphs for op in graph.ops]

    @cached_property
    def blocks(self) -> Blocks:
        """Where each layer's state is in the pool. `capacity` must have been `fit` to it."""
        states: dict[str, State] = {}
        for op in self.ops:
            if op.state:
                states.setdefault(op.layer, op.state)  # type: ignore[attr-defined]
        if self.whole_blocks:
            return lay_out_stage(self.whole_blocks, states, ITEM_BYTES[self.cache_dtype])
        return lay_out_blocks(states, ITEM_BYTES[self.cache_dtype])

    def weights(self) -> list[Weight]:
        return [*dict.fromkeys(weight for graph in self.graphs for weight in graph.weights())]

    def modules(self) -> list[Module]:
        return [*{module.name: module for op in self.ops for module in op.modules}.values()]


class Recording(Protocol):
    """A list of launches over fixed buffers."""

    def __len__(self) -> int: ...

    def replay(self) -> None:
        """Runs them all on what the step buffers hold now. A device may still be at it after."""

    def launch(self, index: int, /) -> None:
        """Runs one."""


class Link(Protocol):
    """Between the host's step buffers and those that the kernels use. Nothing here waits."""

    def send(self) -> None:
        """Sends the host's buffers, which may be written again as soon as this returns."""

    def send_masks(self) -> None:
        """Does what `send` does, when only `masks` and `row_masks` have changed since the last."""

    def fetch(self) -> Callable[[], Draws]:
        """Starts to fetch the head's last draws. Calling the result waits for them."""


class BlockStore(Protocol):
    """The pool's blocks, whatever they hold.

    Each call comes after the replays that have been started and before later ones. None waits.
    """

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies each source to its target. No target may also be a source."""

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        """Starts to read the blocks out. Calling the result waits for their bytes."""

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        """Writes in what `read` gave, here or for the same layout and backend elsewhere."""


class AdapterSlots(Protocol):
    """Tables that the recordings read at replay. Only `set` must be called between two steps."""

    def base_rows(self, weight: Weight, first: int, end: int) -> Floats:
        """Returns a weight's rows as the kernels compute with them."""

    def prepare(self, adapter: Adapter) -> object:
        """Puts an adapter into the backend's own form."""

    def size(self, prepared: Any) -> int:
        """Returns what an adapter takes of `Capacity.adapter_bytes` while it is in a slot."""

    def set(self, slot: int, prepared: Any) -> None:
        """Puts a prepared adapter into a slot. None empties it."""


@dataclass(frozen=True, eq=False)
class StagedWeights:
    """Other weights for a program, read and packed, which no step uses yet."""

    base_rows: BaseRows
    swap: Callable[[], None]  # Puts them in the old ones' places, while no step is in flight.


@dataclass(frozen=True)
class Program:
    """A recorded model: its recordings, and the memory that they use."""

    buffers: StepBuffers
    link: Link
    body: Recording
    head: Recording
    arena: Any  # Arrays or tensors.
    cache: Any
    blocks: BlockStore
    adapters: AdapterSlots
    # Captures or compiles, with a progress bar if asked, and says how steps will run.
    get_ready: Callable[[bool], str]
    drafting: tuple[Recording, ...] = ()  # The body and the head of `Layout.drafting`.
    # Given how many first blocks have been used, makes a few more resident. False if none is due.
    warm_blocks: Callable[[int], bool] = lambda used: False
    # Makes these blocks resident, ahead of a write. Any thread may call it, at any time.
    touch_blocks: Callable[[Sequence[int]], None] = lambda blocks: None
    # Reads other weights beside the steps. The layout may differ only in its FP8 cache's scales.
    stage_weights: Callable[[Layout, ReadWeight], StagedWeights] | None = None


class Backend(Protocol):
    """A way to run a graph on a platform. It can size a model without opening the device."""

    @property
    def name(self) -> str: ...

    @property
    def platform(self) -> Platform: ...

    @property
    def description(self) -> str: ...

    @property
    def kernels(self) -> str:
        """A name for its arithmetic, equal where the same inputs give the same bits."""

    @property
    def pads_steps(self) -> bool:
        """Whether its recordings have fixed shapes, to which steps are padded."""

    @property
    def steps_in_flight(self) -> int:
        """How many steps may be scheduled before the first of them is committed."""

    def open(self) -> DeviceMemory | None:
        """Says what to install if it cannot run here. None if the memory is the host's."""

    def close(self) -> None:
        """Gives the device back what the programs that have been dropped took."""

    def lower(self, graph: Graph, dtype: str) -> Graph:
        """Fuses ops into the ones that it has kernels for."""

    def cache_dtype(self, graph: Graph, dtype: str) -> str:
        """Returns what `--kv-cache-dtype auto` stands for, with activations of type `dtype`."""

    def place(self, graph: Graph, capacity: Capacity) -> Arena: ...

    def weight_bytes(self, weight: Weight) -> int: ...

    def bytes_read(self, weight: Weight) -> int:
        """Returns how many of those a step reads if it uses the whole weight."""

    def block_bytes(self, size: int) -> int:
        """Returns what a block of `size` bytes takes in the pool, with any padding."""

    def graph_bytes(self, layout: Layout) -> int:
        """Returns the bytes that its device graphs take, if it captures any."""

    def scratch_bytes(self, layout: Layout) -> int:
        """Returns what a step needs besides the arena and the step buffers."""

    def record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None = None) -> Program:
        """Reads each weight once. A sharded graph needs `exchange`."""
