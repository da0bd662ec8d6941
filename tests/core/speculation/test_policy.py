"""The draft length follows acceptance and load, on a simulated clock."""

import random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from playhead.core.speculation.ngram import NgramDrafter
from playhead.core.speculation.policy import Policy, Tally
from tests.core.scheduler.simulation import make_request


def seconds(tokens):
    """Reading the weights takes as long as computing six tokens."""
    return max(1.0, tokens / 6) + 0.01 * tokens


def speed_up(clients, chance, draft_cost, seed, by_block=False):
    rng, policy, tally, most = random.Random(seed), Policy(144, by_block), Tally(), 16
    policy.note_step(144, seconds(144))
    made = spent = 0
    for _ in range(400):
        lengths = policy.choose(
            clients, [tally.chance(0.7, policy.step)] * clients, [most] * clients
        )
        tokens = clients + sum(lengths)
        policy.note_step(tokens, seconds(tokens) * rng.lognormvariate(0, 0.1))
        drafting = draft_cost * (sum(map(bool, lengths)) if by_block else max(lengths))
        spent += seconds(tokens) + drafting
        if any(lengths):
            policy.note_drafting(lengths, drafting)
        for length in lengths:
            right = next((i for i in range(length) if rng.random() > chance), length)
            made += 1 + right
            if length:
                tally.add(right, min(length, right + 1), policy.step)
    return made / spent / (clients / seconds(clients))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("clients", "chance", "draft_cost", "least"),
    [(1, 0.95, 0, 4), (1, 0.7, 0.1, 1.6), (1, 0, 0, 0.95), (1, 0, 0.1, 0.95), (16, 0.6, 0.1, 0.95)],
)
def test_it_gains_where_it_can_and_loses_little_where_it_cannot(
    clients, chance, draft_cost, least, seed
):
    assert speed_up(clients, chance, draft_cost, seed) > least


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("clients", "chance", "block_cost", "least"),
    [(1, 0.85, 0.8, 2), (1, 0.3, 0.8, 0.9), (2, 0.9, 0.3, 1.6), (16, 0.9, 0.3, 0.93)],
)
def test_a_block_is_drafted_only_if_its_drafts_repay_all_of_it(
    clients, chance, block_cost, least, seed
):
    assert speed_up(clients, chance, block_cost, seed, by_block=True) > least


@given(st.lists(st.sampled_from([1, 2, 0xD800, 200_000]), min_size=1, max_size=40))
def test_an_ngram_draft_follows_the_latest_of_the_longest_matches(tokens):
    request, drafter = make_request(tokens[:1], 99), NgramDrafter(1, 4)
    for token in tokens[1:]:
        request.tokens.append(token)
        offer, so_far = drafter.offer(SimpleNamespace(request=request), 3), request.tokens
        matches = [
            (length, end)
            for length in (1, 2, 4)
            for end in range(length, len(so_far))
            if so_far[end - length : end] == so_far[-length:]
        ]
        assert bool(offer) == bool(matches)
        if matches:
            length, end = max(matches)
            assert (offer.kind, offer.tokens) == (length, (so_far[end:] * 3)[:3])
