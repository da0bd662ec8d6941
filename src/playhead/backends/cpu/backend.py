"""Chooses the native kernels, and sizes a model for them."""

import logging
from functools import cache, partial

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight
from playhead.backends.cpu import _native
from playhead.backends.cpu.matrices import as_16_bits, bytes_read, weight_bytes
from playhead.backends.cpu.memory import block_bytes
from playhead.backends.cpu.recording import record
from playhead.backends.platforms import PLATFORMS
from playhead.errors import SettingsError
from playhead.graph.arena import Arena, plan_arena
from playhead.graph.ops import Graph, LatentAttention, SparseAttention, Weight
from playhead.graph.passes import mark_tables, optimise
from playhead.step import Capacity

log = logging.getLogger(__name__)


@cache
def _passes_self_check(kernels: str) -> bool:
    if kernels != "baseline" and (wrong := _native.Device(kernels, 1).self_check()):
        log.warning(
            "the %s kernels give wrong results on this CPU (%s), so slower ones are used; "
            "please report this",
            kernels,
            wrong,
        )
        return False
    return True


class CpuBackend:
    """The backend that replays a step as one call into the C++ kernels."""

    name = "cpu"
    platform = PLATFORMS["cpu"]
    pads_steps = False
    steps_in_flight = 1  # The host's cores are the device, so there is nothing to overlap.

    def __init__(self, threads: int, kernels: str | None = None, exact: bool = False) -> None:
        runnable = _native.runnable_kernels()
        kernels = kernels or runnable[0]
        if kernels not in runnable:
            raise SettingsError(f"--cpu-kernels {kernels}: this CPU can run {', '.join(runnable)}")
        kernels = next(filter(_passes_self_check, runnable[runnable.index(kernels) :]))
        self.description = f"cpu, {kernels} kernels, {threads} thread{'s' * (threads > 1)}"
        self.kernels = f"{kernels} in {'float32' if exact else 'mixed precision'}"
        self.device = _native.Device(kernels, threads, exact)

    def open(self) -> None:
        """Does nothing, since all that it needs is built in."""

    def close(self) -> None:
        """Does nothing, since a program's memory is unmapped when it is dropped."""

    def lower(self, graph: Graph, dtype: str) -> Graph:
        graph = mark_tables(graph)
        if graph.vector_width and self.device.dots_shorts and not self.device.exact:
            graph = graph.map_modules(partial(as_16_bits, self.device))
        return optimise(graph)

    def cache_dtype(self, graph: Graph, dtype: str) -> str:
        """Chooses bfloat16 if attention can multiply it as it is, and else the finer float16."""
        has_latents = any(
            isinstance(op, LatentAttention) or (isinstance(op, SparseAttention) and op.was_latent)
            for op in graph.body
        )
        is_faster = self.device.dots_bfloat16 and not (self.device.exact or has_latents)
        return "bfloat16" if is_faster else "float16"

    def place(self, graph: Graph, capacity: Capacity) -> Arena:
        return plan_arena(graph, capacity.tokens, capacity.rows)

    def scratch_bytes(self, layout: Layout) -> int:
        """Returns 0: the kernels take a few megabytes, which the reserve covers."""
        return 0

    def graph_bytes(self, layout: Layout) -> int:
        return 0

    def weight_bytes(self, weight: Weight) -> int:
        return weight_bytes(self.device, weight)

    def bytes_read(self, weight: Weight) -> int:
        return bytes_read(self.device, weight)

    def block_bytes(self, size: int) -> int:
        return block_bytes(size)

    def record(self, layout: Layout, read: ReadWeight, exchange: Exchange | None = None) -> Program:
        return record(self.device, layout, read, exchange)
