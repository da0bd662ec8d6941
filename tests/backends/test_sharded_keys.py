"""Attention over keys that a group of ranks shares out, against the same ops on all the keys.

The ranks are threads, and each has every head. tests/runtime/parallel/ has real ones.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from playhead.graph.context_parallel import shard_context
from tests.backends.test_ops import (
    ALONE,
    ONE_BY_ONE,
    RAGGED,
    SHARED,
    backend_named,
    expected,
    graph_of,
    run,
)
from tests.support.hardware import BACKENDS, is_interpreted

# The ranks for each case. Some sizes do not divide a page, and are more than a token has keys.
SIZES = {
    "latent attention": 2,
    "indexed attention": 3,
    "indexed groups": 4,
    "pooled attention": 2,
    "selected pools": 5,
    SHARED: 2,
    "one key head": 3,
    "wide delta rule": 2,  # Its state is cut into smaller pieces.
}

INTERPRETED = "latent attention", "indexed groups", "selected pools", "wide delta rule", SHARED


class Group:
    """Ranks that run one at a time, since Triton's interpreter has global state."""

    def __init__(self, size):
        self._size, self._given = size, {}
        self._turn, self._met = threading.Lock(), threading.Barrier(size)

    def run(self, case, backend, steps):
        with ThreadPoolExecutor(self._size) as threads:
            ranks = [
                threads.submit(self._rank, rank, case, backend, steps) for rank in range(self._size)
            ]
        errors = [rank.exception() for rank in ranks]
        if causes := [e for e in errors if e and not isinstance(e, threading.BrokenBarrierError)]:
            raise causes[0]
        return [rank.result() for rank in ranks]

    def _rank(self, rank, case, backend, steps):
        graph = shard_context(graph_of(case), {"layer"}, rank, self._size)
        try:
            with self._turn:
                return run(case, backend_named(backend), steps, graph, partial(self._swap, rank))
        except BaseException:
            self._met.abort()
            raise

    def _swap(self, rank, gathers, x, out, among):
        self._given[rank], width = x, out.shape[1] // among
        self._meet()
        for other, parts in self._given.items():
            start = 0 if gathers else rank * width
            out[:, other * width : (other + 1) * width] = parts[:, start : start + width]
        self._meet()

    def _meet(self):
        self._turn.release()
        try:
            self._met.wait()
        finally:
            self._turn.acquire()


@pytest.mark.on_device
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, marks=[pytest.mark.slow] * is_interpreted(backend))
        for backend in BACKENDS
        for case in (INTERPRETED if is_interpreted(backend) else SIZES)
    ],
)
def test_the_merged_parts_are_the_whole_in_ragged_batches_and_in_chunks(
    backend, case, request, monkeypatch
):
    size = SIZES[case]
    if is_interpreted(backend):
        request.getfixturevalue("small_device")
        size = min(size, 3)
        # So that the small bucket splits each list and spreads its scoring, and the other does not.
        monkeypatch.setattr("playhead.backends.triton.sparse_sizes._LEAST_KEYS", 2)
        monkeypatch.setattr("playhead.backends.triton.sparse_sizes.MOST_SPREAD_ROWS", 4)
    found = Group(size).run(case, backend, RAGGED)
    for own in found:
        np.testing.assert_allclose(own, expected(case), atol=5e-5, rtol=1e-5, equal_nan=False)
    if backend == "cpu" and case != SHARED:
        for steps in (ALONE, ONE_BY_ONE):
            np.testing.assert_array_equal(Group(size).run(case, backend, steps), found)
