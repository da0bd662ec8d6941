"""Sizes a model for the Triton kernels. Triton itself is imported only to run them."""

import os
from importlib.util import find_spec

from playhead.backends.contract import DeviceMemory, Exchange, Layout, Program, ReadWeight
from playhead.backends.device.backend import DeviceBackend
from playhead.backends.platforms import PLATFORMS, Platform
from playhead.backends.triton.tiles import Scratch
from playhead.errors import SettingsError
from playhead.graph import device_passes
from playhead.graph.arena import Arena, plan_arena
from playhead.graph.ops import Attention, Graph, LatentAttention, SparseAttention
from playhead.step import Capacity

_LARGEST = {"head_dim": 512, "kv_lora_rank": 512}  # Larger tiles do not fit in shared memory.
_NODE_BYTES = 4096  # An allowance for what the driver keeps for each launch of a device graph.


class TritonBackend(DeviceBackend):
    """The backend that replays Triton kernels from device graphs, such as CUDA graphs."""

    name = "triton"

    def __init__(self, platform: Platform, threads: int, eager: bool, deterministic: bool) -> None:
        super().__init__(platform, threads)
        self.eager = eager
        self.deterministic = deterministic

    def open(self) -> DeviceMemory | None:
        on_cpu = self.platform.name == "cpu"
        interpreted = os.environ.get("TRITON_INTERPRET") == "1"
        if on_cpu and not interpreted:
            raise SettingsError(
                "--backend triton needs a GPU; TRITON_INTERPRET=1 interprets its kernels on a CPU"
            )
        memory = super().open()
        if not find_spec("triton"):
            install = PLATFORMS["cuda" if on_cpu else self.platform.name].install
            raise SettingsError(f"--backend triton needs triton: {install}, or use --backend torch")
        if not interpreted:
            from playhead.backends.triton.recording import check_driver

            check_driver()
        return memory

    def lower(self, graph: Graph, dtype: str) -> Graph:
        for op in (op for op in graph.body if isinstance(op, Attention)):
            field = "kv_lora_rank" if isinstance(op, LatentAttention) else "head_dim"
            if op.head_dim > _LARGEST[field]:
                raise SettingsError(
                    f"--backend triton takes {field} up to {_LARGEST[field]}; use --backend torch"
                )
        for sparse in graph.body:
            if isinstance(sparse, SparseAttention) and sparse.value_dim > _LARGEST["kv_lora_rank"]:
                raise SettingsError(
                    f"--backend triton takes sparse attention's values up to "
                    f"{_LARGEST['kv_lora_rank']} wide; use --backend torch"
                )
        return device_passes.fuse(device_passes.cast(graph, dtype), expands=not self.deterministic)

    def place(self, graph: Graph, capacity: Capacity) -> Arena:
        return plan_arena(graph, capacity.tokens, capacity.rows, side_by_side=True)

    def scratch_bytes(self, layout: Layout) -> int:
        return Scratch.of(layout, self.deterministic).bytes(layout.dtype)

    def graph_bytes(self, layout: Layout) -> int:
        """Returns an allowance for the device graphs.

        An op is up to three launches, and each bucket is recorded with and without adapters.
        """
        if self.eager or not self.platform.graph_class:
            return 0
        bodies, heads = len(layout.capacity.buckets), len(layout.capacity.row_buckets)
        recorded = sum(
            len(graph.body) * bodies + len(graph.head) * heads for graph in layout.graphs
        )
        return 3 * 2 * recorded * _NODE_BYTES

    def _record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None) -> Program:
        from playhead.backends.triton.recording import record

        return record(
            self.runtime, self.threads, self.eager, self.deterministic, layout, read, exchange
        )
