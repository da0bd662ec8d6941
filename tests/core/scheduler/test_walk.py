"""Trees of continuations: what their forks save, and that none is ever needed."""

from collections import Counter

import pytest

from playhead.core.scheduler.seating import PATIENCE
from playhead.frontend import label_tree
from tests.core.scheduler.simulation import Simulation, make_request, make_tree
from tests.core.scheduler.test_groups import GROUPS
from tests.core.scheduler.test_scheduler import run_random_load, tokens

KINDS = {"full": {}, "MTP": {"state_blocks": 1, "recalls": True}, **GROUPS}
# Four words, each with five endings and then the end of the turn.
TAILS = [[10 + word, 7, 20 + ending, 1] for word in range(4) for ending in range(5)]
DISTINCT = 4 + 4 + 20  # The tokens that something follows.


def walk(world, stem, tails=TAILS):
    request, expected = make_tree(stem, tails)
    world.add(request)
    steps = 0
    while not request.finish:
        steps += bool(world.step())
    world.drain()
    assert expected().items() <= world.rows[request].items()
    return steps


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 80), marks=pytest.mark.slow)])
def test_under_random_load_every_tree_gets_its_own_scores_and_no_block_is_lost(monkeypatch, seeds):
    monkeypatch.setattr(label_tree, "_WIDEST", 3)
    seen = Counter()
    for seed in seeds:
        run_random_load(seed, seen, seed % 4 > 0, stages=3 if seed % 5 == 0 else 1, with_trees=True)
    for event in ("tree length", "tree cancelled", "forks", "preemptions", "restores", "length"):
        assert seen[event] > 2, event


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share_prefixes", [True, False])
@pytest.mark.parametrize(("length", "seats"), [(1, 32), (95, 32), (96, 1), (97, 3)])
def test_each_token_of_a_tree_is_computed_once(kind, share_prefixes, length, seats):
    world = Simulation(200, seats, 300, 2, share_prefixes, **KINDS[kind])
    walk(world, tokens(length))
    assert world.model.computed == length + DISTINCT
    assert share_prefixes or not world.cache.tree.nodes


def test_a_tree_takes_a_step_for_each_level_at_which_it_branches():
    assert walk(Simulation(200, 32, 100), tokens(100)) == 3
    assert walk(Simulation(200, 32, 100), tokens(100), [[id] for id in range(100)]) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_tree_ends_in_a_pool_that_holds_only_its_longest_path(kind):
    blocks = Simulation(**KINDS[kind]).capacity.blocks_for(90 + 4)
    walk(Simulation(blocks=blocks, **KINDS[kind]), tokens(90))


def test_with_no_prefix_cache_no_other_request_finds_a_trees_pages():
    world = Simulation(seats=2, share_prefixes=False)
    world.add(make_tree(tokens(40), TAILS)[0])
    world.step()
    other = world.add(make_request(tokens(40), 1))
    world.drain()
    assert other.cached_tokens == 0


def test_a_table_of_rows_keeps_few_forks_open_and_computes_nothing_twice():
    world = Simulation(144, 8, 500, **GROUPS["hybrid"])
    for row in range(60):
        world.add(make_tree([100 + row, *tokens(30, row)], TAILS)[0])
    most = 0
    while not world.scheduler.idle:
        world.step()
        most = max(most, len(world.cache.forks.open))
    assert world.model.computed == 60 * (31 + DISTINCT)
    assert most <= 3 * 8  # By the seats, and not by the queue.


def test_a_fork_does_not_keep_its_pages_from_a_request_that_all_others_wait_for():
    world = Simulation(tokens=200, seats=4, blocks=40)
    stream = world.add(make_request(tokens(4), 300))
    first = world.add(make_request(tokens(300, 1), 2 * PATIENCE))
    while not world.rows[first]:
        world.step()
    large = world.add(make_request(tokens(400, 2), 1))
    small = [world.add(make_request(tokens(3, seed), 1)) for seed in range(PATIENCE - 1)]
    while not small[-1].finish:
        world.step()
    assert not first.finish
    # It is the last to overtake, so its segments wait for the large request.
    tree, expected = make_tree(tokens(250, 3), TAILS)
    world.add(tree)
    while not (large.finish and tree.finish):
        world.step()
    assert len(world.rows[stream]) < 100
    assert expected().items() <= world.rows[tree].items()
    world.drain()
