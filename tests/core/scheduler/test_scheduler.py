import random
from collections import Counter

import pytest

from playhead.core.scheduler.rotation import HOLD_STEPS
from playhead.runtime.plan.cache import longest_request
from tests.core.scheduler.simulation import (
    VOCAB,
    Simulation,
    continuation,
    make_request,
    make_tree,
    score,
    states,
)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def expected_rows(request, scored, short_context=0):
    prompt = request.tokens[: request.prompt_length]
    of_prompt = states(request.namespace, prompt, 0 < short_context < len(prompt))
    rows = list(map(score, of_prompt, prompt[1:])) if scored else []
    for token in continuation(request, prompt, request.end + 1 - len(prompt), short_context):
        rows.append(token)
        if token.id in request.stop_ids:
            break
    return rows


def random_ranges(rng, length, longest):
    """One of a few layouts, so that some requests have both a prefix and its ranges in common."""
    pairs = rng.choice([[(14, 17), (17, 32), (40, 70)]] * 3 + [[(0, length)], [(2, 5), (30, 33)]])
    return [(start, end) for start, end in pairs if start < end <= min(length, start + longest)]


def random_owner(rng):
    priority = rng.choice([0, 0, 0, -3, -50, 20])
    return {"tenant": rng.choice("aab"), "priority": priority, "job": rng.choice([None, 1, 1, 2])}


def random_request(rng, room, adapters, step_tokens, is_shared, has_ranges):
    prompt = tokens(rng.randint(0, 70), seed=rng.randrange(3))
    prompt = (prompt + tokens(rng.choice([1, 1, 16, 30]), seed=rng.randrange(4)))[: room - 1]
    max_tokens = rng.randint(0, min(60, room - len(prompt)))
    stop_ids, scored = [0] * (rng.random() < 0.3), rng.random() < 0.15
    adapter = rng.choice([None, *adapters])
    more = random_owner(rng) if is_shared else {}
    if has_ranges and rng.random() < 0.9:
        more["uncut"] = random_ranges(rng, len(prompt) - (not max_tokens), step_tokens)
    salt = rng.randrange(2)
    return make_request(prompt, max_tokens, salt, stop_ids, scored, adapter, **more), scored


def random_tree(rng, like, room):
    """A tree of labels after another request's prompt, with that one's owner and ranges."""
    stem, (adapter, salt) = like.tokens, like.namespace
    longest = min(rng.choice([1, 3, 3, 40]), room - len(stem))
    start = tokens(longest, rng.randrange(9))
    tails = [
        (start[: rng.randrange(longest)] + tokens(longest, rng.random()))[: rng.randint(1, longest)]
        for _ in range(rng.choice([1, 3, 9]))
    ]
    uncut = [each for each in like.uncut.ranges if each[1] < len(stem)]
    return make_tree(stem, tails, salt, adapter, uncut=uncut, tenant=like.tenant)


def next_turn(last, room):
    prompt, (adapter, salt) = [*last.tokens, 1, 2][: room - 1], last.namespace
    return make_request(prompt, min(30, room - len(prompt)), salt, adapter=adapter)


def random_groups(rng):
    """The page tables and the recurrent state of a model that is not only full attention."""
    windows = rng.choice([(), (0,), (0,), (0, 16, 16), (0, 40, 7), (1,), (24,), (33, 33)])
    state_blocks = rng.choice([0, 1, 3] if any(windows) else [1, 3])
    recalls = state_blocks == 1 and bool(windows) and rng.random() < 0.3
    reserve = state_blocks * bool(windows) * rng.choice([0, 0, 1, 4])
    return {
        "windows": windows,
        "state_blocks": state_blocks,
        "recalls": recalls,
        "state_reserve": reserve,
    }


def run_random_load(seed, seen, grouped, stages=1, with_trees=False):
    rng = random.Random(seed)
    step_tokens, blocks = rng.choice([1, 3, 17, 64, 200]), rng.choice([2, 5, 9, 16, 100])
    seats = min(step_tokens, rng.choice([1, 2, 5, 13]))
    buckets = sorted({*range(1, seats + 1), rng.randint(1, step_tokens), step_tokens})
    device = rng.choice([{}, {"buckets": buckets, "pads": False, "adapter_bytes": 4}])
    if grouped:
        device |= random_groups(rng)
        blocks = rng.choice([2, 6, 6, 12, 60]) * max(1, len(device["windows"]))
        blocks += max(device["state_blocks"], device["state_reserve"])
    flights, shares, slots = rng.choice([1, 2]), rng.random() < 0.85, rng.choice([1, 2, 3])
    limit = rng.choice([0, 0, 32, rng.randint(2, 100)])  # LongRoPE's.
    world = Simulation(
        step_tokens, seats, blocks, flights, shares, slots, short_context=limit, **device
    )
    if stages > 1:
        world.in_flight, world.is_pipeline = stages, True
    adapters = rng.choice(["", "", "x", "vwxyz"])
    longest = min(200, longest_request(world.capacity))
    drafting, requests, trees = rng.choice([0, 0.5, 1]), {}, {}
    arrivals = rng.choice(
        [0.3, 0.3, 0.05]
    )  # When they are rare, more find an earlier one's prefix.
    while len(requests) < 25 or not world.scheduler.idle:
        if len(requests) < 25 and rng.random() < arrivals:
            request, scored = random_request(
                rng, longest, adapters, step_tokens, seed % 2, seed % 3 == 0
            )
            if (ended := [each for each in requests if each.finish]) and rng.random() < 0.4:
                request, scored = next_turn(rng.choice(ended[-3:]), longest), False
            if with_trees and rng.random() < 0.6:
                request, trees[request] = random_tree(rng, request, longest)
            requests[world.add(request)] = scored
        if requests and rng.random() < arrivals / 15:
            world.scheduler.finish(rng.choice(list(requests)), "cancelled")
        if with_trees and not world.steps and rng.random() < 0.01:
            world.scheduler.retract()
        if rng.random() < 0.003:
            world.cache.flush()
        if adapters and rng.random() < 0.05:
            world.evicted[rng.choice(adapters)] = rng.randint(1, 5)
        for request in world.scheduler.running:
            if rng.random() < drafting and not request.whole:
                true = continuation(request, request.tokens, rng.randint(1, 20), limit)
                request.drafts = [t.id if rng.random() < 0.8 else (t.id + 1) % VOCAB for t in true]
        seen["drafted"] += sum(len(span.drafts) for span in world.step())
        seen["late"] += len(world.steps)
    world.drain()

    for request, expected in trees.items():
        del requests[request]
        seen[f"tree {request.finish}"] += 1
        if request.finish != "cancelled":
            assert expected(limit).items() <= world.rows[request].items()
    for request, scored in requests.items():
        rows, expected = world.rows[request], expected_rows(request, scored, limit)
        assert request.finish
        assert rows == (expected[: len(rows)] if request.finish == "cancelled" else expected)
        seen[request.finish] += 1
        seen["crossings"] += request.prompt_length <= limit < request.next_row
        seen["uncut"] += bool(request.uncut.ranges)
        seen["hits"] += bool(request.cached_tokens)
    seen["preemptions"] += world.scheduler.preemptions
    seen["forks"] += world.model.forks
    seen.update(saves=world.model.saves, restores=world.model.restores, folds=world.model.folds)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 320), marks=pytest.mark.slow)])
def test_under_random_load_every_request_ends_with_its_own_answer_and_no_block_is_lost(
    seeds, grouped
):
    seen = Counter()
    for seed in seeds:
        run_random_load(seed, seen, grouped)
    events = "drafted", "late", "hits", "preemptions", "crossings", "stop", "length", "cancelled"
    for event in (*events, "uncut") + ("saves", "restores", "folds") * grouped:
        assert seen[event] > 10, event


@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 300), marks=pytest.mark.slow)])
def test_the_same_holds_in_a_pipeline(seeds):
    seen = Counter()
    for seed in seeds:
        run_random_load(seed, seen, grouped=seed % 4 < 2, stages=2 + seed % 5)
    assert min(seen[event] for event in ("drafted", "hits", "preemptions", "restores")) > 0


def test_streams_take_equal_turns_in_a_pipeline_and_keep_it_full():
    world = Simulation(seats=9, in_flight=3)
    world.is_pipeline = True
    for seed in range(9):
        world.add(make_request(tokens(3, seed), 40))
    steps = [[span.seat for span in world.step()] for _ in range(39)][9:]
    assert {len(step) for step in steps} == {3}
    assert Counter(seat for step in steps for seat in step) == dict.fromkeys(range(9), 10)


def test_a_long_prompt_is_chunked_around_the_streams():
    world = Simulation(tokens=32)
    world.add(make_request(tokens(5, 1), 50))
    world.step()
    world.add(make_request(tokens(100, 2), 1))
    sizes = [[span.end - span.start for span in world.step()] for _ in range(5)]
    assert sizes == [[1, 31], [1, 31], [1, 31], [1, 7], [1]]


@pytest.mark.parametrize("in_flight", [1, 2])
def test_requests_that_arrive_together_compute_their_prefix_once(in_flight):
    world = Simulation(tokens=100, in_flight=in_flight)
    requests = [world.add(make_request(tokens(160) + tokens(9, i), 1)) for i in range(1, 7)]
    world.drain()
    assert [request.cached_tokens for request in requests] == [0] + [160] * 5
    assert world.model.computed == 160 + 6 * 9


def cached_tokens(world, prompt, **fields):
    request = world.add(make_request(prompt, 1, **fields))
    world.drain()
    return request.cached_tokens


def test_a_hit_stops_before_the_first_logits_that_are_needed_and_at_its_namespace():
    world = Simulation()
    assert cached_tokens(world, tokens(48)) == 0
    assert cached_tokens(world, tokens(48)) == 32
    assert cached_tokens(world, tokens(49)) == 48
    assert cached_tokens(world, tokens(49), score_prompt=True) == 0
    assert cached_tokens(world, tokens(49), salt=1) == 0


def test_the_prefix_used_longest_ago_is_evicted_first_and_from_its_end():
    world = Simulation(blocks=6)
    a, b, c = (tokens(33, seed) for seed in range(3))
    assert [cached_tokens(world, prompt) for prompt in (a, b, a, c)] == [0, 0, 32, 0]
    assert [cached_tokens(world, prompt) for prompt in (a, b)] == [32, 16]


def test_the_youngest_request_is_the_one_preempted():
    world = Simulation(blocks=6)
    old, young = (world.add(make_request(tokens(10, seed), 80)) for seed in (1, 2))
    while not world.scheduler.preemptions:
        world.step()
    assert (list(world.scheduler.running), list(world.scheduler.waiting)) == ([old], [young])
    world.drain()
    assert world.rows[young] == expected_rows(young, scored=False)


def test_replies_that_outgrow_the_short_frequencies_together_compute_their_prompt_once_more():
    world = Simulation(tokens=200, short_context=100)
    requests = [world.add(make_request(tokens(99), 5)) for _ in range(3)]
    world.drain()
    assert all(world.rows[each] == expected_rows(each, False, 100) for each in requests)
    assert world.model.computed == 2 * 96 + 3 * (100 - 96) + 3 * (103 - 96)
    assert world.scheduler.preemptions == 0


@pytest.mark.parametrize("waiting", [1, 2, 5])
def test_a5_an_adapter_waits_a_bounded_time_for_a_slot_and_the_base_needs_none(waiting):
    world = Simulation(seats=16, blocks=500, adapters=2)
    for adapter in "xxyy":
        world.add(make_request(tokens(5), 400, adapter=adapter))
    world.step()
    late = [None, *"abcde"[:waiting]]
    for adapter in late:
        world.add(make_request(tokens(5), 400, adapter=adapter))
    steps = [{span.adapter for span in world.step()} for _ in range(200)]

    assert all(None in step and len(step) == 3 for step in steps)
    bound = HOLD_STEPS * -(-waiting // 2)
    for adapter in ["x", "y", *late]:
        assert all(any(adapter in step for step in steps[i : i + bound + 1]) for i in range(150))


def test_an_adapter_that_is_being_read_back_holds_up_no_other_request():
    world = Simulation()
    world.evicted["x"] = 5
    slow = world.add(make_request(tokens(5), 3, adapter="x"))
    quick = world.add(make_request(tokens(5), 3, adapter="y"))
    for _ in range(3):
        world.step()
    assert (quick.finish, slow.finish) == ("length", None)
    world.drain()
    assert slow.finish == "length"
