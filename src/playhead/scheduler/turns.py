"""Bounds the adapters in a step by giving them turns, in the order in which they asked."""

from collections.abc import Callable, Iterable

# Steps that an adapter keeps its turn while others wait. More would stall their streams for
# longer; fewer would read adapters back from disk more often when not all are resident.
TURN_STEPS = 8


class Turns:
    def __init__(self, limit: int, ready: Callable[[str], bool]) -> None:
        """`ready` says whether an adapter's weights are at hand, and is asked only in its turn."""
        self.holders: dict[str, int] = {}  # The steps that each has had.
        self._queue: dict[str, None] = {}
        self._limit = limit
        self._ready = ready

    def rotate(self, wanted: Iterable[str | None]) -> None:
        """Before each step, with the adapters of all running requests."""
        asking = dict.fromkeys(filter(None, wanted))
        self.holders = {name: steps for name, steps in self.holders.items() if name in asking}
        waiting = [name for name in self._queue | asking if name in asking]
        queue = [name for name in waiting if name not in self.holders]
        spent = [name for name, steps in self.holders.items() if steps >= TURN_STEPS]
        for name in spent[: max(0, len(self.holders) + len(queue) - self._limit)]:
            del self.holders[name]
            queue.append(name)
        room = self._limit - len(self.holders)
        self.holders |= dict.fromkeys(queue[:room], 0)
        self._queue = dict.fromkeys(queue[room:])

    def may_run(self, adapter: str | None) -> bool:
        """A newcomer gets a turn at once if there is one to spare. The base model needs none."""
        if adapter is None:
            return True
        if len(self.holders) < self._limit:
            self.holders.setdefault(adapter, 0)
        return adapter in self.holders and self._ready(adapter)

    def count_step(self, adapters: Iterable[str | None]) -> None:
        for adapter in set(filter(None, adapters)):
            self.holders[adapter] += 1
