import random
from collections import Counter

import pytest

from playhead.core.scheduler.seating import PATIENCE
from playhead.core.scheduler.seats import MOST_OVERTAKES
from tests.core.scheduler.simulation import Simulation, make_request
from tests.core.scheduler.test_scheduler import expected_rows, random_ranges, tokens


def run_until(world, is_done, most=3000):
    """Returns the tokens of each step that it took."""
    sizes = []
    while not is_done():
        sizes.append(sum(span.end - span.start for span in world.step()))
        assert len(sizes) < most
    return sizes


def ended(*requests):
    return lambda: all(request.finish for request in requests)


def seats_by(world, field):
    return Counter(request.branches[-1][field] for request in world.scheduler.running)


@pytest.mark.parametrize("in_flight", [1, 2])
@pytest.mark.parametrize("heavy_kind", ["prompt", "choices", "prompts"])
def test_a_short_request_beside_a_heavy_one_takes_under_a_fifth_of_its_time(heavy_kind, in_flight):
    world = Simulation(tokens=144, seats=64, blocks=1200, in_flight=in_flight)
    loads = {
        "prompt": [(tokens(4000), 1)],
        "choices": [(tokens(20), 40)] * 128,
        "prompts": [(tokens(150, seed), 1) for seed in range(80)],
    }
    heavy = [world.add(make_request(*load, job="heavy")) for load in loads[heavy_kind]]
    before = [sum(span.end - span.start for span in world.step()) for _ in range(3)]
    short = world.add(make_request(tokens(12, 99), 8))
    waited = run_until(world, lambda: world.rows[short])
    beside = waited + run_until(world, ended(short))
    whole = before + beside + run_until(world, ended(*heavy))

    assert len(waited) <= 2 * in_flight + 1
    assert sum(beside) < 0.2 * sum(whole)
    for request in (short, heavy[0], heavy[-1], heavy[len(heavy) // 2 - 1]):
        assert world.rows[request] == expected_rows(request, scored=False)


def test_a_long_prompt_takes_short_steps_only_beside_the_streams_of_another_job():
    world = Simulation(tokens=144, blocks=200)
    long = world.add(make_request(tokens(1500), 1))
    world.add(make_request(tokens(4, 1), 4))
    assert run_until(world, ended(long))[:6] == [144, 36, 36, 36, 144, 144]


def test_equal_prompts_end_one_by_one_in_their_order():
    world = Simulation(tokens=50, blocks=200)
    requests = [world.add(make_request(tokens(200, seed), 1)) for seed in range(4)]
    assert [len(run_until(world, ended(request))) for request in requests] == [4, 4, 4, 4]


def test_a_short_prompt_does_not_wait_for_a_prefix_that_is_far_back_in_the_queue():
    world = Simulation(tokens=50, blocks=400)
    for seed in range(1, 5):
        world.add(make_request(tokens(800, seed), 1))
    short = world.add(make_request(tokens(32, 4) + tokens(5), 1))
    assert len(run_until(world, ended(short))) <= 4
    assert short.cached_tokens == 32


@pytest.mark.parametrize(("field", "name"), [(0, "tenant"), (2, "adapter")])
def test_a_flood_from_one_tenant_leaves_the_others_their_share_of_the_seats(field, name):
    world = Simulation(seats=12, blocks=300, adapters=3)
    for seed in range(40):
        world.add(make_request(tokens(4, seed), 60, **{name: "a"}))
    world.step()
    for seed in range(20):
        world.add(make_request(tokens(4, seed), 60, **{name: "bc"[seed % 2]}))
    world.step()
    assert seats_by(world, field) == {"a": 4, "b": 4, "c": 4}


@pytest.mark.parametrize(("name", "priorities"), [("tenant", 1), ("adapter", 1), ("tenant", 300)])
def test_a_crowd_that_awaits_one_prefix_keeps_no_other_from_a_free_seat(name, priorities):
    world = Simulation(tokens=50, seats=8, blocks=400, adapters=2)
    for seed in range(300):
        crowd = {name: "a", "priority": seed % priorities}
        world.add(make_request(tokens(320) + tokens(4, seed), 1, **crowd))
    world.add(make_request(tokens(4, 1), 60, **{name: "b"}))
    world.step()
    short = world.add(make_request(tokens(4, 2), 1, **{name: "b"}))
    assert len(run_until(world, ended(short))) <= 2


def test_a_batch_of_long_prompts_keeps_no_short_request_from_taking_a_seat():
    world = Simulation(tokens=50, seats=16, blocks=400)
    for _ in range(16):
        world.add(make_request(tokens(3), 200, job="choices"))
    world.step()
    for seed in range(4):
        world.add(make_request(tokens(600, seed), 1, job="batch"))
    world.step()
    short = world.add(make_request(tokens(4, 9), 1))
    assert len(run_until(world, ended(short))) <= 3


def test_a_key_gains_nothing_by_more_adapters_requests_or_a_priority():
    world = Simulation(tokens=40, seats=16, blocks=900, adapters=8)
    for seed in range(60):
        more = {"tenant": "a", "adapter": "vwxyz"[seed % 5], "priority": -1000}
        world.add(make_request(tokens(30, seed), 1, **more))
    alone = world.add(make_request(tokens(160), 1, tenant="b"))
    assert 300 <= sum(run_until(world, ended(alone))) <= 360


def test_small_jobs_start_whole_and_take_no_seat_from_each_other():
    world = Simulation(tokens=200, seats=64, blocks=300)
    for job in range(20):
        for _ in range(4):
            world.add(make_request(tokens(3, job), 30, job=job))
    for _ in range(3):
        world.step()
    assert seats_by(world, 3) == dict.fromkeys(range(16), 4)
    assert world.scheduler.preemptions == 0


def test_urgent_requests_go_first_but_the_oldest_is_overtaken_only_so_often():
    world = Simulation(seats=1)
    idle = world.add(make_request(tokens(4), 2, priority=5))
    urgent = [world.add(make_request(tokens(4), 2, priority=i % 2)) for i in range(20)]
    order = {}
    while not world.scheduler.idle:
        world.step()
        order |= dict.fromkeys(world.scheduler.running)
    assert list(order)[: MOST_OVERTAKES + 1] == [*urgent[::2][:MOST_OVERTAKES], idle]


@pytest.mark.parametrize(("lead", "preemptions"), [(9, 0), (10, 1)])
def test_a_lead_of_the_threshold_takes_a_running_seat(lead, preemptions):
    world = Simulation(seats=1)
    slow = world.add(make_request(tokens(4), 30))
    world.step()
    urgent = world.add(make_request(tokens(4, 1), 2, priority=-lead))
    run_until(world, ended(urgent))
    assert (world.scheduler.preemptions, not slow.finish) == (preemptions, preemptions)
    world.drain()
    assert world.rows[slow] == expected_rows(slow, scored=False)


def test_a_request_that_lacks_pages_is_overtaken_only_so_often():
    world = Simulation(seats=4, blocks=12)
    world.add(make_request(tokens(70), 60))
    world.step()
    large = world.add(make_request(tokens(150, 1), 1))
    small = [world.add(make_request(tokens(3, seed), 1)) for seed in range(PATIENCE + 5)]
    run_until(world, ended(*small[:PATIENCE]))
    assert large.cached_tokens is None
    run_until(world, ended(small[PATIENCE]))
    assert large.cached_tokens is not None


def test_a_range_as_long_as_a_step_runs_beside_streams_which_miss_at_most_every_other_step():
    world = Simulation(tokens=32, blocks=100)
    stream = world.add(make_request(tokens(4), 40))
    world.step()
    images = world.add(make_request(tokens(96), 1, uncut=[(0, 32), (32, 64), (64, 96)]))
    assert run_until(world, ended(images)) == [32, 1, 32, 1, 32]
    assert len(world.rows[stream]) == 3


def random_job(rng, world, job, profile):
    prompt = tokens(rng.choice(profile["lengths"]), rng.randrange(50))
    more = {name: rng.choice(profile[name]) for name in ("tenant", "priority", "adapter")}
    if rng.random() < 0.2:
        more["uncut"] = random_ranges(rng, len(prompt), world.capacity.tokens)
    choices, most = rng.choice(profile["choices"]), rng.randint(1, 8)
    return [world.add(make_request(prompt, most, job=job, **more)) for _ in range(choices)]


def random_profile(rng):
    return {
        "lengths": rng.sample([2, 9, 20, 40, 90], 2),
        "tenant": rng.choice(["a", "b", "abc"]),
        "priority": rng.choice([[0], [-99], [99], [-20, 0, 20]]),
        "adapter": rng.choice([[None], ["x"], [None, "x", "y", "z"]]),
        "choices": rng.choice([[1], [1, 1, 6]]),
    }


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 240), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_request_starves_under_a_load_that_never_lets_up(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        step, seats = rng.choice([8, 20, 40]), rng.choice([1, 3, 8])
        world = Simulation(step, seats, rng.choice([7, 12, 60]), rng.choice([1, 2]), adapters=2)
        crowd, clients, victims = random_profile(rng), [[] for _ in range(rng.choice([3, 10]))], []
        for count in range(2500):
            for place, job in enumerate(clients):  # Each sends its next as soon as it is answered.
                if ended(*job)():
                    clients[place] = random_job(rng, world, (count, place), crowd)
            if count == 10:
                victims = random_job(rng, world, "victim", random_profile(rng) | {"choices": [1]})
            world.step()
            if victims and victims[0].finish:
                break
        assert world.rows[victims[0]] == expected_rows(victims[0], scored=False), seed
