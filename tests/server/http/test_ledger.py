"""Rates, on a clock that the test moves, and the text of many series."""

import asyncio
import random

import prometheus_client
import pytest

from playhead.messages import MetricFamily, Table
from playhead.server.http.exposition import metrics_response
from playhead.server.http.guard import Call
from playhead.server.http.keys import Key
from playhead.server.http.ledger import LocalLedger, Usage


@pytest.mark.parametrize("seed", range(5))
def test_a_greedy_client_gets_its_rate_and_no_more_and_one_wait_is_enough(seed):
    draw, now, spent = random.Random(seed), 0.0, 0
    key = Key("k", requests_per_minute=draw.randint(1, 30), tokens_per_minute=1000)
    ledger = LocalLedger(lambda: now)

    async def request(held):
        return await ledger.take(key, "requests", 1, False) or await ledger.take(
            key, "tokens", held, False
        )

    async def run():
        nonlocal now, spent
        for sent in range(1, 201):
            held, used = draw.randint(1, 400), draw.randint(1, 400)
            waits = 0
            while seconds := await request(held):
                now, waits = now + seconds + 1e-6, waits + 1
            assert waits <= 2  # One for each limit.
            ledger.settle(key, held, {"": Usage(1, used)})
            spent += used
            assert spent <= 1000 * (1 + now / 60) + 400
            assert sent <= key.requests_per_minute * (1 + now / 60)

    asyncio.run(run())
    assert now / 60 < 1.5 * max(spent / 1000, 200 / key.requests_per_minute)


def test_a_new_limit_applies_to_what_has_been_spent():
    ledger = LocalLedger(lambda: 0)

    def take(limit, amount):
        return asyncio.run(ledger.take(Key("k", tokens_per_minute=limit), "tokens", amount, False))

    assert [take(100, 100), take(100, 50), take(200, 50), take(60, 60)] == [0, 30, 0, 150]


def test_a_table_is_written_as_the_prometheus_client_would_while_other_tasks_run():
    names = ['quo"te', "back\\slash", "new\nline", "100%s é", *map(str, range(3000))]
    registry = prometheus_client.CollectorRegistry()
    theirs = prometheus_client.Gauge("g", "Help.", ["adapter"], registry=registry)
    for value, name in enumerate(names):
        theirs.labels(name).set(value)
    ours = MetricFamily("g", "Help.", "gauge", [], Table({"adapter": names}, range(len(names))))

    async def scrape():
        task, turns = asyncio.create_task(metrics_response([ours], Call(sees_names=True))), 0
        while not task.done():
            await asyncio.sleep(0)
            turns += 1
        return task.result().body, turns

    body, turns = asyncio.run(scrape())
    assert body == prometheus_client.generate_latest(registry)
    assert turns > 6
