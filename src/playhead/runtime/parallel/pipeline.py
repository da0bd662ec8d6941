"""The program of a whole pipeline, as rank 0 drives it from the last stage.

The earlier stages are told of a step at once. The last one's part is put off until the step's
result is asked for, so that the loop can start other steps first.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from playhead.adapters.patch import BaseRows
from playhead.backends.contract import BlockBytes, Layout, Program, StagedWeights
from playhead.checkpoint.tensors import Array, Floats
from playhead.errors import EngineError
from playhead.graph.ops import Weight
from playhead.runtime.parallel.mirror import Mirror, Peer, apply_step, pack_step
from playhead.runtime.reloading import Checkpoint
from playhead.step_buffers import Draws, StepBuffers


class Pipeline(Mirror):
    """A `Mirror` over stages. The runner writes buffers of its own, ahead of the last stage's."""

    def __init__(
        self,
        program: Program,
        layout: Layout,
        base_rows: BaseRows | None,
        peers: Sequence[Peer],
        stage_ranks: int,
    ) -> None:
        """With no `base_rows`, a weight's rows come from the stage that holds it."""
        super().__init__(program, layout, base_rows or self._held_rows, peers)
        self._reads_files = base_rows is not None
        self._buffers = StepBuffers(layout.capacity)
        self._last_stage, self._earlier = peers[: stage_ranks - 1], peers[stage_ranks - 1 :]
        self._put_off: deque[Callable[[], object]] = deque()
        self._unfetched = 0  # The fetches among those.
        self._own_weights = set(layout.weights())
        self._weights = {weight: i for i, weight in enumerate(layout.graph.whole.weights())}

    def send(self) -> None:
        message, arrays = pack_step(self._buffers)
        arrays = [array.copy() for array in arrays]
        self._buffers.take_edits()
        self._do(partial(apply_step, self._own, message, arrays), message, arrays)

    def fetch(self) -> Callable[[], Draws]:
        """The result runs the last stage up to here, and gives the others the tokens drawn."""
        of, fetch = self._buffers, super().fetch
        tokens = of.row_tokens[: 0 if self._layout.capacity.vector_width else of.counts[2]]
        seats, following = of.token_seats[tokens], of.token_positions[tokens] + 1
        [rows] = np.nonzero(following >= of.prompt_length[seats])  # The others score a prompt.
        fetched: list[Callable[[], Draws]] = []

        def fetch_now() -> None:
            self._unfetched -= 1
            fetched.append(fetch())

        self._unfetched += 1
        self._put_off.append(fetch_now)

        @cache
        def draws() -> Draws:
            while not fetched:
                self._put_off.popleft()()
            drawn = fetched[0]()
            if not self._unfetched:
                self._catch_up()
            places = (each[rows].tolist() for each in (seats, following, drawn.sampled_ids))
            for seat, position, id in zip(*places, strict=True):
                of.edit("history", seat, position, [id])
            return drawn

        return draws

    def read(self, blocks: Sequence[int]) -> Callable[[], BlockBytes]:
        """The last stage reads once the results of the steps in flight have been asked for."""
        contents = super().read(blocks)
        if not self._unfetched:
            self._catch_up()
        return contents

    def write(self, blocks: Sequence[int], contents: BlockBytes) -> None:
        self._catch_up()
        super().write(blocks, contents)

    def _catch_up(self) -> None:
        while self._put_off:
            self._put_off.popleft()()

    def _do(
        self,
        own: Callable[[], object],
        message: Mapping[str, Any] | None,
        arrays: Sequence[Array] = (),
    ) -> None:
        if message:
            self._tell(self._earlier, message, arrays)
            self._put_off.append(partial(self._tell, self._last_stage, message, arrays))
        self._put_off.append(own)

    def _rows_after_update(
        self, checkpoint: Checkpoint, own: StagedWeights, number: int
    ) -> tuple[BaseRows, BaseRows]:
        if self._reads_files:
            return super()._rows_after_update(checkpoint, own, number)
        return partial(self._rows_of, own.base_rows, number), self._held_rows

    def _held_rows(self, weight: Weight, first: int, end: int) -> Floats:
        """Returns rows as the kernels hold them, so that DoRA gives the bits of one process."""
        return self._rows_of(self._own.adapters.base_rows, None, weight, first, end)

    def _rows_of(
        self, own: BaseRows, staged: int | None, weight: Weight, first: int, end: int
    ) -> Floats:
        """Asks the stages for rows of the weights with that number, or else of the served ones."""
        if weight in self._own_weights:
            return own(weight, first, end)
        message = {"rows": [self._weights[weight], first, end], "staged": staged}
        try:
            with self._asking:
                for peer in self._earlier:
                    peer.adapters.send(message)
                    if found := peer.adapters.receive()[1]:
                        return found[0]
        except OSError as error:
            raise EngineError("a rank has gone; see the log") from error
        raise LookupError(f"no stage holds {weight.name}")
