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
from playhead.graph import device_passes
from playhead.models import build_model
from playhead.step import Capacity
from playhead.step_buffers import StepBuffers
from tests.support.checkpoints import MLA, SIZES


def listed_step(graph, lengths, starts, seats, deterministic=False):
    context = max(map(sum, zip(starts, lengths, strict=True)))
    capacity = Capacity(sum(lengths), 1, seats, context, 1)
    step = StepBuffers(capacity)
    step.counts[:2] = sum(lengths), len(lengths)
    step.sequence_offsets[1 : len(lengths) + 1] = [*accumulate(lengths)]
    step.token_seats[:] = np.repeat(range(len(lengths)), lengths)
    step.token_positions[:] = [
        s + i for s, n in zip(starts, lengths, strict=True) for i in range(n)
    ]
    slots, layout = np.zeros(1, np.int32), Layout(graph, capacity, None, "float16")
    lists = WorkLists(step, layout, slots, slots, lambda slot: False, deterministic)
    lists.update()
    return step, lists


def pieces_by_token(step, lists, shapes):
    """Each token's pieces, as their seat, first key, end key and partial."""
    pieces = defaultdict(list)
    for shape in shapes:
        for first, tokens, seat, position, begin, end, partial, _ in lists.arrays[shape.name]:
            assert tokens <= shape.tokens
            for i in range(tokens):
                assert position + i == step.token_positions[first + i]
                pieces[first + i].append((seat, begin, end, partial + i if partial >= 0 else None))
    return pieces


@pytest.mark.parametrize("seed", range(150))
def test_pieces_cover_every_key_once(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(tiles, "PROGRAMS", rng.choice([16, 512]))
    window, seats = rng.choice([None, None, 300]), rng.choice([1, 3, 40])
    fields = {"num_attention_heads": rng.choice([2, 6, 160]), "sliding_window": window}
    graph = build_model(Config(SIZES | fields | {"model_type": "mistral"}, "test")).graph
    lengths = [rng.choice([1, 1, 2, 16, 17, 65]) for _ in range(rng.randint(1, seats))]
    starts = [rng.choice([0, 5, 255, 3000, 100_000]) for _ in lengths]
    if seed % 3 == 0:  # Decode alone, whose keys are split only if they are many.
        lengths, starts = (
            [1] * len(lengths),
            [start % (100 if seed % 2 else 4000) for start in starts],
        )
    deterministic = seed % 5 == 0
    step, lists = listed_step(graph, lengths, starts, seats, deterministic)

    pieces = pieces_by_token(step, lists, lists.attention.lists)
    merges = {
        token: [first + i * apart for i in range(count)]
        for token, count, first, apart in lists.arrays["merges"][: lists.arrays["merge_count"][0]]
    }
    assert not (deterministic and merges)
    for token, position in enumerate(step.token_positions.tolist()):
        own = sorted(pieces[token])
        assert {seat for seat, *_ in own} == {step.token_seats[token]}
        assert own[0][1] <= (max(0, position + 1 - window) if window else 0)
        assert own[-1][2] > position
        assert all(a[2] == b[1] for a, b in pairwise(own))
        assert [partial for *_, partial in own] == merges.get(token, [None])
    partials = [row for rows in merges.values() for row in rows]
    assert len(set(partials)) == len(partials)
    assert all(row < lists.attention.partials for row in partials)


@pytest.mark.parametrize("seed", range(40))
def test_each_token_of_mla_is_either_absorbed_or_expanded_within_the_room(seed):
    rng = random.Random(seed)
    model = build_model(Config(SIZES | MLA | {"model_type": "deepseek_v3"}, "test"))
    graph = device_passes.fuse(model.graph, expands=True)
    lengths = [257, *(rng.choice([1, 40, 256, 257, 700]) for _ in range(rng.randint(0, 5)))]
    starts = [0, *(rng.choice([0, 5, 3000, 100_000]) for _ in lengths[1:])]
    step, lists = listed_step(graph, lengths, starts, len(lengths))
    expansion = lists.attention.expansion

    absorbed = pieces_by_token(step, lists, lists.attention.lists)
    expanded = pieces_by_token(step, lists, [expansion.pieces])
    assert sorted([*absorbed, *expanded]) == [*range(sum(lengths))]
    assert set(range(257)) <= set(expanded)
    spans = {first: rest for *rest, first, end in lists.arrays["expanded_spans"].tolist() if end}
    for token, [(block, begin, end, _)] in expanded.items():
        seat, keys = spans[block]
        assert seat == step.token_seats[token]
        assert begin == 0 <= step.token_positions[token] < end <= keys
    heads, blocks = lists.arrays["expansion"]
    assert sum(-(-keys // tiles.EXPANDED_BLOCK) for _, keys in spans.values()) == blocks
    assert heads * blocks <= expansion.blocks
    assert heads * expansion.rounds >= expansion.heads
