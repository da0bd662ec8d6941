"""A draft model's own cache, with windows or recurrent state, checked block by block."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from playhead.core.speculation.draft_model import ModelDrafter
from playhead.core.speculation.drafter import Offer
from playhead.step import Capacity
from tests.core.scheduler.simulation import (
    VOCAB,
    Model,
    Simulation,
    audit,
    blocks_in_tree,
    continuation,
    make_request,
)


@pytest.mark.parametrize("seed", range(24))
def test_it_reads_only_what_it_has_computed_whichever_drafts_are_taken(seed):
    rng, world = random.Random(seed), Simulation(tokens=40, seats=3, blocks=30)
    windows, state_blocks = [((0,), 2), ((0, 20, 20), 0), ((), 1), ((9,), 3)][seed % 4]
    blocks = rng.choice([20, 100])
    capacity = Capacity(40, 40, 3, 4096, blocks, windows=windows, state_blocks=state_blocks)
    model = Model(capacity)

    def run(step):
        rows = model.run(step, set(blocks_in_tree(drafter.cache)))
        return lambda: SimpleNamespace(ids=np.array([row.id for row in rows], int))

    layout = SimpleNamespace(capacity=capacity, graph=SimpleNamespace(vocab=VOCAB))
    drafter = ModelDrafter(SimpleNamespace(run=run), layout, world.scheduler, share=True)
    start, drafted = rng.choices(range(VOCAB), k=70), 0
    for _ in range(6):
        world.add(make_request([*start[: rng.choice([33, 70])], rng.randrange(VOCAB)], 40))
    while not world.scheduler.idle:
        world.step()
        decoding = [each for each in world.scheduler.running.values() if each.gap == 1]
        for _ in range(rng.choice([0, 1, 1, 2])):  # A request's last token may stay the last.
            offers = {running: Offer(rng.randint(1, 8)) for running in decoding}
            for running, drafts in drafter.draft(offers).items():
                request = running.request
                true = continuation(request, request.tokens, len(drafts))
                assert drafts == [token.id for token in true]
                request.drafts = [id if rng.random() < 0.8 else (id + 1) % VOCAB for id in drafts]
                drafted += len(drafts)
            audit(drafter.cache, [each.table for each in drafter._followers.values()], settled=True)
    assert drafted
    drafter.draft({})
    assert drafter.cache.available == drafter.cache.size
