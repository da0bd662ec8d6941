"""Divides the memory, and refuses at once what would not fit."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from playhead.adapters.config import MAX_RANK
from playhead.backends.contract import Backend, DeviceMemory, Layout
from playhead.backends.device import sizes
from playhead.errors import SettingsError
from playhead.graph.arena import Arena
from playhead.graph.ops import ITEM_BYTES, Graph
from playhead.graph.stages import cut_into_stages
from playhead.models.model import Model
from playhead.progress import format_bytes
from playhead.runtime.plan.cache import CacheSizer, Pool, concurrency, longest_request
from playhead.runtime.plan.host_tier import share_of_host_tier, size_host_tier
from playhead.runtime.plan.images import tower_bytes
from playhead.runtime.plan.limits import STEP_ADAPTERS, Ruled, choose_limits
from playhead.settings import Settings
from playhead.step import PAGE_SIZE, Capacity, round_up
from playhead.step_buffers import StepBuffers

_HOST_RESERVE = 200 << 20  # For the tokenizer, the server and the requests in the queue.
_DEVICE_RESERVE = 1 << 30  # For the driver and the libraries' workspaces.
_DEVICE_SLACK = 0.03  # Of all its memory, for the gaps that an allocator leaves.
_USUAL_RANK = 16
_LEAST_POOL = 16 << 20


@dataclass(frozen=True)
class Memory:
    """The bytes of each part of the plan."""

    weights: int
    cache: int
    adapters: int
    arena: int
    step: int  # Its buffers and the kernels' scratch.
    graphs: int  # Device graphs, such as CUDA graphs.
    draft_model: int  # All of the above, for it.
    reserve: int
    vision_tower: int = 0  # Its weights, and what it takes while it encodes the largest image.
    host_tier: int = 0  # This rank's share of the cache's tier, if that is in the same memory.

    @property
    def total(self) -> int:
        return sum(vars(self).values())

    def __str__(self) -> str:
        parts = (
            f"{format_bytes(size)} {name.replace('_', ' ')}"
            for name, size in vars(self).items()
            if size
        )
        return " + ".join(parts)


class OutOfMemoryError(SettingsError):
    """The plan does not fit in a device."""


class Stage(NamedTuple):
    """What a rank of one pipeline stage holds."""

    layout: Layout
    memory: Memory


@dataclass(frozen=True)
class Plan:
    """All that is decided before a weight is read."""

    stages: tuple[Stage, ...]
    resident_adapters: int
    rules: Mapping[str, str]  # What set each limit.
    draft: Layout | None
    host_tier: int  # The bytes of the cache's tier in host memory, for all ranks.

    @property
    def layout(self) -> Layout:
        """Rank 0's, which is the last stage's. All stages have its capacity."""
        return self.stages[-1].layout

    @property
    def memory(self) -> Memory:
        return self.stages[-1].memory

    @property
    def cache_tokens(self) -> int:
        """The tokens that the cache holds if every paged layer keeps them all."""
        capacity = self.layout.capacity
        return capacity.tokens_in(capacity.blocks - 1 - capacity.state_reserve)

    def tokens_in(self, size: int) -> int:
        """Returns the tokens in so many bytes of blocks that have one rank's part of each stage."""
        block = sum(stage.layout.blocks.size for stage in self.stages)
        return self.layout.capacity.tokens_in(size // block)

    @cached_property
    def longest_request(self) -> int:
        return longest_request(self.layout.capacity)


def make_plan(
    model: Model,
    settings: Settings,
    backend: Backend,
    available: DeviceMemory,
    drafter: Model | None = None,
) -> Plan:
    limits = choose_limits(model, settings, backend, available.total)
    capacity, own = limits.capacity, backend.platform.has_own_memory
    stages = lay_out_stages(model, capacity, settings, backend, available.free)
    reserve = _DEVICE_RESERVE + int(_DEVICE_SLACK * available.total) if own else _HOST_RESERVE
    if not own:  # Each front-end process has a tokenizer, a server and requests of its own.
        reserve += settings.api_server_count * _HOST_RESERVE // settings.local_ranks
    layouts = [stage.layout for stage in stages]
    memories = [replace(stage.memory, reserve=reserve) for stage in stages]
    sharing = not settings.disable_radix_cache
    sizers = [
        CacheSizer(Pool(layout.capacity, memory.cache), None, settings.max_total_tokens, sharing)
        for layout, memory in stages
    ]
    # Rank 0 is in the last stage, and has any draft model and vision tower.
    draft, dtype = None, layouts[-1].dtype
    if drafter:
        plain = replace(
            capacity,
            context=min(capacity.context, drafter.context),
            short_context=drafter.graph.short_context,
            adapters=0,
            mask_words=1,
        )
        draft, its = lay_out(drafter, plain, settings, backend, available.free)
        memories[-1] = replace(memories[-1], draft_model=its.total)
        sizers[-1] = replace(sizers[-1], draft=Pool(draft.capacity, its.cache))
    if model.vision:
        tower = tower_bytes(model.vision, settings, capacity.context, dtype, on_host=not own)
        memories[-1] = replace(memories[-1], vision_tower=tower)
    pool = Ruled(0, "outside the plan: each takes its own size when it is loaded")
    if backend.name != "cpu":
        room = available.free - max(memory.total for memory in memories)
        pool = max(_adapter_pool(layout, settings, room) for layout in layouts)
        memories = [
            replace(memory, adapters=pool.value + sizes.table_bytes(layout))
            for layout, memory in zip(layouts, memories, strict=True)
        ]

    room = available.free - max(memory.total for memory in memories)
    share = 0 if capacity.whole_texts else share_of_host_tier(settings, backend, room)
    memories = [replace(memory, host_tier=share) for memory in memories]

    # Every stage has as many blocks, each of its own size.
    choices = [
        _choose_blocks(sizer, memory, layouts[-1].cache_dtype, settings, backend, available)
        for sizer, memory in zip(sizers, memories, strict=True)
    ]
    blocks, sizer = min(blocks for blocks, _ in choices), sizers[-1]
    memories = [replace(memory, cache=(blocks.value + 1) * memory.cache) for memory in memories]
    if draft and sizer.draft:
        draft_blocks = sizer.draft_blocks(blocks.value, choices[-1][1], own)
        size = memories[-1].draft_model + draft_blocks * sizer.draft.block_bytes
        memories[-1] = replace(memories[-1], draft_model=size)
        draft = replace(draft, capacity=replace(draft.capacity, blocks=draft_blocks + 1))
    if (memory := max(memories, key=lambda each: each.total)).total > available.free:
        where = "" if own else " within this process's limits (cgroup, ulimit)"
        raise OutOfMemoryError(
            f"not enough memory: {memory} = {format_bytes(memory.total)}, but only "
            f"{format_bytes(available.free)} is free{where}. Lower --max-total-tokens, "
            "--chunked-prefill-size or --max-lora-rank, or serve a smaller or a quantised model"
            + ("; --max-images 0 leaves out the vision tower" if model.vision else "")
        )
    capacity = replace(sizer.sized(blocks.value), adapter_bytes=pool.value)
    resident = settings.max_loaded_loras or 2 * max(STEP_ADAPTERS, capacity.adapters)
    rules = limits.rules | {"cache_tokens": blocks.rule, "adapters": pool.rule}
    if capacity.takes_snapshots and (seats := concurrency(capacity, 1)) < capacity.seats:
        capacity = replace(capacity, seats=seats)
        rules["max_running_requests"] = "capped by the recurrent states that fit in the cache"
    layouts = [replace(layout, capacity=capacity) for layout in layouts]
    tier = size_host_tier(settings, backend, share, [memory.cache for memory in memories])
    rules["host_tier"], tier_bytes = tier.rule, 0 if capacity.whole_texts else tier.value
    return Plan(tuple(map(Stage, layouts, memories)), resident, rules, draft, tier_bytes)


def _choose_blocks(
    sizer: CacheSizer,
    memory: Memory,
    cache_dtype: str,
    settings: Settings,
    backend: Backend,
    available: DeviceMemory,
) -> tuple[Ruled, int]:
    """Returns the blocks that a stage could have, and the bytes that it has for its pools."""
    room = available.free - memory.total
    blocks = sizer.choose(room, backend.platform.has_own_memory)
    for left, flag in _shares_of_memory(sizer, memory, settings, available.total):
        room, blocks = min(room, left), min(blocks, Ruled(sizer.within(left), flag))
    numbers = sizer.model.block_bytes // ITEM_BYTES[cache_dtype]
    most = backend.platform.largest_tensor // numbers - 1
    return min(blocks, Ruled(most, "the largest tensor that the device can index")), room


def _shares_of_memory(
    sizer: CacheSizer, memory: Memory, settings: Settings, total: int
) -> Iterator[Ruled]:
    """Yields the bytes that each flag for a share of the memory leaves for the pools."""
    static = memory.weights + memory.draft_model
    for flag, share, taken in (
        ("--mem-fraction-static", settings.mem_fraction_static, static),
        ("--gpu-memory-utilization", settings.gpu_memory_utilization, memory.total),
    ):
        if share:
            left = int(share * total) - taken
            if sizer.within(left) < sizer.model.capacity.blocks_for(1):
                raise OutOfMemoryError(
                    f"{flag} {share} leaves no room for a cache: that is "
                    f"{format_bytes(left + taken)}, and {format_bytes(taken)} of it is needed first"
                )
            yield Ruled(left, flag)


def price_of_chunk(
    model: Model, settings: Settings, backend: Backend, memory: int
) -> tuple[int, int]:
    """Returns the chunk size, and the bytes that it would take to raise the largest step to it."""
    limits = choose_limits(model, settings, backend, memory)
    if limits.chunk <= limits.capacity.tokens:
        return limits.chunk, 0
    raised = replace(settings, cuda_graph_max_bs_prefill=limits.chunk, max_total_tokens=None)
    capacities = limits.capacity, choose_limits(model, raised, backend, memory).capacity
    now, then = (lay_out(model, each, settings, backend, memory)[1].total for each in capacities)
    return limits.chunk, then - now


def lay_out(
    model: Model, capacity: Capacity, settings: Settings, backend: Backend, free: int = sys.maxsize
) -> Stage:
    """Returns the layout and the memory of a model's last stage, which is often its only one."""
    return lay_out_stages(model, capacity, settings, backend, free)[-1]


def lay_out_stages(
    model: Model, capacity: Capacity, settings: Settings, backend: Backend, free: int = sys.maxsize
) -> list[Stage]:
    """Returns each stage's layout, and its memory with a cache of one block, the spare one."""
    dtype = _activation_dtype(model.graph, settings, backend)
    cache_dtype = _cache_dtype(model.graph, dtype, settings, backend)
    model = model.map_graphs(lambda graph: backend.lower(graph, dtype))
    unplaced = Arena(0, {})
    whole = Layout(model.graph, capacity, unplaced, cache_dtype, dtype, model.drafting, model.block)
    whole = replace(whole, capacity=whole.blocks.fit(capacity))
    *earlier, last = cut_into_stages(model.graph, model.drafting, model.cuts)
    stage = replace(whole, graph=last, whole_blocks=whole.blocks if earlier else None)
    layouts = [*(replace(stage, graph=each, drafting=None, block=None) for each in earlier), stage]
    return [_sized(layout, backend, free) for layout in layouts]


def _sized(layout: Layout, backend: Backend, free: int) -> Stage:
    """Places a layout's values in an arena, and adds up its memory."""
    capacity = layout.capacity
    arena = backend.place(layout.graph, capacity)
    if layout.drafting:  # The two graphs never run at once.
        other = backend.place(layout.drafting, capacity)
        arena = Arena(max(arena.floats, other.floats), {**arena.places, **other.places})
    layout = replace(layout, arena=arena)
    weights = sum(map(backend.weight_bytes, layout.weights()))
    page = backend.block_bytes(layout.blocks.size)
    # Scratch may grow with a sequence's length, but no sequence outgrows the cache.
    longest = min(capacity.context, max(0, free - weights) // page * PAGE_SIZE)
    scratch = backend.scratch_bytes(replace(layout, capacity=replace(capacity, context=longest)))
    memory = Memory(
        weights=weights,
        cache=page,
        adapters=0,
        arena=arena.floats * ITEM_BYTES[layout.dtype],
        step=StepBuffers(capacity).nbytes + scratch,
        graphs=backend.graph_bytes(layout),
        draft_model=0,
        reserve=0,
    )
    return Stage(layout, memory)


def _activation_dtype(graph: Graph, settings: Settings, backend: Backend) -> str:
    if backend.name == "cpu" or (backend.platform.name == "cpu" and settings.dtype == "auto"):
        return "float32"
    if settings.dtype != "auto":
        return settings.dtype
    stored: Counter[str] = Counter()
    for weight in graph.weights():
        stored[weight.dtype] += 0 if weight.packing else weight.size
    return stored.most_common(1)[0][0]


def _cache_dtype(graph: Graph, dtype: str, settings: Settings, backend: Backend) -> str:
    if settings.has_fp8_cache:
        return "fp8_e4m3"
    if settings.kv_cache_dtype != "auto":
        return settings.kv_cache_dtype
    return backend.cache_dtype(graph, dtype)


def _adapter_pool(layout: Layout, settings: Settings, room: int) -> Ruled:
    graph, count = layout.graph, layout.capacity.adapters
    rank = min(settings.max_lora_rank or _USUAL_RANK, MAX_RANK)
    largest = sizes.adapter_bytes(layout, MAX_RANK) + sizes.own_tables_bytes(graph, layout.dtype)
    usual = Ruled(count * sizes.adapter_bytes(layout, rank), f"{count} of rank {rank}")
    wanted = max(usual, Ruled(largest, f"one of rank {MAX_RANK} with its own embedding and head"))
    share = Ruled(max(0, room) // 8, "an eighth of what the weights leave")
    floor = Ruled(_LEAST_POOL, "the least that is set aside")
    if settings.max_lora_rank:
        count = settings.max_loras_per_batch or 1
        asked = count * sizes.adapter_bytes(layout, rank)
        floor = max(floor, Ruled(asked, f"{count} of --max-lora-rank"))
    size, rule = max(floor, min(wanted, share))
    return Ruled(round_up(size, sizes.POOL_UNIT), rule)
