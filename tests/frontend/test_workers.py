"""The threads that prepare requests: their turns, their limits, and their end."""

import asyncio
import threading
from contextlib import asynccontextmanager

import pytest

from playhead.frontend.workers import Abandoned, Lane, Owner, Workers, in_lane, yield_point


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


@asynccontextmanager
async def running(workers, work, owners):
    tasks = [asyncio.ensure_future(workers.run(owner, work)) for owner in owners]
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def test_endless_tasks_let_a_long_one_through_and_end_with_their_callers():
    started, ended = [], []

    def endless():
        started.append(1)
        try:
            while True:
                yield_point()
        except Abandoned:
            ended.append(1)
            raise

    def long():
        with in_lane(Lane.LONG):
            return "done"

    async def main():
        workers = Workers()
        async with running(workers, endless, [Owner()] * 8):
            await until(lambda: len(started) == 8)
            assert await workers.run(Owner(), long) == "done"
            assert not ended
        await until(lambda: len(ended) == 8)

    asyncio.run(main())


def test_neither_an_adapter_nor_a_tenant_can_fill_a_lane():
    inside, release = [], threading.Event()

    def stuck():
        with in_lane(Lane.SLOW_GRAMMARS):
            inside.append(1)
            release.wait(60)

    def passing():
        with in_lane(Lane.SLOW_GRAMMARS):
            return len(inside)

    async def main():
        workers = Workers()
        async with running(workers, stuck, [Owner("a", "x")] * 5):
            await until(lambda: inside)
            assert await workers.run(Owner("a", "y"), passing) == 1
            async with running(workers, stuck, [Owner("a", str(i)) for i in range(5)]):
                await until(lambda: len(inside) == 2)
                assert await workers.run(Owner("b"), passing) == 2
        release.set()
        assert await workers.run(Owner("a", "x"), passing) == 2  # The others never started.

    asyncio.run(main())


def test_a_lane_is_at_fault_only_while_it_is_full_and_silent():
    release, inside = threading.Event(), []

    def stuck():
        inside.append(1)
        release.wait(60)

    async def main():
        workers = Workers()
        assert workers.fault(0) is None
        async with running(workers, stuck, [Owner()] * Lane.QUICK.width) as tasks:
            await until(lambda: len(inside) == Lane.QUICK.width)
            assert workers.fault(600) is None
            assert "quick work" in workers.fault(0)
            release.set()
            await asyncio.gather(*tasks)
            await until(lambda: workers.fault(0) is None)
        with pytest.raises(ZeroDivisionError):
            await workers.run(Owner(), lambda: 1 / 0)

    asyncio.run(main())
