"""Split prefill and decode between replicas: Ray carries the orders and the blocks."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from playhead.core.disaggregation.order import SILENCE_SECONDS, Order, Parcel
from playhead.core.disaggregation.prefill import PrefillRole
from playhead.errors import EngineError, PlayheadError

_BLOCK = 32  # Tokens for each routing key.
_MOST_BLOCKS = 256
_MOST_TAKERS = 1024  # Each open order has a thread, which waits for its next parcel.


@dataclass(frozen=True, eq=False)
class RoutedOrder:
    """An order, with the keys by which the router finds the replica that has had its prefix."""

    order: Order
    keys: Sequence[int]
    # As in the last request that the decode replica got. No request tells a prefill replica.
    weights_serial: int
    adapters_version: int


class PrefillReplicas:
    """All the prefill replicas as one `PrefillPeer`, for a decode replica."""

    name = "the prefill replicas"

    def __init__(self, handle: Any, versions: Callable[[], tuple[int, int]]) -> None:
        """It must be made on the replica's event loop. `versions` are for each `RoutedOrder`."""
        self._versions = versions
        self._handle = handle.options(stream=True, method_name="fill")
        self._loop = asyncio.get_running_loop()

    def fit(self, host: str, port: int | None) -> int:
        return 0

    def fetch(self, order: Order) -> Generator[Parcel, None, None]:
        response = self._handle.remote(RoutedOrder(order, _routing_keys(order), *self._versions()))
        try:
            while item := asyncio.run_coroutine_threadsafe(_next(response), self._loop).result():
                if isinstance(item, PlayheadError):
                    raise item
                yield item
        except (RayError, RayServeException) as error:
            raise EngineError("the one that had the order has gone") from error
        finally:
            response.cancel()


async def _next(response: Any) -> Parcel | PlayheadError | None:
    with suppress(StopAsyncIteration):
        item: Parcel | PlayheadError = await asyncio.wait_for(anext(response), SILENCE_SECONDS)
        return item
    return None


def _routing_keys(order: Order) -> list[int]:
    key, keys = hash((order.adapter, order.salt)), []
    for end in range(_BLOCK, min(len(order.tokens), _BLOCK * _MOST_BLOCKS) + 1, _BLOCK):
        key = hash((key, *order.tokens[end - _BLOCK : end]))
        keys.append(key)
    return keys


class OrderFiller:
    """A prefill replica's end."""

    def __init__(self, role: PrefillRole) -> None:
        self._role = role
        role.is_reachable = True
        self._takers = ThreadPoolExecutor(_MOST_TAKERS, "playhead-export")

    async def fill(self, order: Order) -> AsyncGenerator[Parcel | PlayheadError, None]:
        """Yields an order's parcels. A refusal is yielded too, since Ray would log it if raised."""
        loop = asyncio.get_running_loop()
        try:
            with closing(self._role.start(order)) as export:
                while parcel := await loop.run_in_executor(self._takers, export.take):
                    yield parcel
        except PlayheadError as error:
            yield error
