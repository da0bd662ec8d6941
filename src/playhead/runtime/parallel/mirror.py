"""Rank 0's program, wrapped so that every other rank does the same to its own."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from playhead.adapters.patch import Adapter, BaseRows, Patch
from playhead.adapters.sharding import shard_adapter
from playhead.backends.contract import BlockBytes, Layout, Program, Recording
from playhead.checkpoint.tensors import Array, Tensor
from playhead.errors import EngineError
from playhead.runtime.parallel.channel import Channel, Message
from playhead.step import Draws, StepBuffers


class Mirror:
    """The link, the block store and the adapter slots of all ranks together."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        base_rows: BaseRows,
        steps: Sequence[Channel],
        adapters: Sequence[Channel],
    ) -> None:
        self.base_rows = base_rows
        self.broken = False  # Set before the collectives are aborted.
        self._own = program
        self._layout = layout
        self._steps = steps
        self._adapters = adapters
        self._numbers = count()
        self._asking = threading.Lock()  # Answers come on the adapters' channels, one at a time.
        self._dropped: deque[int] = deque()  # By finalisers, which may not take a lock.

    def program(self) -> Program:
        own = self._own
        listed = enumerate((own.body, own.head, *own.drafting))
        body, head, *drafting = (_Mirrored(each, {"play": i}, self._tell) for i, each in listed)
        return replace(
            own,
            link=self,
            body=body,
            head=head,
            blocks=self,
            adapters=self,
            drafting=tuple(drafting),
        )

    def send(self) -> None:
        buffers = self._own.buffers
        edits, sparse = buffers.edits, buffers.sparse_rows()
        words = np.concatenate(
            [buffers.arrays[name].ravel().view(np.int32) for name in buffers.small]
        )
        values = [buffers.arrays[table][seat, first:end] for table, seat, first, end in edits]
        self._tell({"edits": edits, "sparse": [*sparse]}, [words, *sparse.values(), *values])
        self._own.link.send()

    def send_masks(self) -> None:
        self.send()

    def fetch(self) -> Callable[[], Draws]:
        wait = self._own.link.fetch()

        def draws() -> Draws:
            drawn = wait()
            if self.broken:  # On a GPU an aborted collective ends as if it had succeeded.
                raise ConnectionError("a rank has gone")
            return drawn

        return draws

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        self._tell({"blocks": "copy"}, [np.array([sources, targets], np.int32)])
        self._own.blocks.copy(sources, targets)

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        """Reads every rank's bytes of each block, side by side, and waits for them."""
        with self._asking:
            self._tell({"blocks": "read"}, [np.array(blocks, np.int32)])
            own = self._own.blocks.read(blocks)()
            contents = np.hstack([own, *(channel.receive()[1][0] for channel in self._adapters)])
        return lambda: contents

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        own, *others = map(np.ascontiguousarray, np.hsplit(contents, 1 + len(self._steps)))
        for channel, share in zip(self._steps, others, strict=True):
            channel.send({"blocks": "write"}, [np.array(blocks, np.int32), share])
        self._own.blocks.write(blocks, own)

    def prepare(self, adapter: Adapter) -> "_Prepared":
        """Returns once every rank has its share."""
        own = self._own.adapters.prepare(shard_adapter(adapter, self._layout.ops, 0))
        (message, arrays), number = pack_adapter(adapter), next(self._numbers)
        try:
            with self._asking:
                for channel in self._adapters:
                    channel.send({"number": number, **message}, arrays)
                sizes = [channel.receive()[0]["size"] for channel in self._adapters]
        except OSError as error:
            raise EngineError("a rank has gone; see the log") from error
        prepared = _Prepared(number, own, max(self._own.adapters.size(own), *sizes))
        weakref.finalize(prepared, self._dropped.append, number)
        return prepared

    def size(self, prepared: "_Prepared") -> int:
        return prepared.size

    def set(self, slot: int, prepared: "_Prepared | None") -> None:
        self._tell({"slot": slot, "adapter": prepared and prepared.number})
        self._own.adapters.set(slot, prepared and prepared.own)

    def forget_dropped(self) -> None:
        while self._dropped:
            self._tell({"forget": self._dropped.popleft()})

    def _tell(self, message: Mapping[str, Any], arrays: Sequence[Array] = ()) -> None:
        for channel in self._steps:
            channel.send(message, arrays)


def apply_step(
    buffers: StepBuffers, edits: Sequence[Any], sparse: Sequence[str], arrays: Sequence[Array]
) -> None:
    """Writes what `Mirror.send` has sent into another rank's buffers."""
    left, start = iter(arrays), 0
    words = next(left)
    for target in (buffers.arrays[name].ravel().view(np.int32) for name in buffers.small):
        target[:] = words[start : (start := start + len(target))]
    for name, rows in zip(sparse, left, strict=False):
        buffers.arrays[name][: len(rows)] = rows
    for (table, seat, first, _), values in zip(edits, left, strict=True):
        buffers.edit(table, seat, first, values.tolist())


def pack_adapter(adapter: Adapter) -> tuple[Message, list[Array]]:
    patches, arrays = {}, list[Array]()
    for module, patch in adapter.patches.items():
        held = {name: value for name, value in vars(patch).items() if isinstance(value, np.ndarray)}
        held |= {"weight": patch.weight.raw} if patch.weight else {}
        patches[module] = patch.scale, patch.weight and patch.weight.dtype, [*held]
        arrays += held.values()
    return {"vocab": adapter.vocab, "patches": patches}, arrays


def unpack_adapter(message: Message, arrays: Sequence[Array]) -> Adapter:
    patches, left = {}, iter(arrays)
    for module, (scale, dtype, names) in message["patches"].items():
        held: dict[str, Any] = {name: next(left) for name in names}
        held |= {"weight": Tensor(dtype, held["weight"])} if dtype else {}
        patches[module] = Patch(scale=scale, **held)
    return Adapter(message["vocab"], patches)


@dataclass(eq=False)
class _Prepared:
    """An adapter of which every rank has its share, under one number."""

    number: int
    own: object
    size: int  # The largest on any rank.


@dataclass(frozen=True)
class _Mirrored:
    """A recording that the other ranks are told to play too."""

    own: Recording
    message: Mapping[str, int]
    tell: Callable[[Mapping[str, int]], None]

    def __len__(self) -> int:
        return len(self.own)

    def replay(self) -> None:
        self.tell(self.message)
        self.own.replay()

    def launch(self, index: int, /) -> None:
        if index == 0:
            self.tell(self.message)
        self.own.launch(index)
