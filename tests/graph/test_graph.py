from itertools import combinations

import pytest

from playhead.checkpoint.config import Config
from playhead.graph import ops
from playhead.graph.arena import plan_arena
from playhead.graph.passes import fuse, optimise
from playhead.graph.recorder import Recorder
from playhead.models import build_model
from tests.support.checkpoints import SIZES, random_ids
from tests.support.engines import bits, open_engine
from tests.support.reference import scored_reply


def recorded(**fields):
    return build_model(Config({**SIZES, "model_type": "qwen3", **fields}, "test")).graph


def test_fusion_keeps_every_module_name_and_prints_them():
    graph = recorded()
    fused = optimise(graph)
    assert [*fused.modules()] == [*graph.modules()]
    assert not any(isinstance(op, ops.Add | ops.Gated) for op in fused.ops)
    assert "model.layers.0.mlp.gate_proj, model.layers.0.mlp.up_proj)" in str(fused)


def test_the_passes_change_no_bit(tiny, engine, monkeypatch):
    monkeypatch.setattr("playhead.backends.cpu.backend.optimise", lambda graph: graph)
    with open_engine(tiny) as plain:
        assert len(plain.core.model.plan.layout.graph.ops) > len(
            engine.core.model.plan.layout.graph.ops
        )
        assert bits(scored_reply(plain, random_ids(150))) == bits(
            scored_reply(engine, random_ids(150))
        )


def test_a_value_that_is_read_twice_is_not_fused_away():
    g = Recorder()
    x = g.embed("embed", 10, 4)
    projected = g.linear(x, "projection", 4)
    graph = g.sample(g.take_rows(g.add(g.add(x, projected), projected)))
    assert fuse(graph) == graph


@pytest.mark.parametrize("graph", [recorded(), optimise(recorded())])
@pytest.mark.parametrize(("tokens", "rows"), [(1, 1), (203, 64), (7, 7)])
def test_values_that_are_alive_together_never_overlap(graph, tokens, rows):
    arena = plan_arena(graph, tokens, rows)
    run = graph.body + graph.head * 2  # The head is replayed again for each block of rows.
    for now, op in enumerate(run):
        alive, rewritten = {*op.inputs, *op.outputs}, set()
        for later in run[now + 1 :]:
            alive |= set(later.inputs) - rewritten
            rewritten |= set(later.outputs)
        for a, b in combinations([arena.places[value] for value in alive], 2):
            assert a.end <= b.offset or b.end <= a.offset
    assert all(place.end <= arena.floats for place in arena.places.values())


def test_the_arena_does_not_grow_with_depth():
    sizes = [plan_arena(optimise(recorded(num_hidden_layers=n)), 512, 64).floats for n in (8, 80)]
    assert sizes[0] == sizes[1]
