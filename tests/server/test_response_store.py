"""The store of responses keeps its bounds, and keeps its owners apart."""

import asyncio
import random

from playhead.server.response_store import MemoryStore, StoredResponse


def response(id, size):
    return StoredResponse(bytes(size), b"[]", {f"item {id}": id.encode()})


def test_a_busy_owner_pushes_out_only_its_own_least_used_responses():
    async def run(store):
        await store.put("quiet", "q", response("q", 700))
        for id in "abcde":
            await store.put("busy", id, response(id, 700))
            await store.get("busy", "a")
        assert [id for id in "abcdeq" if await store.get("busy", id)] == [*"ade"]
        assert await store.items("quiet", ["item q", "item a"]) == {"item q": b"q"}

    asyncio.run(run(MemoryStore(most_responses=4)))
    asyncio.run(run(MemoryStore(most_bytes=4000)))


def test_the_bounds_hold_through_any_calls():
    async def run():
        chance, store, made = random.Random(0), MemoryStore(8, 5000), []
        for id in map(str, range(300)):
            made = [*made[-40:], (chance.choice("xyz"), id)]
            await store.put(*made[-1], response(id, chance.choice([0, 50, 1500, 6000])))
            if chance.random() < 0.3:
                gone = chance.choice(made)
                await store.delete(*gone)
                assert not await store.delete(*gone)
            held = {each: found for each in made if (found := await store.get(*each))}
            assert len(held) <= 8
            assert sum(found.size for found in held.values()) <= 5000
            for owner in "xyz":
                items = await store.items(owner, [f"item {id}" for _, id in made])
                assert [*items] == [f"item {id}" for own, id in held if own == owner]

    asyncio.run(run())
