"""What the host works out about a step, so that no kernel has to wait for the device."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from playhead.checkpoint.tensors import Array
from playhead.step import BASE_SLOT, Capacity
from playhead.step_buffers import StepBuffers


class Run(NamedTuple):
    """Consecutive tokens or rows that have one adapter."""

    first: int
    end: int
    slot: int


class StepLists:
    """The arrays and the runs of adapters that the host derives from each step."""

    def __init__(self, buffers: StepBuffers, capacity: Capacity, vocabs: Array) -> None:
        self._step = buffers
        self._vocabs = vocabs  # By adapter slot.
        self.runs: dict[str, list[Run]] = {"body": [], "head": []}
        self.arrays = {
            name: np.zeros(capacity.rows, np.int32)
            for name in ("row_seats", "row_positions", "row_vocabs")
        }
        self.arrays["row_keys"] = np.zeros((capacity.rows, 2), np.int32)  # The low word first.

    def update(self) -> None:
        step, to = self._step, self.arrays
        tokens, _, rows = step.counts.tolist()
        of_rows = step.row_tokens[:rows]
        seats, positions = step.token_seats[of_rows], step.token_positions[of_rows]
        to["row_seats"][:rows], to["row_positions"][:rows] = seats, positions
        to["row_vocabs"][:rows] = self._vocabs[step.adapter_slot[seats]]
        to["row_keys"].view(np.uint64)[:rows, 0] = _noise_keys(step.seed[seats], positions)
        self.runs["body"] = _runs(step.adapter_slot[step.token_seats[:tokens]])
        self.runs["head"] = _runs(step.adapter_slot[seats])


def _runs(slots: Array) -> list[Run]:
    if not slots.any():
        return []
    edges = [0, *(np.flatnonzero(np.diff(slots)) + 1).tolist(), len(slots)]
    runs = (Run(first, end, int(slots[first])) for first, end in pairwise(edges))
    return [run for run in runs if run.slot != BASE_SLOT]


def _noise_keys(seeds: Array, positions: Array) -> Array:
    """Returns SplitMix64's output at each position from its seed."""
    keys: Array = seeds + (positions.astype(np.uint64) + 1) * 0x9E3779B97F4A7C15
    keys = (keys ^ keys >> 30) * 0xBF58476D1CE4E5B9
    keys = (keys ^ keys >> 27) * 0x94D049BB133111EB
    return np.asarray(keys ^ keys >> 31)
