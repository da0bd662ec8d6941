"""Whatever the step, attention's pieces cover each token's keys once, within the planned room."""

import random
from collections import defaultdict
from itertools import accumulate, pairwise

import numpy as np
import pytest

from playhead.backends.contract import Layout
from playhead.backends.triton import tiles
from playhead.backends.triton.lists import WorkLists
from playhead.checkpoint.config import Config
from playhead.models import build_model
from playhead.step import Capacity, StepBuffers
from tests.support.checkpoints import SIZES


@pytest.mark.parametrize("seed", range(150))
def test_pieces_cover_every_key_once(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tiles, "PROGRAMS", rng.choice([16, 512]))
    window, seats = rng.choice([None, None, 300]), rng.choice([1, 3, 40])
    fields = {"num_attention_heads": rng.choice([2, 6, 160]), "sliding_window": window}
    graph = build_model(Config(SIZES | fields | {"model_type": "mistral"}, "test")).graph
    lengths = [rng.choice([1, 1, 2, 21, 65]) for _ in range(rng.randint(1, seats))]
    starts = [rng.choice([0, 5, 255, 3000, 100_000]) for _ in lengths]
    capacity = Capacity(sum(lengths), 1, seats, 16, 1)
    step = StepBuffers(capacity)
    step.counts[:2] = sum(lengths), len(lengths)
    step.sequence_offsets[1 : len(lengths) + 1] = [*accumulate(lengths)]
    step.token_seats[:] = np.repeat(range(len(lengths)), lengths)
    step.token_positions[:] = [
        s + i for s, n in zip(starts, lengths, strict=True) for i in range(n)
    ]
    slots = np.zeros(1, np.int32)
    lists = WorkLists(step, Layout(graph, capacity, None, "float16"), slots, slots)
    lists.update()

    pieces = defaultdict(list)
    for first, tokens, seat, position, begin, end, partial, _ in lists.arrays["pieces"].tolist():
        assert tokens <= lists.attention.tokens
        for i in range(tokens):
            assert (seat, position + i) == (
                step.token_seats[first + i],
                step.token_positions[first + i],
            )
            pieces[first + i].append((begin, end, partial + i if partial >= 0 else None))
    merges = {
        token: [first + i * apart for i in range(count)]
        for token, count, first, apart in lists.arrays["merges"].tolist()
        if count
    }
    for token, position in enumerate(step.token_positions.tolist()):
        own = sorted(pieces[token])
        assert own[0][0] <= (max(0, position + 1 - window) if window else 0)
        assert own[-1][1] > position
        assert all(a[1] == b[0] for a, b in pairwise(own))
        assert [partial for _, _, partial in own] == merges.get(token, [None])
    partials = [row for rows in merges.values() for row in rows]
    assert len(set(partials)) == len(partials)
    assert max(partials, default=0) < lists.attention.partials
