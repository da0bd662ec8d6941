"""A pipeline stage's body: it takes values from the stage before, and gives some to the next."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

from playhead.backends.contract import Layout, Program
from playhead.checkpoint.tensors import Array
from playhead.graph.arena import Place
from playhead.runtime.parallel.channel import Channel, as_bytes
from playhead.runtime.parallel.links import Links


def as_stage(program: Program, layout: Layout, links: Links) -> Program:
    if not (links.previous or links.following):
        return program
    return replace(program, body=_StageBody(program, layout, links))


class _StageBody:
    """A recording between two copies, out of the arena and into it. Values cross as their bits."""

    def __init__(self, program: Program, layout: Layout, links: Links) -> None:
        self._own = program.body
        self._counts = program.buffers.counts
        self._padded = layout.capacity.padded
        self._links = links
        self._received, self._sent = (
            [_view(program.arena, layout.arena.places[value]) for value in values]
            for values in (layout.graph.received, layout.graph.sent)
        )
        # The next stage reads only when it comes to that step, and this one must not wait for it.
        self._sender = ThreadPoolExecutor(1, "playhead-stage")
        self._backlog: Future[None] | None = None

    def __len__(self) -> int:
        return len(self._own) + 2

    def replay(self) -> None:
        self._receive()
        self._own.replay()
        self._send()

    def launch(self, index: int, /) -> None:
        if index == 0:
            self._receive()
        elif index <= len(self._own):
            self._own.launch(index - 1)
        else:
            self._send()

    def _receive(self) -> None:
        if channel := self._links.previous:
            for rows in self._live(self._received):
                if isinstance(rows, np.ndarray):
                    channel.receive_into(rows)
                else:
                    on_host = rows.new_empty(rows.shape, device="cpu")
                    channel.receive_into(as_bytes(on_host))
                    rows.copy_(on_host)

    def _send(self) -> None:
        if channel := self._links.following:
            for rows in self._live(self._sent):
                if isinstance(rows, np.ndarray):
                    self._hand_over(channel, rows)
                else:
                    on_host = rows.new_empty(rows.shape, device="cpu").copy_(rows)
                    self._hand_over(channel, as_bytes(on_host))

    def _hand_over(self, channel: Channel, rows: Array) -> None:
        """Sends at once what the socket takes. The thread would wait for the GIL and a core."""
        if not self._backlog or self._backlog.done():
            rows = channel.send_some(rows)
        if rows.size:  # If that fails, rank 0 notices the rank that is gone.
            self._backlog = self._sender.submit(channel.send_array, rows.copy())

    def _live(self, views: list[Any]) -> list[Any]:
        """Returns the step's rows of each, with the padding, which the kernels read too."""
        count = self._padded(int(self._counts[0]))
        return [view[:count] for view in views]


def _view(arena: Any, place: Place) -> Any:
    shape = place.rows, place.width
    if isinstance(arena, np.ndarray):
        return arena[place.offset : place.end].reshape(shape)
    return arena.as_strided(shape, (place.stride, 1), place.offset)
