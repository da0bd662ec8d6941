"""Prefixes that leave one cache and enter another. The simulation checks every block read."""

import random

import pytest

from playhead.core.cache import radix, transfer
from playhead.core.cache.cache import FULL
from playhead.core.cache.transfer import part_of
from tests.core.scheduler.simulation import BLOCK_BYTES, Simulation, continuation, make_request
from tests.core.scheduler.test_groups import GROUPS, finished, tokens

KINDS = {"full": {}, "recalls": {"state_blocks": 1, "recalls": True}, **GROUPS}
every_kind = pytest.mark.parametrize("kind", KINDS)


def pieces_of(prompt, kind):
    """Returns, by key, what a cache that has computed the prompt holds of it."""
    world = Simulation(blocks=200, **KINDS[kind])
    chain = finished(world, prompt).chain(world.cache.version, False)
    keys = world.transfers.keys(chain, 0, (len(prompt) - 1) // 16)
    found = [(key, part_of(world.cache.tree.nodes[key.digest], key.group)) for key in keys]
    return {piece.key: piece for piece in world.transfers.read(found)()}


def waiting(world, prompt, max_tokens=3):
    """Returns a request, and the import for which it waits."""
    request, asked = make_request(prompt, max_tokens), []
    world.transfers.source = asked.append
    world.add(request)
    world.step()
    return request, asked[0]


def is_right(request):
    prompt, reply = request.tokens[: request.prompt_length], request.tokens[request.prompt_length :]
    return reply == [token.id for token in continuation(request, prompt, len(reply))]


@every_kind
def test_a_prompt_resumes_from_another_caches_blocks_whatever_has_been_flushed(kind):
    world, pieces = Simulation(blocks=200, **KINDS[kind]), pieces_of(tokens(170), kind)
    world.cache.flush()
    request, arriving = waiting(world, tokens(170))
    assert arriving.lacking() == arriving.lacking(pieces.__contains__) == [*pieces]
    assert arriving.put([*pieces.values()])
    arriving.end()
    world.drain()
    assert request.cached_tokens == 160
    assert is_right(request)


def test_only_what_is_not_cached_is_lacking():
    world = Simulation(blocks=200, **KINDS["all three"])
    finished(world, tokens(130))
    _, arriving = waiting(world, tokens(170))
    places = [key[:2] for key in arriving.lacking()]
    assert places == [(8, FULL), (8, 0), (9, FULL), (9, 0), (9, 1)]


def test_an_import_keeps_its_cached_start_in_a_tree_that_is_over_its_limit(monkeypatch):
    world = Simulation(blocks=200, **KINDS["recurrent"])
    finished(world, tokens(130))
    monkeypatch.setattr(radix, "_MOST_BARE_NODES", 2)
    request, arriving = waiting(world, tokens(170))
    arriving.end()
    world.drain()
    assert request.cached_tokens == 128
    assert is_right(request)


@pytest.mark.parametrize("seats", [1, 3])  # It may not open, or it lacks pages.
def test_a_prompt_that_waits_to_be_fetched_does_not_have_its_pages_named(seats, monkeypatch):
    world, named, key = Simulation(seats=seats, blocks=16), [], transfer.Key
    waiting(world, tokens(170))
    monkeypatch.setattr(transfer, "Key", lambda *parts: named.append(parts[0]) or key(*parts))
    world.add(make_request(tokens(170, 1), 3, tenant="" if seats == 1 else "another"))
    world.step()
    assert len(world.transfers.imports) == 1
    assert set(named) == (set() if seats == 1 else {0})


def test_others_run_meanwhile_and_one_with_the_same_prefix_does_not_fetch_it_again():
    world, pieces = Simulation(blocks=200), pieces_of(tokens(170), "full")
    _, arriving = waiting(world, tokens(170))
    asked = []
    world.transfers.source = lambda other: (asked.append(other.chain.tokens), other.end())
    twin, other = world.add(make_request(tokens(170), 3)), world.add(make_request(tokens(40, 1), 5))
    while not other.finish:
        world.step()
    assert len(world.scheduler.waiting) == 2
    arriving.put([*pieces.values()])
    arriving.end()
    world.drain()
    assert (twin.cached_tokens, asked) == (160, [other.tokens])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda piece: piece._replace(contents=piece.contents[:, 1:]),
        lambda piece: piece._replace(lag=-1),
        lambda piece: piece._replace(key=piece.key._replace(digest=bytes(32))),
        lambda piece: piece._replace(key=piece.key._replace(group=7)),
        lambda piece: piece._replace(key=piece.key._replace(page=10**6)),
    ],
)
def test_a_wrong_piece_is_refused_and_those_before_it_stay(spoil):
    world, pieces = Simulation(), [*pieces_of(tokens(170), "full").values()]
    request, arriving = waiting(world, tokens(170))
    assert not arriving.put([*pieces[:3], spoil(pieces[3])])
    assert not arriving.put(pieces[4:])
    arriving.end()
    world.drain()
    assert request.cached_tokens == 48


@every_kind
@pytest.mark.parametrize("seed", range(4))
def test_no_block_is_lost_or_misread_when_imports_are_partial_late_or_cancelled(
    kind, seed, monkeypatch
):
    monkeypatch.setattr(transfer, "_BATCH_BYTES", 4 * BLOCK_BYTES)
    rng = random.Random(seed)
    world = Simulation(seats=3, blocks=rng.choice([36, 70]), in_flight=1 + seed % 2, **KINDS[kind])
    prompts = [[*tokens(48), *tokens(rng.randrange(90), each)] for each in range(1, 5)]
    offered = {key: piece for each in prompts for key, piece in pieces_of(each, kind).items()}
    offered = {key: piece for key, piece in offered.items() if rng.random() > 0.04}
    requests, fetches = [make_request(rng.choice(prompts), 20) for _ in range(10)], {}

    def source(arriving):
        fetches[arriving] = world.transfers.batches(arriving.lacking(offered.__contains__))

    world.transfers.source = source
    for request in requests:
        world.add(request)
    while not world.scheduler.idle:
        world.step()
        if rng.random() < 0.03:
            world.scheduler.finish(rng.choice(requests), "cancelled")
        for arriving in [each for each in fetches if rng.random() < 0.5]:
            keys = next(fetches[arriving], None)
            if not (keys and arriving.put([offered[key] for key in keys])):
                arriving.end()
                del fetches[arriving]
    world.step()
    world.drain()
    assert all(map(is_right, requests))
