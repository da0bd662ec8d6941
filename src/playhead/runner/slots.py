"""Which resident adapter is in which of the backend's slots."""

from collections.abc import Iterable

from playhead.backends.contract import AdapterSlots
from playhead.step import BASE_SLOT


class SlotTable:
    def __init__(self, backend: AdapterSlots, count: int) -> None:
        self.backend = backend
        self.resident: dict[str, object] = {}  # By digest; the one used longest ago first.
        self._slots: dict[str, int] = {}
        self._empty = list(range(BASE_SLOT + 1, BASE_SLOT + 1 + count))

    def drop(self, adapter: str) -> None:
        self.resident.pop(adapter, None)
        if slot := self._slots.pop(adapter, None):
            self.backend.set(slot, None)
            self._empty.append(slot)

    def fill(self, adapters: Iterable[str | None]) -> list[int]:
        """Returns the slot of each. They must be resident, and no more than there are slots."""
        listed = list(adapters)
        needed = dict.fromkeys(filter(None, listed))
        for adapter in needed:
            prepared = self.resident[adapter] = self.resident.pop(adapter)
            if adapter not in self._slots:
                if not self._empty:
                    unneeded = next(other for other in self._slots if other not in needed)
                    self._empty.append(self._slots.pop(unneeded))
                self._slots[adapter] = self._empty.pop()
                self.backend.set(self._slots[adapter], prepared)
        return [self._slots[adapter] if adapter else BASE_SLOT for adapter in listed]
