"""Fixes every limit of an engine, and refuses at once what would not fit."""

from dataclasses import dataclass, replace

import numpy as np

from playhead.backends.contract import Backend, Layout
from playhead.errors import SettingsError
from playhead.graph.arena import plan_arena
from playhead.models.model import Model
from playhead.plan.settings import Settings
from playhead.progress import format_bytes
from playhead.step import PAGE_SIZE, Capacity, StepBuffers, pages_for

_STEP_TOKENS = 512
_SEATS = 64
_HEAD_ROWS = 64
_STEP_ADAPTERS = 32
_RESERVE = 200 << 20  # For the tokenizer, the server and the requests in the queue.


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    weights: int
    cache: int
    step: int
    reserve: int = _RESERVE

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.step + self.reserve

    def __str__(self) -> str:
        return " + ".join(f"{format_bytes(size)} {name}" for name, size in vars(self).items())


@dataclass(frozen=True)
class Plan:
    layout: Layout
    memory: Memory
    resident_adapters: int

    @property
    def cache_tokens(self) -> int:
        return (self.layout.capacity.pages - 1) * PAGE_SIZE

    @property
    def longest_request(self) -> int:
        return min(self.layout.capacity.context, self.cache_tokens)


def make_plan(model: Model, settings: Settings, backend: Backend, free_memory: int) -> Plan:
    graph = model.graph
    capacity = step_capacity(model, settings, backend)
    arena = plan_arena(graph, capacity.tokens, capacity.rows)
    cache_dtype = "float16" if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype
    page_bytes = backend.page_bytes(
        PAGE_SIZE * graph.cached_per_token * np.dtype(cache_dtype).itemsize
    )
    memory = Memory(
        weights=sum(map(backend.weight_bytes, graph.weights())),
        cache=page_bytes,  # The spare page.
        step=4 * arena.floats + StepBuffers(capacity).nbytes,
    )

    if settings.max_total_tokens:
        pages = pages_for(settings.max_total_tokens)
    else:
        # The machine's memory is not ours alone: take half, or more for one full context.
        room = (free_memory - memory.total) // page_bytes
        pages = max(1, room // 2, min(room * 4 // 5, pages_for(capacity.context)))
    memory = replace(memory, cache=(pages + 1) * page_bytes)
    if memory.total > free_memory:
        raise SettingsError(
            f"not enough memory: {memory} = {format_bytes(memory.total)}, but only "
            f"{format_bytes(free_memory)} is free. Lower --max-total-tokens or "
            "--chunked-prefill-size, or serve a smaller or a quantised model"
        )
    layout = Layout(graph, replace(capacity, pages=pages + 1), arena, cache_dtype)
    resident = settings.max_loaded_loras or 2 * max(_STEP_ADAPTERS, capacity.adapters)
    return Plan(layout, memory, resident)


def step_capacity(model: Model, settings: Settings, backend: Backend) -> Capacity:
    context = settings.context_length or min(model.context, 1 << 24)
    if context > model.context:
        raise SettingsError(
            f"--context-length {context}: this model was made for at most {model.context} tokens"
        )
    tokens = settings.chunked_prefill_size or max(_STEP_TOKENS, settings.max_running_requests or 0)
    # Every running request must fit in one step, or some would wait for ever behind the others.
    seats = min(settings.max_running_requests or _SEATS, tokens)
    rows = min(_HEAD_ROWS, tokens)
    powers = (1 << bit for bit in range(tokens.bit_length()))
    buckets = tuple(sorted({*powers, rows, tokens})) if backend.pads_steps else ()
    # Half of the resident adapters, which leaves the other half to pin.
    half = (settings.max_loaded_loras or 2 * _STEP_ADAPTERS) // 2
    adapters = settings.max_loras_per_batch or max(1, min(_STEP_ADAPTERS, half))
    return Capacity(tokens, rows, seats, context, pages=1, buckets=buckets, adapters=adapters)
