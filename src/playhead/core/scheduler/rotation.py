"""Bounds the adapters in a step by giving them its slots in the order in which they asked."""

from collections.abc import Callable, Iterable

from playhead.step import Capacity

# Steps that an adapter keeps its slot while others wait. More would stall their streams for
# longer; fewer would read adapters back from disk more often when not all are resident.
HOLD_STEPS = 8


class AdapterRotation:
    """Chooses the LoRA adapters that may be in the next step."""

    def __init__(
        self, capacity: Capacity, ready: Callable[[str], bool], size: Callable[[str], int]
    ) -> None:
        """`ready` says whether an adapter's weights are at hand, once it has a slot."""
        self.holders: dict[str, int] = {}  # The steps that each has had.
        self._queue: dict[str, None] = {}
        self._capacity = capacity
        self._ready = ready
        self._size = size

    def rotate(self, wanted: Iterable[str | None]) -> None:
        """Passes slots on, before each step. `wanted` has the adapter of each running request."""
        asking = dict.fromkeys(filter(None, wanted))
        self.holders = {name: steps for name, steps in self.holders.items() if name in asking}
        waiting = [name for name in self._queue | asking if name in asking]
        self._queue = {name: None for name in waiting if name not in self.holders}
        spent = [name for name, steps in self.holders.items() if steps >= HOLD_STEPS]
        for name in list(self._queue):
            while spent and not self._fits(name):
                del self.holders[spent[0]]
                self._queue[spent.pop(0)] = None
            if not self._fits(name):
                return
            del self._queue[name]
            self.holders[name] = 0

    def may_run(self, adapter: str | None) -> bool:
        """Whether it has a slot, which a newcomer gets if one is spare. The base needs none."""
        if adapter is None:
            return True
        if adapter not in self.holders and not self._queue and self._fits(adapter):
            self.holders[adapter] = 0
        return adapter in self.holders and self._ready(adapter)

    def count_step(self, adapters: Iterable[str | None]) -> None:
        for adapter in set(filter(None, adapters)):
            self.holders[adapter] += 1

    def _fits(self, adapter: str) -> bool:
        if len(self.holders) >= self._capacity.adapters:
            return False
        return sum(map(self._size, (*self.holders, adapter))) <= self._capacity.adapter_bytes
