"""What windows and recurrent states cost, and where their prefixes are found."""

import random

import pytest

from playhead.core.cache import radix
from playhead.step import PAGE_SIZE
from tests.core.scheduler.simulation import VOCAB, Simulation, continuation, make_request
from tests.core.scheduler.test_scheduler import expected_rows

GROUPS = {
    "window": {"windows": (64,)},
    "full and window": {"windows": (0, 40, 40)},
    "hybrid": {"windows": (0,), "state_blocks": 3},
    "recurrent": {"windows": (), "state_blocks": 3},
    "all three": {"windows": (0, 40), "state_blocks": 2},
}
every_kind = pytest.mark.parametrize("kind", GROUPS)
in_any_depth = pytest.mark.parametrize("in_flight", [1, 2])


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def finished(world, prompt, max_tokens=1):
    request = world.add(make_request(prompt, max_tokens))
    world.drain()
    return request


def snapshots(world):
    return sum(bool(node.entries[-1]) for node in world.cache.tree.nodes.values())


@pytest.mark.parametrize("share_prefixes", [True, False])
def test_a_window_holds_only_itself_and_a_step(share_prefixes):
    world = Simulation(tokens=144, blocks=300, share_prefixes=share_prefixes, windows=(64,))
    finished(world, tokens(3900), 100)
    assert world.most_held * PAGE_SIZE == 64 + 144
    assert share_prefixes or world.cache.pool.touched == world.most_held


def test_pages_that_have_left_a_window_are_evicted_before_any_prefix_that_may_come_again():
    world = Simulation(blocks=20, windows=(32,))
    finished(world, tokens(100, 1))
    finished(world, tokens(2000, 2))
    assert finished(world, tokens(100, 1)).cached_tokens == 96


def test_a_state_without_attention_takes_the_same_memory_as_its_context_grows_tenfold():
    touched = []
    for length in (100, 1000):
        world = Simulation(blocks=1000, **GROUPS["recurrent"])
        finished(world, tokens(length - length % 16 + 8), length // 2)
        touched.append(world.cache.pool.touched)
    assert touched == [3 * 4] * 2  # Its own, its prompt's snapshot, and two that roll.


def test_nodes_that_hold_no_page_are_bounded(monkeypatch):
    monkeypatch.setattr(radix, "_MOST_BARE_NODES", 30)
    world = Simulation(blocks=1000, **GROUPS["recurrent"])
    for seed in range(10):
        finished(world, tokens(170, seed))
    assert len(world.cache.tree.nodes) == 30
    assert finished(world, tokens(170, 9)).cached_tokens == 160


@every_kind
@in_any_depth
def test_a_second_turn_finds_the_first_even_without_its_last_few_tokens(kind, in_flight):
    for length in range(60, 76):
        for reply, dropped in ((1, 5), (45, 0), (45, 5), (45, 45 + 4)):
            world = Simulation(blocks=200, in_flight=in_flight, **GROUPS[kind])
            first = finished(world, tokens(length), reply).tokens
            kept = first[: len(first) - dropped]
            second = finished(world, [*kept, VOCAB, *tokens(20)])
            assert len(kept) - second.cached_tokens <= PAGE_SIZE + 6 * bool(dropped)


@pytest.mark.parametrize("kind", ["hybrid", "recurrent"])
def test_a_reply_whose_drafts_jump_over_page_boundaries_is_found_too(kind):
    world = Simulation(blocks=200, **GROUPS[kind])
    request = world.add(make_request(tokens(20), 65))
    while not request.finish:
        request.drafts = [token.id for token in continuation(request, request.tokens, 6)]
        world.step()
    assert world.model.folds
    assert finished(world, [*request.tokens, 0]).cached_tokens == 80


@every_kind
@in_any_depth
@pytest.mark.parametrize("step_tokens", [48, 1000])
@pytest.mark.parametrize("together", [True, False])
def test_a_system_prompt_is_computed_at_most_twice(kind, in_flight, step_tokens, together):
    world = Simulation(step_tokens, blocks=500, in_flight=in_flight, **GROUPS[kind])
    requests = []
    for seed in range(1, 7):
        requests.append(world.add(make_request([*tokens(160), 10 + seed, *tokens(70, seed)], 3)))
        if not together:
            world.drain()
    world.drain()
    cold = [request.cached_tokens for request in requests if request.cached_tokens != 160]
    assert cold in ([0], [0, 0])
    if together and step_tokens == 1000:  # The first is told of the fork before it gets there.
        assert cold == [0]


@every_kind
def test_the_choices_of_one_prompt_compute_it_once(kind):
    world = Simulation(blocks=500, **GROUPS[kind])
    requests = [world.add(make_request(tokens(170), 3)) for _ in range(4)]
    world.drain()
    assert [request.cached_tokens for request in requests] == [0, 160, 160, 160]


def test_a_hit_ends_where_the_snapshot_is_though_more_pages_match():
    world = Simulation(blocks=100, **GROUPS["hybrid"])
    finished(world, tokens(42))
    finished(world, tokens(140))
    assert finished(world, [*tokens(100), VOCAB]).cached_tokens == 32


def test_a_snapshot_is_evicted_by_its_own_age_and_its_pages_stay():
    world = Simulation(blocks=17, **GROUPS["hybrid"])
    for length in (42, 74, 106):
        finished(world, tokens(length))
    assert (snapshots(world), len(world.cache.tree.nodes)) == (2, 6)
    assert finished(world, tokens(106)).cached_tokens == 96
    assert finished(world, tokens(42)).cached_tokens == 0


def test_a_system_prompts_snapshot_outlasts_the_rolling_ones_of_a_crowd():
    world = Simulation(blocks=3 * 10, **GROUPS["recurrent"])
    finished(world, tokens(42))
    for seed in range(4):  # Their states leave room for six snapshots.
        world.add(make_request([*tokens(32), 10 + seed, *tokens(4 * seed)], 100))
    world.drain()
    assert finished(world, [*tokens(32), 20]).cached_tokens == 32


def test_a_lone_request_that_fills_the_pool_goes_without_snapshots():
    world = Simulation(blocks=10, **GROUPS["hybrid"])
    finished(world, tokens(42))
    assert snapshots(world) == 1
    assert finished(world, tokens(100), 12).finish == "length"


@every_kind
def test_a_request_from_before_a_flush_publishes_nothing_that_a_later_one_finds(kind):
    world = Simulation(tokens=8, blocks=100, **GROUPS[kind])
    world.add(make_request(tokens(60), 10))
    world.step()  # It has no full page yet.
    world.cache.flush()
    world.drain()
    assert [finished(world, tokens(60)).cached_tokens for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("groups", [{}, {"windows": (0, 24)}, {"state_blocks": 2}])
def test_a_prefix_is_never_resumed_inside_a_range_nor_shared_if_the_range_ends_otherwise(groups):
    world, prompt = Simulation(blocks=100, **groups), tokens(100)

    def cached(prompt):
        request = world.add(make_request(prompt, 2, uncut=[(20, 50), (70, 98)]))
        world.drain()
        assert world.rows[request] == expected_rows(request, scored=False)
        return request.cached_tokens

    other = [*prompt[:49], (prompt[49] + 1) % 5, *prompt[50:]]
    assert [cached(prompt), cached(prompt)] == [0, 64]
    assert [cached(other) <= 16, cached(other)] == [True, 64]
