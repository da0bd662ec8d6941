"""Records a graph as native launches. One recording serves every batch shape."""

from collections.abc import Callable, Sequence
from functools import partial

from playhead.backends.contract import Exchange, Layout, Program, ReadWeight, Recording
from playhead.backends.cpu import _native
from playhead.backends.cpu.adapters import CpuSlots
from playhead.backends.cpu.lowering import OPS, NativeLaunch
from playhead.backends.cpu.operands import Operands
from playhead.backends.cpu.staging import stage_weights
from playhead.graph.ops import Op
from playhead.step_buffers import Draws, StepBuffers


class _SharedBuffers:
    """The link of a backend whose kernels use the host's own step buffers."""

    def __init__(self, buffers: StepBuffers) -> None:
        self._buffers = buffers

    def send(self) -> None:
        self._buffers.take_edits()

    def send_masks(self) -> None:
        pass

    def fetch(self) -> Callable[[], Draws]:
        arrays, rows = self._buffers.arrays, self._buffers.counts[2]
        draws = Draws(*(arrays[name][:rows].copy() for name in Draws._fields))
        return lambda: draws


class _Pausing:
    """Native recordings, between which the ranks exchange their results."""

    def __init__(self, pieces: list[_native.Recording | Callable[[], None]]) -> None:
        self._replays = [each if callable(each) else each.replay for each in pieces]
        self._launches: list[Callable[[], None]] = []
        for each in pieces:
            self._launches += (
                [each] if callable(each) else [partial(each.launch, i) for i in range(len(each))]
            )

    def __len__(self) -> int:
        return len(self._launches)

    def replay(self) -> None:
        for replay in self._replays:
            replay()

    def launch(self, index: int, /) -> None:
        self._launches[index]()


def record(
    device: _native.Device, layout: Layout, read: ReadWeight, exchange: Exchange | None
) -> Program:
    OPS.check(layout.ops)
    capacity, graph = layout.capacity, layout.graph
    operands, buffers = Operands(device, layout, read, exchange), StepBuffers(capacity)
    slots = _native.AdapterSlots(device, capacity.adapters + 1, graph.vocab, graph.largest_vocab)
    launches: list[NativeLaunch] = []
    body, head, *drafting = (
        _record_part(listed, part, operands, buffers, slots, launches)
        for each in layout.graphs
        for listed, part in ((each.body, _native.Part.body), (each.head, _native.Part.head))
    )
    operands.end_reading()
    # NumPy has no bfloat16 or FP8, so such a cache is seen as its bits.
    bits = {"bfloat16": "uint16", "fp8_e4m3": "uint8"}
    cache_dtype = bits.get(layout.cache_dtype, layout.cache_dtype)
    return Program(
        buffers,
        _SharedBuffers(buffers),
        body,
        head,
        operands.arena,
        operands.blocks.bytes.reshape(-1).view(cache_dtype),
        operands.blocks,
        CpuSlots(device, slots, operands.matrices | operands.vectors),
        lambda show_progress: "replayed",
        tuple(drafting),
        warm_blocks=operands.blocks.warm,
        touch_blocks=operands.blocks.touch,
        stage_weights=partial(stage_weights, operands, launches),
    )


def _record_part(
    listed: Sequence[Op],
    part: _native.Part,
    operands: Operands,
    buffers: StepBuffers,
    slots: _native.AdapterSlots,
    launches: list[NativeLaunch],
) -> Recording:
    """Returns one native recording, unless some ops must run in Python. Adds to `launches`."""

    def pause(run: Callable[[int], None]) -> None:
        run(buffers.counts[0 if part is _native.Part.body else 2])

    start = partial(_native.Recording, slots, buffers, operands.layout.capacity.blocks, part)
    recording = start()
    pieces: list[_native.Recording | Callable[[], None]] = [recording]
    for op in listed:
        lowered = OPS.lower(op, operands)
        if isinstance(lowered, NativeLaunch):
            inputs, outputs = [*map(operands.view, op.inputs)], [*map(operands.view, op.outputs)]
            recording.append(lowered.name, inputs, outputs, lowered.arguments)
            launches.append(lowered)
        else:
            recording = start()
            pieces += [partial(pause, lowered), recording]
    if len(pieces) == 1:
        return recording
    return _Pausing([each for each in pieces if callable(each) or len(each)])
