"""Rank 0's program, wrapped so that every other rank does the same to its own."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from playhead.adapters.patch import Adapter, BaseRows, Patch
from playhead.adapters.sharding import shard_adapter
from playhead.backends.contract import BlockBytes, Layout, Program, Recording, StagedWeights
from playhead.checkpoint.tensors import Array, Tensor
from playhead.checkpoint.weights import StoredRows
from playhead.errors import EngineError, ModelError
from playhead.runtime.daemon_threads import DaemonThreads
from playhead.runtime.parallel.channel import Channel, Message
from playhead.runtime.reloading import Checkpoint
from playhead.step_buffers import Draws, Edit, StepBuffers


class Peer(NamedTuple):
    """Another rank, as rank 0 knows it."""

    steps: Channel
    adapters: Channel
    blocks: Channel
    block_bytes: int


class Mirror:
    """The link, the block store and the adapter slots of all ranks together."""

    def __init__(
        self, program: Program, layout: Layout, base_rows: BaseRows, peers: Sequence[Peer]
    ) -> None:
        self.base_rows = base_rows
        self.broken = False  # Set before the collectives are aborted.
        self._own = program
        self._buffers = program.buffers
        self._layout = layout
        self._peers = peers
        self._adapters = [peer.adapters for peer in peers]
        self._numbers = count()
        self._asking = threading.Lock()  # Answers come on the adapters' channels, one at a time.
        self._dropped: deque[int] = deque()  # By finalisers, which may not take a lock.
        self._receiver = DaemonThreads(1, "playhead-blocks")
        self._reads: weakref.WeakSet[Future[Callable[[], BlockBytes]]] = weakref.WeakSet()

    def close(self) -> None:
        """Fails the reads that have not ended."""
        for read in self._reads:
            read.cancel()
        for peer in self._peers:
            peer.blocks.interrupt()
        self._receiver.close(wait=True)

    def program(self) -> Program:
        own = self._own
        listed = enumerate((own.body, own.head, *own.drafting))
        body, head, *drafting = (_Mirrored(each, {"play": i}, self._do) for i, each in listed)
        return replace(
            own,
            buffers=self._buffers,
            link=self,
            body=body,
            head=head,
            blocks=self,
            adapters=self,
            drafting=tuple(drafting),
        )

    def send(self) -> None:
        self._do(self._own.link.send, *pack_step(self._buffers))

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
        pairs = np.array([sources, targets], np.int32)
        self._do(partial(self._own.blocks.copy, *pairs.tolist()), {"blocks": "copy"}, [pairs])

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        """Reads every rank's bytes of each block, side by side."""
        own: Future[Callable[[], BlockBytes]] = Future()
        self._reads.add(own)
        numbers, store, peers = np.array(blocks, np.int32), self._own.blocks, self._peers
        self._do(
            lambda: own.set_result(store.read(numbers.tolist())), {"blocks": "read"}, [numbers]
        )
        others = self._receiver.submit(lambda: [peer.blocks.receive()[1][0] for peer in peers])
        return lambda: np.hstack([own.result()(), *others.result()])

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        sizes = [self._layout.blocks.size, *(peer.block_bytes for peer in self._peers)]
        own, *others = map(np.ascontiguousarray, np.hsplit(contents, np.cumsum(sizes[:-1])))
        for peer, share in zip(self._peers, others, strict=True):
            peer.steps.send({"blocks": "write"}, [np.array(blocks, np.int32), share])
        self._own.blocks.write(blocks, own)

    def prepare(self, adapter: Adapter) -> "_Prepared":
        """Returns once every rank has its share."""
        own = self._own.adapters.prepare(shard_adapter(adapter, self._layout.ops))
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
        def own() -> None:  # It holds `prepared`, so that no rank forgets that before this.
            self._own.adapters.set(slot, prepared and prepared.own)

        self._do(own, {"slot": slot, "adapter": prepared and prepared.number})

    def stage_weights(self, checkpoint: Checkpoint, sample: str) -> StagedWeights:
        """Returns once every rank has staged its share. `sample` tells if they read one folder."""
        number, path = next(self._numbers), str(checkpoint.spec.folder.path.absolute())
        with ExitStack() as on_failure:
            on_failure.callback(self._dropped.append, number)
            with self._asking:
                self._ask_all({"number": number, "checkpoint": path, "sample": sample})
                try:
                    own = checkpoint.stage(self._own)
                finally:
                    answers = self._answers()
            for rank, answer in enumerate(answers, 1):
                if "error" in answer:
                    raise ModelError(f"rank {rank}: {answer['error']}")
            rows, later_rows = self._rows_after_update(checkpoint, own, number)
            swap = partial(self._swap_weights, own, number, later_rows)
            weakref.finalize(swap, on_failure.pop_all().close)
        return StagedWeights(rows, swap)

    def _rows_after_update(
        self, checkpoint: Checkpoint, own: StagedWeights, number: int
    ) -> tuple[BaseRows, BaseRows]:
        """Returns how adapters read the new weights before they are swapped in, and after."""
        rows = StoredRows(checkpoint.weights)
        return rows, rows

    def _swap_weights(self, own: StagedWeights, number: int, rows: BaseRows) -> None:
        with self._asking:
            self._do(own.swap, {"swap": number})
            self._catch_up()
            self._answers()
        self.base_rows = rows

    def _catch_up(self) -> None:
        """Does what `_do` has put off, which only a pipeline's does."""

    def _ask_all(self, message: Message) -> None:
        for channel in self._adapters:
            with suppress(OSError):  # Reading its answer will fail too.
                channel.send(message)

    def _answers(self) -> list[Message]:
        try:
            return [channel.receive()[0] for channel in self._adapters]
        except (OSError, ValueError) as error:  # The second, if the engine has closed.
            raise EngineError("a rank has gone; see the log") from error

    def forget_dropped(self) -> None:
        while self._dropped:
            self._tell(self._peers, {"forget": self._dropped.popleft()})

    def _do(
        self,
        own: Callable[[], object],
        message: Mapping[str, Any] | None,
        arrays: Sequence[Array] = (),
    ) -> None:
        """Tells the other ranks of an action, if there is a `message`, and does its `own` part."""
        if message:
            self._tell(self._peers, message, arrays)
        own()

    @staticmethod
    def _tell(
        peers: Sequence[Peer], message: Mapping[str, Any], arrays: Sequence[Array] = ()
    ) -> None:
        for peer in peers:
            peer.steps.send(message, arrays)


def pack_step(buffers: StepBuffers) -> tuple[Message, list[Array]]:
    """Returns what the host has written: the small buffers whole, and the tables' edits."""
    edits, sparse, arrays = buffers.edits, buffers.sparse_rows(), buffers.arrays
    parts = [arrays[name].ravel() for name in buffers.small]
    parts += [arrays[table][seat, first:end] for table, seat, first, end in edits]
    words = np.concatenate([part.view(np.int32) for part in parts])
    return {"edits": edits, "sparse": [*sparse]}, [words, *sparse.values()]


def apply_step(program: Program, message: Message, arrays: Sequence[Array]) -> None:
    """Writes what `pack_step` has returned into a rank's buffers, and sends those to its device."""
    buffers, (words, *sparse), start = program.buffers, arrays, 0
    edits = [Edit(*edit) for edit in message["edits"]]
    parts = [buffers.arrays[name].ravel() for name in buffers.small]
    parts += [buffers.arrays[table][seat, first:end] for table, seat, first, end in edits]
    for target in (part.view(np.int32) for part in parts):
        target[:] = words[start : (start := start + len(target))]
    for name, rows in zip(message["sparse"], sparse, strict=True):
        buffers.arrays[name][: len(rows)] = rows
    buffers.edits += edits
    program.link.send()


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
    do: Callable[[Callable[[], object], Mapping[str, int] | None], None]

    def __len__(self) -> int:
        return len(self.own)

    def replay(self) -> None:
        self.do(self.own.replay, self.message)

    def launch(self, index: int, /) -> None:
        self.do(partial(self.own.launch, index), None if index else self.message)
