"""The body or the head, as launches and a device graph for each bucket."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product

from playhead.backends.device.runtime import Runtime
from playhead.backends.triton.launches import Frame, Launch, Lowered
from playhead.backends.triton.lists import WorkLists
from playhead.graph.ops import Op, signature
from playhead.step_buffers import StepBuffers

Variant = tuple[int, bool]  # A bucket, and whether adapters are applied.


class Bucketed:
    """One part of the step. The host's own counts pick the recording, so it never waits."""

    def __init__(
        self,
        runtime: Runtime,
        listed: Sequence[Op],
        lowered: list[Lowered],
        frame: Frame,
        step: StepBuffers,
        lists: WorkLists,
        largest: int,
    ) -> None:
        self.ops = listed
        self._runtime = runtime
        self._lowered = lowered
        self._frame = frame
        self._step = step
        self._lists = lists
        capacity = frame.capacity
        buckets = capacity.buckets if frame.part == "body" else capacity.row_buckets
        needed = buckets[: bisect_left(buckets, largest) + 1] if listed else ()
        self.variants: list[Variant] = [
            *product(needed, (False, True)[: 1 + bool(capacity.adapters)])
        ]
        self.graphs: dict[Variant, Callable[[], None]] = {}
        self._lists_of: dict[Variant, list[list[Launch]]] = {}
        self.distinct = [*{signature([op]): i for i, op in enumerate(listed)}.values()]

    def __len__(self) -> int:
        return len(self._lowered)

    def replay(self) -> None:
        variant = self._variant()
        with self._runtime.selected():
            if variant in self.graphs:
                self.graphs[variant]()
            else:  # The platform has none.
                for listed in self._frozen(variant):
                    run_all(listed)

    def launch(self, index: int, /) -> None:
        with self._runtime.selected():
            run_all(self._frozen(self._variant())[index])

    def launches(self, variant: Variant, indices: Iterable[int] | None = None) -> list[Launch]:
        frame = replace(self._frame, rows=variant[0], adapted=variant[1])
        chosen = range(len(self)) if indices is None else indices
        return [launch for i in chosen for launch in self._lowered[i](frame)]

    def warm_up_launches(self, variant: Variant) -> list[Launch]:
        """Returns enough launches to meet every kernel and shape. Like layers count once."""
        return self.launches(variant, None if variant[0] == self.variants[0][0] else self.distinct)

    def _frozen(self, variant: Variant) -> list[list[Launch]]:
        """Returns each op's launches."""
        if variant not in self._lists_of:
            self._lists_of[variant] = [self.launches(variant, [i]) for i in range(len(self))]
        return self._lists_of[variant]

    def _variant(self) -> Variant:
        part, capacity = self._frame.part, self._frame.capacity
        tokens, _, rows = self._step.counts.tolist()
        bucket = capacity.padded(tokens) if part == "body" else capacity.padded_rows(rows)
        return bucket, bool(self._lists.runs[part])


def run_all(listed: Iterable[Launch]) -> None:
    for launch in listed:
        launch()
