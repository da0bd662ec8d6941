"""Sizes a model for plain PyTorch, which is imported only to run it."""

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.device.backend import DeviceBackend
from playhead.backends.device.sizes import FLOATS_AT_A_TIME
from playhead.backends.platforms import Platform
from playhead.graph import device_passes, passes
from playhead.graph.arena import Arena, plan_arena
from playhead.graph.ops import ITEM_BYTES, Graph, Grouped
from playhead.graph.state import Paged
from playhead.step import Capacity


class TorchBackend(DeviceBackend):
    """The backend that runs each op's PyTorch form, interpreted or compiled."""

    name = "torch"

    def __init__(self, platform: Platform, threads: int, compiles: bool) -> None:
        super().__init__(platform, threads)
        self.compiles = compiles

    def lower(self, graph: Graph, dtype: str) -> Graph:
        return device_passes.cast(passes.optimise(graph), dtype)

    def place(self, graph: Graph, capacity: Capacity) -> Arena:
        return plan_arena(graph, capacity.tokens, capacity.rows)

    def scratch_bytes(self, layout: Layout) -> int:
        """Returns room for PyTorch's own results: a few arenas, and one sequence's cache."""
        per_token = max(
            (op.state.numbers for op in layout.ops if isinstance(op.state, Paged)), default=0
        )
        results = 4 * layout.arena.floats * ITEM_BYTES[layout.dtype]
        stacks = [op.modules[0].weight.size for op in layout.ops if isinstance(op, Grouped)]
        results += 16 * max(stacks, default=0)  # One expert, while it is unpacked.
        return results + 4 * (2 * layout.capacity.context * per_token + 4 * FLOATS_AT_A_TIME)

    def _record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None) -> Program:
        from playhead.backends.torch.recording import record

        return record(self.runtime, self.threads, self.compiles, layout, read, exchange)
